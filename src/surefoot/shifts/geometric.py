"""Shifts that move pixels. Each returns its warp, so that a task can move its targets alike."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import constant
from surefoot.core.seeds import normal
from surefoot.core.shift import Warp
from surefoot.shifts.scales import in_pixels


def rotation(images: Tensor, degrees: float, seeds: Tensor) -> tuple[Tensor, Warp]:
    """Anticlockwise about the centre; the corners turn black."""
    count, _, height, width = images.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # A warp's coordinates span each side with -1 to 1, so without the aspect ratio this would shear.
    affine = constant([[cos, -sin * height / width, 0], [sin * width / height, cos, 0]], images)
    warp = Warp(affine.expand(count, 2, 3), (height, width))
    return warp.sample(images), warp


def elastic(images: Tensor, distance: float, seeds: Tensor) -> tuple[Tensor, Warp]:
    """About 10×10 knots move at random, with this standard deviation, and the pixels between follow smoothly."""
    count, _, height, width = images.shape
    knots = normal(seeds, (2, *(round(side / in_pixels(3, images)) - 1 for side in (height, width))))
    knots *= in_pixels(distance, images) * constant([2 / width, 2 / height], images).view(2, 1, 1)
    pinned = functional.pad(knots, (1, 1, 1, 1))  # the frame stays put, so that no black is drawn in
    field = functional.interpolate(pinned, (height, width), mode="bicubic", align_corners=True)
    warp = Warp(torch.eye(2, 3, device=images.device).expand(count, 2, 3), (height, width), field.permute(0, 2, 3, 1))
    return warp.sample(images), warp
