"""Random changes to training images, a whole batch at a time. All the geometric ones are folded into one resampling."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from surefoot.core.seeds import reseed, uniform
from surefoot.core.shift import Warp
from surefoot.shifts.corruptions import intensity_range

Affine = tuple[Tensor | float, ...]  # the six entries of each image's map, row by row
# A geometric augmentation. It takes (N, 3) random values in [-1, 1), its amount, and the images' (height, width).
Move = Callable[[Tensor, float, tuple[int, int]], Affine]


def _flip(draws: Tensor, chance: float, size: tuple[int, int]) -> Affine:
    return torch.where(draws[:, 0] < 2 * chance - 1, -1.0, 1.0), 0, 0, 0, 1, 0


def _flip_vertical(draws: Tensor, chance: float, size: tuple[int, int]) -> Affine:
    return 1, 0, 0, 0, _flip(draws, chance, size)[0], 0


def _translate(draws: Tensor, share: float, size: tuple[int, int]) -> Affine:
    # By whole pixels, so that training images are no blurrier than test images.
    down, across = ((draws[:, axis] * share * side).round() * 2 / side for axis, side in enumerate(size))
    return 1, 0, across, 0, 1, down


def _rotate(draws: Tensor, degrees: float, size: tuple[int, int]) -> Affine:
    angle, aspect = draws[:, 0] * math.radians(degrees), size[0] / size[1]
    return angle.cos(), -angle.sin() * aspect, 0, angle.sin() / aspect, angle.cos(), 0


def _window(scale: Tensor, draws: Tensor) -> Affine:
    return scale, 0, (1 - scale) * draws[:, 1], 0, scale, (1 - scale) * draws[:, 2]


def _crop(draws: Tensor, smallest: float, size: tuple[int, int]) -> Affine:
    return _window(1 + (smallest - 1) * draws[:, 0].abs(), draws)


def _zoom_out(draws: Tensor, largest: float, size: tuple[int, int]) -> Affine:
    return _window(1 + (largest - 1) * draws[:, 0].clamp(min=0), draws)


def _jitter(images: Tensor, draws: Tensor, amount: float) -> Tensor:
    """Change brightness, contrast and saturation by up to this share."""
    brightness, contrast, saturation = (1 + amount * draws).T[..., None, None, None]
    low, high = intensity_range(images)
    images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    return (torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness).clamp_(low, high)


MOVES: dict[str, Move] = {
    "zoom-out": _zoom_out,  # half of the images go on a canvas up to this many times as large
    "crop": _crop,  # a window of at least this share of each side
    "translate": _translate,  # by up to this share of each side
    "rotate": _rotate,  # by up to this many degrees
    "flip": _flip,  # with this chance
    "flip-vertical": _flip_vertical,
}
AUGMENTATIONS = (*MOVES, "jitter")


def augment(
    images: Tensor, amounts: Mapping[str, float], seeds: Tensor, size: tuple[int, int] | None = None
) -> tuple[Tensor, Warp | None]:
    """Change a batch of training images at random.

    Args:
        images: (N, channels, *spatial) floats, not normalised.
        amounts: How much to apply of each augmentation, by its name in AUGMENTATIONS.
        seeds: (N,) integers, from which each image's changes derive.
        size: The (height, width) to resize to, if any.

    Returns:
        The new images, and the warp if their pixels moved.
    """
    own_size = images.shape[-2], images.shape[-1]
    draws = {name: uniform(reseed(seeds, name), (3,)) * 2 - 1 for name in amounts}
    if "jitter" in amounts:
        images = _jitter(images.flatten(2, -2), draws["jitter"], amounts["jitter"]).reshape(images.shape)
    moves = [name for name in MOVES if name in amounts]
    if not moves and size in (None, own_size):
        return images, None
    identity = torch.eye(3, device=images.device).repeat(len(images), 1, 1)
    affine = identity
    for name in moves:
        step = identity.clone()
        for cell, entry in enumerate(MOVES[name](draws[name], amounts[name], own_size)):
            step[:, cell // 3, cell % 3] = entry
        affine = affine @ step
    warp = Warp(affine[:, :2], size or own_size)
    return warp.sample(images.flatten(1, -3)).unflatten(1, images.shape[1:-2]), warp
