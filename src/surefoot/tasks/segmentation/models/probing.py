"""Trying a segmenter out, to learn what input it takes and what its scores are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Preprocess
from surefoot.models.logits import ScoreFormat, find_score_format, unwrap
from surefoot.models.networks import Networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import input_size
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.tasks.segmentation.models.segmenter import Presentation, classes_first
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import stretches_to


def find_presentation(
    networks: Networks, options: ModelOptions, task: SegmentationOptions, preprocess: Preprocess, shape: torch.Size
) -> tuple[Presentation, Tensor]:
    """With an input that the network accepts."""
    name, module, is_volume = networks.name, networks.members[0], len(shape) == 4
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    takes_volumes = any(isinstance(layer, nn.Conv3d) for layer in convolutions)
    takes_volumes |= isinstance(module, OnnxModule) and len(module.size) == 3
    if takes_volumes and not is_volume:
        raise InputError(f"{name} takes volumes, but the images are flat. Give NIfTI files.")
    axes = (task.axes or ("xyz" if takes_volumes else "xy")) if is_volume else ""
    dimensions = len(axes) or 2
    channels = preprocess.channels or (convolutions[0].in_channels if convolutions else shape[0])
    if is_volume and shape[0] not in (1, channels):
        raise InputError(f"The volumes have {shape[0]} channels, but {name} takes {channels}.")
    if dimensions == 3 and preprocess.resize:
        raise InputError(f"Volumes are not resized for {name}. For a fixed input size, give --set task.tile=SIDE.")
    tile = (task.tile,) * dimensions if isinstance(task.tile, int) else task.tile
    if tile and len(tile) != dimensions:
        raise InputError(f"task.tile should be one side, or {dimensions} of them.")
    own = tuple(shape[1 + "zyx".index(axis)] for axis in axes) or tuple(shape[1:])
    size = input_size(preprocess)
    if is_volume and isinstance(preprocess.resize, int):
        size = (preprocess.resize, preprocess.resize)
    multiple, side = (1, 0) if tile or size else _needed_multiple(module, channels, dimensions)
    example = _noise(channels, (side,) * dimensions if side else tile or size or own)
    unstated = is_volume and not (networks.learned or options.mean or options.std)
    standardise = unstated if task.standardise is None else task.standardise
    return Presentation(channels, axes, size if axes else None, standardise, multiple, tile, task.overlap), example


@torch.no_grad()
def _needed_multiple(module: nn.Module, channels: int, dimensions: int) -> tuple[int, int]:
    """What the sides must be a multiple of, and a small side that works; (1, 0) if none does."""

    def output_side(side: int) -> int:
        with suppress(Exception):  # the user's own code may raise anything
            noise = _noise(channels, (side,) * dimensions)
            return classes_first(unwrap(module(noise)), noise.shape[2:]).shape[-1]
        return 0

    base = 64 if dimensions == 2 else 32
    if usual := output_side(base):
        for multiple in (1 << power for power in range(base.bit_length())):
            side = output_side(base + multiple)
            if side == base + multiple or (side and usual != base):
                return multiple, base
    return 1, 0


def _noise(channels: int, size: tuple[int, ...]) -> Tensor:
    return torch.rand(2, channels, *size, generator=torch.Generator().manual_seed(0))


def find_pixel_format(networks: Networks, module: nn.Module, example: Tensor) -> ScoreFormat:
    name, size = networks.name, "×".join(map(str, example.shape[2:]))
    failure = f"State the input with --size, --channels or task.tile: {name} fails on {example.shape[1]}×{size}"
    with as_input_error(failure), torch.no_grad():
        values: Any = unwrap(module(example))
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = some(values) if isinstance(values, Mapping) else getattr(values, "dtype", type(values).__name__)
        raise InputError(f"{name} returns {found}. A segmenter returns class scores, alone or named 'logits' or 'out'.")
    values = classes_first(values, example.shape[2:])
    if values.dim() != example.dim() or len(values) != len(example) or values.shape[2:].numel() == 1:
        raise InputError(
            f"{name} returns {list(values.shape)} for 2 images of {size}, not scores for each pixel. "
            "If it is a classifier, give --set task.name=classification."
        )
    in_proportion = values.shape[1] * example.shape[3] == values.shape[2] * example.shape[2]
    if in_proportion and not stretches_to(values.shape[1:], example.shape[2:]):
        raise InputError(f"{name} returns {list(values.shape)} for 2 images of {size}. Put the classes first.")
    # Each class's extremes would not sum to 1, so the pixel that strays furthest from [0, 1] speaks for its image.
    pixels = values.flatten(2)
    furthest = (pixels - 0.5).abs().amax(1).argmax(1)
    scores = find_score_format(name, module, example, pixels[range(2), :, furthest], opaque=bool(networks.opaque))
    if scores.kind == "sigmoid" and scores.width > 1:
        raise InputError(f"{name} ends in {scores.width} sigmoids, so its classes may overlap. Judge one at a time.")
    return scores
