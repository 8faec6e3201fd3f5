"""Differences between methods that were measured on the same images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Resampling
from surefoot.metrics.intervals import Z95, critical_value, plain_percentile


def difference(first: Estimate, second: Estimate, resampling: Resampling) -> Estimate:
    """Estimate `first` − `second` from paired bootstrap draws, which is far tighter than the two intervals."""
    value = first.value - second.value
    if first.draws is None or second.draws is None:
        return Estimate(value)
    values = torch.cat([torch.tensor([value], dtype=torch.float64), first.draws - second.draws])
    return plain_percentile(values, resampling)


def measurably_higher(estimates: Sequence[Estimate], resampling: Resampling) -> Tensor:
    """Mark at [i, j] whether estimate i exceeds estimate j, with 95% confidence for all pairs (bootstrap max-t)."""
    values = torch.tensor([estimate.value for estimate in estimates], dtype=torch.float64)
    gaps = values[:, None] - values
    drawn = [estimate.draws for estimate in estimates if estimate.draws is not None]
    if len(drawn) < len(estimates):
        return torch.zeros_like(gaps, dtype=torch.bool)
    draws = torch.stack(drawn).double()
    deviations = (draws[:, None] - draws - gaps[..., None]).nan_to_num()
    errors = deviations.square().mean(2).sqrt().clamp(min=1e-6)  # anything smaller is float32's rounding
    critical = (deviations.abs() / errors[..., None]).amax((0, 1)).quantile(0.95).item()
    return gaps > critical_value(resampling, max(critical, Z95)) * errors
