"""What a sample may have missed. Resampling shows only the spread of what was seen, so intervals need room for more.

A kind of answer that makes up about 3.7 / n of a population is absent from one sample of n in forty. Every allowance
here follows from that, and so shrinks as 1 / n, faster than the resampled spread that it is combined with.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.metric import Resampling

_FEW_BLOCKS = 20  # with so many, the spread between blocks is half trusted


class Room(NamedTuple):
    """How far unseen answers could move a figure down, and up."""

    down: float = 0.0
    up: float = 0.0


def whole_groups(totals: Tensor, resampling: Resampling) -> Tensor:
    """How many independent trials (blocks, ...) counts are worth if each group is right or wrong as a whole.

    This is Kish's effective sample size. Where blocks hold several groups, the variance of the groups' sizes is
    recovered from that of the blocks'.
    """
    count, blocks = totals.sum(0), min(resampling.groups, len(totals))
    squares = totals.square().sum(0) - count.square() * (1 / blocks - 1 / resampling.groups)
    return (count.square() / squares).minimum(count).nan_to_num()


def independent_trials(totals: Tensor, resampling: Resampling, hits: Tensor | None = None) -> Tensor:
    """How many independent trials (blocks, ...) counts are worth, as far as unseen answers go.

    A few blocks cannot show how much groups differ, so their groups count as one trial each. The more blocks there
    are, the more their answers count singly.

    Args:
        totals: The answers in each block.
        resampling: It gives the number of groups.
        hits: Those of the answers that are of one kind. Then only blocks that hold the rarer kind are evidence.
    """
    sides = [totals] if hits is None else [hits, totals - hits]
    evidence = torch.stack([(side > 1e-9).sum(0) for side in sides]).amin(0)
    distrust = 1 / (1 + (evidence / _FEW_BLOCKS) ** 3)
    return (1 / (distrust / whole_groups(totals, resampling) + (1 - distrust) / totals.sum(0))).nan_to_num()


def unseen_share(trials: Tensor) -> Tensor:
    """The largest share of a population that so many trials can miss: Clopper and Pearson's limit for a count of 0."""
    return 1 - 0.025 ** (1 / trials)


def room_in_unit_range(values: Tensor, trials: Tensor) -> Room:
    """For a figure from 0 to 1 that unseen answers could pull to either end; or for the mean of one for each class.

    Args:
        values: The figure, or each class's, which is NaN for a class that takes no part.
        trials: The independent trials behind each.
    """
    share, classes = unseen_share(trials), max(1, int(values.isfinite().sum()))
    down, up = ((share * distance).nan_to_num().norm().item() / classes for distance in (values, 1 - values))
    return Room(down, up)


def gaps_if_calibrated(variances: Tensor, weights: Tensor) -> float:
    """The calibration error that a calibrated model reaches by chance in about one sample in forty.

    Args:
        variances: The binomial variance of the number of hits in each bin.
        weights: What one hit in each bin adds to the error.
    """
    variances = variances.clamp(min=0)
    means = (variances * (2 / math.pi)).sqrt().minimum(2 * variances)  # the second holds where hits are rare
    spread = ((variances - means.square()) * weights.square()).nansum().sqrt()
    return ((means * weights).nansum() + 2 * spread).item()
