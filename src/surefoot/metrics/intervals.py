"""95% intervals from resampled blocks of images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import NormalDist

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Resampling
from surefoot.core.seeds import derive
from surefoot.metrics.unseen import Room, independent_trials, room_in_unit_range, unseen_share, whole_groups

DRAWS = 1000
Z95 = NormalDist().inv_cdf(0.975)
_EXTREME_BLOCKS = 3.5  # a sample may lack so many more blocks like its most extreme one
_NO_ROOM = Room()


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


def plain_percentile(values: Tensor, resampling: Resampling) -> Estimate:
    """The percentile interval of a statistic, from its value under each row of the resampling's weights."""
    value, draws = values[0].item(), values[1:]
    usable = draws[draws.isfinite()]
    if len(usable) == 0 or not math.isfinite(value):
        return Estimate(value)
    tail = NormalDist().cdf(-critical_value(resampling))
    low, high = usable.quantile(usable.new_tensor([tail, 1 - tail])).tolist()
    return Estimate(value, min(low, value), max(high, value), draws.float())


def percentile(values: Tensor, resampling: Resampling, room: Room = _NO_ROOM, most: float = math.inf) -> Estimate:
    """A percentile interval, widened on each side for long tails and for what the sample may have missed.

    Args:
        values: The statistic under each row of the resampling's weights.
        resampling: The one that gave those values.
        room: How far unseen answers could move the statistic.
        most: The largest value that it can have. One that is never negative here is taken to stop at 0.
    """
    plain = plain_percentile(values, resampling)
    if plain.draws is None:
        return plain
    # A block's influence is the covariance of the statistic with how often that block was drawn.
    deviations = (values[1:] - values[1:].nanmean()).nan_to_num(0, 0, 0).double()
    influence = deviations @ resampling.weights[1:] / len(deviations)
    lowest, highest = (_EXTREME_BLOCKS * end.item() for end in influence.aminmax())
    low = plain.value - math.hypot(plain.value - plain.low, max(-lowest, room.down))
    high = plain.value + math.hypot(plain.high - plain.value, max(highest, room.up))
    low = low if plain.low < 0 else max(low, 0.0)
    return Estimate(plain.value, low, max(plain.value, min(high, most)), plain.draws)


def in_unit_range(values: Tensor, resampling: Resampling, trials: Tensor) -> Estimate:
    """`percentile` for a statistic from 0 to 1 that rests on so many independent trials."""
    return percentile(values, resampling, room_in_unit_range(values[0], trials), most=1)


def mean_over_classes(
    values: Tensor, resampling: Resampling, by_class: Tensor, trials: Tensor, steps: float = 0.0
) -> Estimate:
    """`percentile` for the mean of a figure from 0 to 1 over classes, such as mIoU or mAP.

    Args:
        values: The mean under each row of the resampling's weights.
        resampling: The one that gave those values.
        by_class: Each class's figure; NaN for one that takes no part.
        trials: The independent trials behind each class.
        steps: How far the mean can jump either way without the draws showing it.
    """
    # An unseen image may be hard for one class, or for all of them at once.
    rooms = room_in_unit_range(by_class, trials), room_in_unit_range(values[0], trials.max())
    down, up = (math.hypot(max(side), steps) for side in zip(*rooms, strict=True))
    return percentile(values, resampling, Room(down, up), most=1)


def recentred(exact: Tensor, coarse: Tensor) -> Tensor:
    """The draws of a statistic from 0 to 1 whose value is exact, and whose spread was measured on coarser bins."""
    return (coarse - coarse[0] + exact).clamp(0, 1)


def at_a_quantile(figure: Callable[[float], Tensor], share: float, trials: Tensor, estimate: Estimate) -> Estimate:
    """Widens the interval of a figure that is read at the threshold which cuts off a given share of the answers.

    The population may have another share beyond the sample's threshold, so the figure is also read at both ends of
    that share's interval (Woodruff's method). Where that interval reaches 0, the sample does not bound the threshold.

    Args:
        figure: It takes the share. For a negative one, it gives the worst that is possible.
        share: The one that the figure is defined at.
        trials: The independent trials that the share is of.
        estimate: The figure with its resampled interval.
    """
    if math.isnan(estimate.low):
        return estimate
    reach = Z95 * math.sqrt(share * (1 - share) / max(1.0, trials.item()))
    ends = [figure(each).item() for each in (share - reach, share + reach)]
    return replace(estimate, low=min(estimate.low, *ends), high=max(estimate.high, *ends))


def summed_gaps(
    gaps: Tensor, resampling: Resampling, by_chance: float, room: float, exact: float | None = None
) -> Estimate:
    """A calibration error, which sums the absolute values of weighted gaps.

    Such a sum is biased upward, so a percentile interval misses a true value near 0. By the triangle inequality it is
    off by at most the summed absolute errors of the gaps, and those the bootstrap estimates where bins are well filled.

    Args:
        gaps: (1 + draws, bins) weighted signed gaps.
        resampling: The one that gave them.
        by_chance: What a calibrated model may score. A bin with no errors has this spread, though no draw shows it.
        room: How far unseen answers could raise the error.
        exact: The value, if the gaps only approximate it.
    """
    totals = gaps.abs().sum(1)
    value = totals[0].item() if exact is None else exact
    if len(gaps) == 1 or math.isnan(value):
        return Estimate(value)
    reach = (gaps[1:] - gaps[0]).abs_().sum(1).nanquantile(0.95).item() * critical_value(resampling) / Z95
    low, high = value - max(reach, by_chance), value + math.hypot(reach, room)
    return Estimate(value, max(0.0, low), min(1.0, high), totals[1:].float())


def combined(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """A weighted sum of independent estimates, whose reaches add in quadrature (Newcombe 1998; Zou and Donner 2008)."""
    value = sum(weight * each.value for weight, each in terms)
    reaches = [sorted(weight * (end - each.value) for end in (each.low, each.high)) for weight, each in terms]
    down, up = (math.hypot(*side) for side in zip(*reaches, strict=True))
    return Estimate(value, value - down, value + up)


def proportion(hits: Tensor, totals: Tensor, resampling: Resampling, z: float = Z95) -> Tensor:
    """(value, low, high) of a share, from its (blocks, ...) counts.

    Wilson's interval at the number of independent trials that the spread between blocks is worth. Unlike a
    percentile interval, it does not shrink to a point when every trial is a hit. The spread is the jackknife's, with
    an allowance for the most extreme block, since a few large groups may hold most of the answers.
    """
    count = totals.sum(0)
    share = hits.sum(0) / count
    influence = (hits - share * totals) / (count - totals).clamp(min=1e-9)
    extremes = torch.stack([influence.amin(0), influence.amax(0)])
    variances = influence.square().sum(0) + (_EXTREME_BLOCKS / Z95 * extremes).square()
    trials = (share * (1 - share) / variances).nan_to_num(math.inf).maximum(whole_groups(totals, resampling))
    trials = trials.minimum(independent_trials(totals, resampling, hits))
    # Wilson's limit lies too near a count of one or two, so there is a continuity correction, which fades on
    # the side that faces away from a rare count.
    shares = (share + torch.stack([share - 1, share]).clamp(-0.5, 0.5) / trials).clamp(0, 1)
    pull = critical_value(resampling, z) ** 2 / trials
    centre = (shares + pull / 2) / (1 + pull)
    reach = (pull * shares * (1 - shares) + pull.square() / 4).sqrt() / (1 + pull)
    unseen = unseen_share(trials)  # the exact limit, which is the wider one for a handful of trials
    low, high = (centre - reach)[0].minimum(1 - unseen[0]), (centre + reach)[1].maximum(unseen[1])
    return torch.stack([share, low.clamp(min=0).minimum(share), high.clamp(max=1).maximum(share)])
