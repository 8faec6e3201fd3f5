"""Small-sample corrections to the bootstrap: effective sample sizes, and margins for events that were not observed.

The bootstrap shows only the spread of what is in the sample. An event with a probability of 3.7 / n is absent from one
sample of n in forty (the two-sided form of the "rule of three"), so each interval is widened by the effect that such an
event could have. These margins shrink as 1 / n, faster than the bootstrap's spread, so they matter for small samples
and for nearly perfect models.

The tables here are small, and a run goes through thousands of them. So the arithmetic is NumPy's, whose operators take
a fraction of the time of torch's to start.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.core.metric import Resampling

_FEW_BLOCKS = 20  # with this many blocks, the spread between them is given half its full weight


class Margin(NamedTuple):
    """How far events that the sample missed could lower a metric, and how far they could raise it."""

    down: float = 0.0
    up: float = 0.0


@np.errstate(all="ignore")
def kish_sample_size(totals: np.ndarray, resampling: Resampling) -> np.ndarray:
    """Compute Kish's effective sample size, which holds if each group is right or wrong as a whole.

    `totals` is (blocks, ...): the number of answers in each block. Where a block holds several groups, the variance of
    the groups' sizes is recovered from that of the blocks' sizes.
    """
    count, blocks = totals.sum(0), min(resampling.groups, len(totals))
    squares = (totals**2).sum(0) - count**2 * (1 / blocks - 1 / resampling.groups)
    return np.fmin(count**2 / squares, count)


@np.errstate(all="ignore")
def effective_sample_size(totals: Tensor, resampling: Resampling, hits: Tensor | None = None) -> Tensor:
    """Estimate how many independent answers a clustered sample is worth, for the purpose of `zero_count_bound`.

    A few blocks cannot show how much the answers within a group depend on each other, so the result is then near
    `kish_sample_size`. With more blocks, it approaches the number of answers.

    Args:
        totals: (blocks, ...), the number of answers in each block.
        resampling: The bootstrap, which knows the number of groups.
        hits: How many of those answers are positive. If given, only the blocks that hold the rarer outcome count.
    """
    counts = totals.numpy()
    sides = [counts] if hits is None else [hits.numpy(), counts - hits.numpy()]
    evidence = np.min([(side > 1e-9).sum(0) for side in sides], 0)
    distrust = 1 / (1 + (evidence / _FEW_BLOCKS) ** 3)
    size = 1 / (distrust / kish_sample_size(counts, resampling) + (1 - distrust) / counts.sum(0))
    return torch.from_numpy(np.asarray(np.fmax(size, 0)))


@np.errstate(all="ignore")
def zero_count_bound(sample_size: Tensor) -> Tensor:
    """Bound the probability of an event that never occurred in a sample: the upper 95% Clopper-Pearson limit."""
    return torch.from_numpy(np.asarray(1 - 0.025 ** (1 / sample_size.numpy())))


def margin_in_unit_range(values: Tensor, sample_size: Tensor) -> Margin:
    """Compute the margin of a metric between 0 and 1, which unobserved answers could pull towards either end.

    Args:
        values: The metric; or, for a mean over classes, each class's value, with NaN for a class that is left out.
        sample_size: The effective sample size behind each value.
    """
    share, each = zero_count_bound(sample_size).numpy(), values.numpy()
    classes = max(1, int(np.isfinite(each).sum()))
    down, up = (math.sqrt(_sum_of_known((share * distance) ** 2)) / classes for distance in (each, 1 - each))
    return Margin(down, up)


@np.errstate(all="ignore")
def chance_calibration_error(variances: Tensor, weights: Tensor) -> float:
    """Compute the calibration error that a perfectly calibrated model exceeds by chance in about one sample in forty.

    Args:
        variances: The binomial variance of the number of right answers in each bin.
        weights: What one right answer in each bin adds to the error.
    """
    variance, weight = np.maximum(variances.numpy(), 0), weights.numpy()
    # A bin's mean absolute deviation is the normal distribution's, or twice the variance where mistakes are rare.
    means = np.minimum(np.sqrt(variance * (2 / math.pi)), 2 * variance)
    return _sum_of_known(means * weight) + 2 * math.sqrt(_sum_of_known((variance - means**2) * weight**2))


def _sum_of_known(values: np.ndarray) -> float:
    """Sum values that are not negative, leaving out NaN. `np.nansum` takes several times as long to start."""
    return float(np.fmax(values, 0).sum())
