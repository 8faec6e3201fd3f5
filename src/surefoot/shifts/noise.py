"""Noise: each value is disturbed on its own."""

import torch
from torch import Tensor

from surefoot.core.seeds import normal


def gaussian_noise(images: Tensor, std: float, seeds: Tensor) -> tuple[Tensor, None]:
    return normal(seeds, images.shape[1:]).mul_(std).add_(images), None
