"""Shifts that move pixels. Each returns its warp, so that a task can move its targets alike."""

import math

from torch import Tensor

from surefoot.core.shift import Warp


def rotation(images: Tensor, degrees: float, seeds: Tensor) -> tuple[Tensor, Warp]:
    """Anticlockwise about the centre; the corners turn black."""
    count, _, height, width = images.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # A warp's coordinates span each side with -1 to 1, so without the aspect ratio this would shear.
    affine = images.new_tensor([[cos, -sin * height / width, 0], [sin * width / height, cos, 0]])
    warp = Warp(affine.expand(count, 2, 3), (height, width))
    return warp.sample(images), warp
