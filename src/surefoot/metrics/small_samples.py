"""Small-sample corrections to the bootstrap: effective sample sizes, and margins for events that were not observed.

The bootstrap shows only the spread of what is in the sample. An event with a probability of 3.7 / n is absent from one
sample of n in forty (the two-sided form of the "rule of three"), so each interval is widened by the effect that such an
event could have. These margins shrink as 1 / n, faster than the bootstrap's spread, so they matter for small samples
and for nearly perfect models.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.metric import Resampling

_FEW_BLOCKS = 20  # with this many blocks, the spread between them is given half its full weight


class Margin(NamedTuple):
    """How far events that the sample missed could lower a metric, and how far they could raise it."""

    down: float = 0.0
    up: float = 0.0


def kish_sample_size(totals: Tensor, resampling: Resampling) -> Tensor:
    """Compute Kish's effective sample size, which holds if each group is right or wrong as a whole.

    `totals` is (blocks, ...): the number of answers in each block. Where a block holds several groups, the variance of
    the groups' sizes is recovered from that of the blocks' sizes.
    """
    count, blocks = totals.sum(0), min(resampling.groups, len(totals))
    squares = totals.square().sum(0) - count.square() * (1 / blocks - 1 / resampling.groups)
    return (count.square() / squares).minimum(count).nan_to_num()


def effective_sample_size(totals: Tensor, resampling: Resampling, hits: Tensor | None = None) -> Tensor:
    """Estimate how many independent answers a clustered sample is worth, for the purpose of `zero_count_bound`.

    A few blocks cannot show how much the answers within a group depend on each other, so the result is then near
    `kish_sample_size`. With more blocks, it approaches the number of answers.

    Args:
        totals: (blocks, ...), the number of answers in each block.
        resampling: The bootstrap, which knows the number of groups.
        hits: How many of those answers are positive. If given, only the blocks that hold the rarer outcome count.
    """
    sides = [totals] if hits is None else [hits, totals - hits]
    evidence = torch.stack([(side > 1e-9).sum(0) for side in sides]).amin(0)
    distrust = 1 / (1 + (evidence / _FEW_BLOCKS) ** 3)
    return (1 / (distrust / kish_sample_size(totals, resampling) + (1 - distrust) / totals.sum(0))).nan_to_num()


def zero_count_bound(sample_size: Tensor) -> Tensor:
    """Bound the probability of an event that never occurred in a sample: the upper 95% Clopper-Pearson limit."""
    return 1 - 0.025 ** (1 / sample_size)


def margin_in_unit_range(values: Tensor, sample_size: Tensor) -> Margin:
    """Compute the margin of a metric between 0 and 1, which unobserved answers could pull towards either end.

    Args:
        values: The metric; or, for a mean over classes, each class's value, with NaN for a class that is left out.
        sample_size: The effective sample size behind each value.
    """
    share, classes = zero_count_bound(sample_size), max(1, int(values.isfinite().sum()))
    down, up = ((share * distance).nan_to_num().norm().item() / classes for distance in (values, 1 - values))
    return Margin(down, up)


def chance_calibration_error(variances: Tensor, weights: Tensor) -> float:
    """Compute the calibration error that a perfectly calibrated model exceeds by chance in about one sample in forty.

    Args:
        variances: The binomial variance of the number of right answers in each bin.
        weights: What one right answer in each bin adds to the error.
    """
    variances = variances.clamp(min=0)
    # A bin's mean absolute deviation is the normal distribution's, or twice the variance where mistakes are rare.
    means = (variances * (2 / math.pi)).sqrt().minimum(2 * variances)
    spread = ((variances - means.square()) * weights.square()).nansum().sqrt()
    return ((means * weights).nansum() + 2 * spread).item()
