"""Lengths are given as pixels of a 32-pixel image, so that a strength means the same at any resolution."""

from torch import Tensor

UNIT = "32nds of the shorter side"


def in_pixels(length: float, images: Tensor) -> float:
    return length * min(images.shape[-2:]) / 32
