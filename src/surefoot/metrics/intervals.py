"""95% confidence intervals from a block bootstrap.

Images, or groups of them, are dealt into blocks, and accumulators keep their sums by block. A bootstrap draw is then a
weighted sum over the blocks. `small_samples` supplies the margins by which the intervals are widened.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Resampling
from surefoot.core.seeds import derive
from surefoot.metrics.small_samples import (
    Margin,
    effective_sample_size,
    kish_sample_size,
    margin_in_unit_range,
    zero_count_bound,
)

DRAWS = 1000
Z95 = NormalDist().inv_cdf(0.975)
_EXTREME_BLOCKS = 3.5  # by chance, a sample may lack this many more blocks like its most extreme one
_NO_MARGIN = Margin()


@lru_cache(maxsize=16)
def resample(blocks: int, groups: int, seed: int = 0, draws: int = DRAWS) -> Resampling:
    """Draw blocks with replacement, from those that hold a group. With only one group there are no draws."""
    filled = min(blocks, groups)
    generator = torch.Generator().manual_seed(derive(seed, "bootstrap"))
    picks = torch.randint(filled, (draws if filled > 1 else 0, filled), generator=generator)
    picks = torch.cat([torch.arange(filled)[None], picks])
    weights = torch.zeros(len(picks), blocks, dtype=torch.float64)
    return Resampling(weights.scatter_add_(1, picks, weights.new_ones(1).expand(picks.shape)), groups)


def critical_value(resampling: Resampling, z: float = Z95) -> float:
    """Widen `z` to Student's t, and correct for the bootstrap's too small variance (Hesterberg 2015)."""
    freedom = max(1, min(resampling.groups, resampling.weights.shape[1]) - 1)
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return student * math.sqrt(1 + 1 / freedom)


def plain_percentile(values: Tensor, resampling: Resampling) -> Estimate:
    """Compute the percentile interval of a statistic, from its value under each row of the bootstrap's weights."""
    value, draws = values[0].item(), values[1:]
    usable = np.sort(draws.numpy()[np.isfinite(draws.numpy())])  # NumPy sorts several times as quickly
    if len(usable) == 0 or not math.isfinite(value):
        return Estimate(value)
    tail = NormalDist().cdf(-critical_value(resampling))
    low, high = _quantiles(usable, tail, 1 - tail)
    return Estimate(value, min(low, value), max(high, value), draws.float())


def _quantiles(in_order: np.ndarray, *shares: float) -> list[float]:
    return np.interp([share * (len(in_order) - 1) for share in shares], np.arange(len(in_order)), in_order).tolist()


def percentile(values: Tensor, resampling: Resampling, margin: Margin = _NO_MARGIN, most: float = math.inf) -> Estimate:
    """Compute a percentile interval, widened on each side for long tails and for events that the sample missed.

    Args:
        values: (1 + draws,), the statistic under each row of the bootstrap's weights.
        resampling: That bootstrap.
        margin: How far unobserved events could move the statistic.
        most: Its largest possible value. If its percentile interval is not negative, its smallest is taken to be 0.
    """
    plain = plain_percentile(values, resampling)
    if plain.draws is None:
        return plain
    # A block's influence is the covariance of the statistic with how often that block was drawn.
    deviations = (values[1:] - values[1:].nanmean()).nan_to_num(0, 0, 0).float()
    influence = deviations @ resampling.float_weights[1:]
    lowest, highest = (_EXTREME_BLOCKS * end.item() / len(deviations) for end in influence.aminmax())
    low = plain.value - math.hypot(plain.value - plain.low, max(-lowest, margin.down))
    high = plain.value + math.hypot(plain.high - plain.value, max(highest, margin.up))
    low = low if plain.low < 0 else max(low, 0.0)
    return Estimate(plain.value, low, max(plain.value, min(high, most)), plain.draws)


def in_unit_range(values: Tensor, resampling: Resampling, sample_size: Tensor) -> Estimate:
    """Apply `percentile` to a statistic between 0 and 1 that has this effective sample size."""
    return percentile(values, resampling, margin_in_unit_range(values[0], sample_size), most=1)


def mean_over_classes(
    values: Tensor, resampling: Resampling, by_class: Tensor, sample_size: Tensor, steps: float = 0.0
) -> Estimate:
    """Apply `percentile` to a mean over classes of values between 0 and 1, such as mIoU or mAP.

    Args:
        values: (1 + draws,), the mean under each row of the bootstrap's weights.
        resampling: That bootstrap.
        by_class: Each class's value, with NaN for a class that is left out.
        sample_size: Each class's effective sample size.
        steps: How far the mean can jump either way without the draws showing it.
    """
    # An unseen image may be hard for one class, or for all of them at once.
    margins = margin_in_unit_range(by_class, sample_size), margin_in_unit_range(values[0], sample_size.max())
    down, up = (math.hypot(max(side), steps) for side in zip(*margins, strict=True))
    return percentile(values, resampling, Margin(down, up), most=1)


def recentred(exact: Tensor, coarse: Tensor) -> Tensor:
    """Shift the draws of a statistic between 0 and 1, which were made on coarse bins, to its exact value."""
    return (coarse.double() - coarse[0] + exact).clamp(0, 1)


def at_a_quantile(figure: Callable[[float], Tensor], share: float, sample_size: Tensor, estimate: Estimate) -> Estimate:
    """Widen the interval of a metric that is read at the threshold which cuts off a given share of the answers.

    In the population, the sample's threshold may cut off another share. So the metric is also read at both ends of
    that share's interval (Woodruff's method). If that interval includes 0, the sample does not bound the threshold.

    Args:
        figure: Computes the metric from the share. For a negative share, it returns the worst possible value.
        share: The share at which the metric is defined.
        sample_size: The effective number of answers that it is a share of.
        estimate: The metric with its bootstrap interval.
    """
    if math.isnan(estimate.low):
        return estimate
    half_width = Z95 * math.sqrt(share * (1 - share) / max(1.0, sample_size.item()))
    ends = [figure(each).item() for each in (share - half_width, share + half_width)]
    return replace(estimate, low=min(estimate.low, *ends), high=max(estimate.high, *ends))


def summed_gaps(
    gaps: Tensor, resampling: Resampling, by_chance: float, margin: float, exact: float | None = None
) -> Estimate:
    """Estimate a calibration error, which is a sum of the absolute values of weighted gaps.

    Such a sum is biased upward, so a percentile interval misses a true value near 0. By the triangle inequality, its
    error is at most the sum of the gaps' absolute errors, which the bootstrap estimates where bins are well filled.

    Args:
        gaps: (1 + draws, bins) weighted signed gaps.
        resampling: The bootstrap that gave them.
        by_chance: What a calibrated model may score. The interval extends at least this far below the value, since the
            draws show no spread in a bin without mistakes.
        margin: How far unobserved events could raise the error.
        exact: The value to report, if the gaps only approximate it.
    """
    totals = gaps.abs().sum(1)
    value = totals[0].item() if exact is None else exact
    if len(gaps) == 1 or math.isnan(value):
        return Estimate(value)
    errors = (gaps[1:] - gaps[0]).abs_().sum(1).numpy()
    (usual,) = _quantiles(np.sort(errors[~np.isnan(errors)]), 0.95) if not np.isnan(errors).all() else [math.nan]
    half_width = usual * critical_value(resampling) / Z95
    low, high = value - max(half_width, by_chance), value + math.hypot(half_width, margin)
    return Estimate(value, max(0.0, low), min(1.0, high), totals[1:].float())


def combined(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """Add weighted independent estimates. Their errors add in quadrature (Newcombe 1998; Zou and Donner 2008)."""
    value = sum(weight * each.value for weight, each in terms)
    distances = [sorted(weight * (end - each.value) for end in (each.low, each.high)) for weight, each in terms]
    down, up = (math.hypot(*side) for side in zip(*distances, strict=True))
    return Estimate(value, value - down, value + up)


@np.errstate(all="ignore")
def proportion(hits: Tensor, totals: Tensor, resampling: Resampling, z: float = Z95) -> Tensor:
    """Estimate a share from (blocks, ...) counts, and return (3, ...): its value and the ends of its interval.

    This is Wilson's interval, at the effective sample size that the variance between blocks implies. Unlike a
    percentile interval, it does not shrink to a point when every answer is a hit. The variance is the jackknife's, with
    an allowance for the most extreme block, since a few large groups may hold most of the answers.
    """
    part, whole = hits.numpy(), totals.numpy()
    count = whole.sum(0)
    share = part.sum(0) / count
    influence = (part - share * whole) / np.maximum(count - whole, 1e-9)
    extremes = np.array([influence.min(0), influence.max(0)])
    variances = (influence**2).sum(0) + (_EXTREME_BLOCKS / Z95 * extremes) ** 2
    sample_size = np.maximum(share * (1 - share) / variances, kish_sample_size(whole, resampling))
    sample_size = np.fmin(sample_size, effective_sample_size(totals, resampling, hits).numpy())
    # Wilson's limit lies too near a count of one or two, so there is a continuity correction, which fades on
    # the side that faces away from a rare count.
    shares = (share + np.array([share - 1, share]).clip(-0.5, 0.5) / sample_size).clip(0, 1)
    pull = critical_value(resampling, z) ** 2 / sample_size
    centre = (shares + pull / 2) / (1 + pull)
    half_width = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    # The exact limit is the wider one for a very small sample.
    unseen = zero_count_bound(torch.from_numpy(sample_size)).numpy()
    low, high = np.minimum((centre - half_width)[0], 1 - unseen[0]), np.maximum((centre + half_width)[1], unseen[1])
    return torch.from_numpy(np.array([share, low.clip(0, share), high.clip(share, 1)]))
