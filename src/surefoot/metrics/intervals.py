"""95% intervals from resampled blocks of images."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import torch
from torch import Tensor

from surefoot.core.seeds import derive
from surefoot.core.tally import Estimate, Resampling

DRAWS = 1000
Z95 = NormalDist().inv_cdf(0.975)


@lru_cache(maxsize=16)
def resample(blocks: int, groups: int, seed: int = 0, draws: int = DRAWS) -> Resampling:
    """Draw, with replacement, from those of the blocks that hold a group. One group gives no draws."""
    filled = min(blocks, groups)
    generator = torch.Generator().manual_seed(derive(seed, "bootstrap"))
    picks = torch.randint(filled, (draws if filled > 1 else 0, filled), generator=generator)
    picks = torch.cat([torch.arange(filled)[None], picks])
    weights = torch.zeros(len(picks), blocks, dtype=torch.float64)
    return Resampling(weights.scatter_add_(1, picks, weights.new_ones(1).expand(picks.shape)), groups)


def critical_value(resampling: Resampling, z: float = Z95) -> float:
    """`z`, widened as Student's t is for few blocks, and for the bootstrap's too small variance (Hesterberg 2015)."""
    freedom = max(1, min(resampling.groups, resampling.weights.shape[1]) - 1)
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return student * math.sqrt(1 + 1 / freedom)


def percentile(values: Tensor, resampling: Resampling) -> Estimate:
    """From a statistic under each row of the resampling's weights."""
    value, draws = values[0].item(), values[1:]
    usable = draws[draws.isfinite()]
    if len(usable) == 0 or not math.isfinite(value):
        return Estimate(value)
    tail = NormalDist().cdf(-critical_value(resampling))
    low, high = usable.quantile(usable.new_tensor([tail, 1 - tail])).tolist()
    return Estimate(value, min(low, value), max(high, value), draws.float())


def recentred(exact: Tensor, coarse: Tensor, resampling: Resampling) -> Estimate:
    """For a statistic in [0, 1] whose value is exact, and whose spread is measured on coarser bins."""
    return percentile((coarse - coarse[0] + exact).clamp(0, 1), resampling)


def summed_gaps(gaps: Tensor, resampling: Resampling, exact: float | None = None) -> Estimate:
    """A calibration error, from the (1 + draws, bins) weighted signed gaps whose absolute values it sums.

    Such a sum is biased upward, so a percentile interval misses a true value near 0. By the triangle inequality it is
    off by at most the summed absolute errors of the gaps, and those the bootstrap does estimate.
    """
    totals = gaps.abs().sum(1)
    value = totals[0].item() if exact is None else exact
    if len(gaps) == 1 or math.isnan(value):
        return Estimate(value)
    reach = (gaps[1:] - gaps[0]).abs_().sum(1).nanquantile(0.95).item() * critical_value(resampling) / Z95
    return Estimate(value, max(0.0, value - reach), min(1.0, value + reach), totals[1:].float())


def combined(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """A weighted sum of independent estimates, whose reaches add in quadrature (Newcombe 1998; Zou and Donner 2008)."""
    value = sum(weight * each.value for weight, each in terms)
    reaches = [sorted(weight * (end - each.value) for end in (each.low, each.high)) for weight, each in terms]
    down, up = (math.hypot(*side) for side in zip(*reaches, strict=True))
    return Estimate(value, value - down, value + up)


def proportion(hits: Tensor, totals: Tensor, resampling: Resampling, z: float = Z95) -> Tensor:
    """(value, low, high) of a share, from its (blocks, ...) counts.

    Wilson's interval at the number of independent trials that the spread between blocks is worth. Unlike a
    percentile interval, it does not shrink to a point when every trial is a hit.
    """
    count = totals.sum(0)
    share = hits.sum(0) / count
    variance = (hits - share * totals).square().sum(0) / count.square()
    trials = torch.where(variance > 1e-24, share * (1 - share) / variance, float(resampling.groups)).minimum(count)
    pull = critical_value(resampling, z) ** 2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = (pull * share * (1 - share) + pull.square() / 4).sqrt() / (1 + pull)
    return torch.stack(
        [share, (centre - reach).clamp(min=0).minimum(share), (centre + reach).clamp(max=1).maximum(share)]
    )
