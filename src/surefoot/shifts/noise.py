"""Noise: each value is disturbed on its own."""

from functools import lru_cache

import torch
from torch import Tensor

from surefoot.core.seeds import normal, uniform

_LEVELS, _QUANTILES = 256, 1024


def gaussian_noise(images: Tensor, std: float, seeds: Tensor) -> tuple[Tensor, None]:
    return normal(seeds, images.shape[1:]).mul_(std).add_(images), None


def impulse_noise(images: Tensor, share: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Salt and pepper: this share of the values turns black or white."""
    # 0 for a value that is spared, and otherwise a whole number, which pushes it past the clip.
    kicks = uniform(seeds, images.shape[1:]).sub_(0.5).div_(max(1 - share, 1e-9) / 2, rounding_mode="trunc")
    return kicks.add_(images), None


def shot_noise(images: Tensor, std: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Photon counting: Poisson noise whose standard deviation is `std` at white, and less in the dark."""
    levels = (images.clamp(0, 1) * (_LEVELS - 1)).round_()
    cells = uniform(seeds, images.shape[1:]).mul_(_QUANTILES).floor_().add_(levels, alpha=_QUANTILES)
    errors = _poisson_errors(std, images.device).index_select(0, cells.int().flatten())
    return errors.view(images.shape).add_(images), None


@lru_cache(maxsize=16)
def _poisson_errors(std: float, device: torch.device) -> Tensor:
    """The inverse distribution function of (count − mean) / photons, at each grey level and quantile, flattened."""
    photons = max(std, 1e-5) ** -2
    means = torch.linspace(0, photons, _LEVELS, dtype=torch.float64)[:, None]
    counts = (means + torch.linspace(-4, 4, 512) * (means.sqrt() + 1)).floor().clamp_min(0)
    at_most = torch.special.gammaincc(counts + 1, means).cummax(1).values
    quantiles = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5).repeat(_LEVELS, 1) / _QUANTILES
    drawn = counts.gather(1, torch.searchsorted(at_most, quantiles))
    return ((drawn - means) / photons).float().flatten().to(device)
