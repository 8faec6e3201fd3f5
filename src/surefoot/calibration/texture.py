"""How far the spreads of an image's early channels lie from those of clean images, whatever its class."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

_FLOOR = 0.05  # of a layer's usual spread, so that a silent channel has a logarithm
_SHRINKAGE = 0.5  # added to the variances along the axes of the correlation matrix


def fit_texture(channel_stds: Tensor) -> dict[str, Tensor]:
    """One Gaussian for the logarithms of (rows, layers, channels) spreads."""
    floor = _FLOOR * channel_stds.mean((0, 2))[:, None] + 1e-6
    logs = (channel_stds + floor).log().flatten(1)
    centre, scale = logs.mean(0), logs.std(0, correction=0)
    scale = scale + _FLOOR * scale.mean() + 1e-3
    variances, axes = torch.linalg.eigh(((logs - centre) / scale).T.cov(correction=0))
    whitening = axes * (variances + _SHRINKAGE).rsqrt() / scale[:, None]
    return {"floor": floor, "centre": centre, "whitening": whitening.T.contiguous()}


def texture_distance(fitted: Mapping[str, Tensor], channel_stds: Tensor) -> Tensor:
    """(rows, 1): the logarithm of the squared Mahalanobis distance, for each channel."""
    points = functional.linear(
        (channel_stds + fitted["floor"]).log().flatten(1) - fitted["centre"], fitted["whitening"]
    )
    return points.square().mean(1, keepdim=True).clamp(min=1e-3).log()
