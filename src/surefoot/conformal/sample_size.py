"""How many labelled groups it would take to certify an error that the present ones could not.

Reading the error off the best of many thresholds would be far too hopeful, since a few sure answers are often all right
by chance. So a curve is fitted to all the answers: a floor, as wrong labels give, and a logistic function of the doubt.
The test's chance of passing is then averaged over the curves that the answers leave plausible. No promise rests on it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.conformal.bounds import Array, fewest_flawless, most_errors
from surefoot.conformal.promises import ROUNDING, ErrorPlan, ScoredAnswers
from surefoot.conformal.ranked import starting_ranks

_POWER = 0.8  # the chance of passing that is aimed at, as a share of that with the most groups
_FAIR_CHANCE, _EVEN_CHANCE, _GOOD_CHANCE = 0.25, 0.5, 0.9  # of passing with the most groups
_MOST_FLAWLESS, _MOST_GROWTH = 100, 10  # the most groups, as multiples of what a flawless model needs and of today's
_SIZES, _CURVES = 40, 100  # how many numbers of groups are tried, and with how many curves
# The prior. The floor is log-uniform from a hundredth of the level up to a half, and the slope is log-uniform too. The
# offset is normal, and moves the curve where the doubt's log-odds are at the pivot.
_FLOORS, _SLOPES, _OFFSETS, _OFFSET_STD, _PIVOT = 80, np.geomspace(0.5, 2.5, 7), np.linspace(-4, 4, 33), 1.5, -2
_MOST_WORTH = 20  # the most independent answers that the many answers of one group may count as


class SampleSize(NamedTuple):
    """The groups that the test of an error should be given."""

    groups: float  # infinite where no number is likely to be enough
    may_be_out_of_reach: bool = False  # the answers leave it open whether any number would be enough


def sample_size(
    plan: ErrorPlan, reserved: ScoredAnswers | None = None, ranked: ScoredAnswers | None = None
) -> SampleSize:
    """Estimate the groups with which the test passes four times in five, if the level can be reached.

    Args:
        plan: The level, the risk and the answers that were not reserved.
        reserved: The other answers, if there are any.
        ranked: The answers as `certify_ranked` tests them, if that is the test and not the plan.
    """
    samples = [plan.rest] if reserved is None else [plan.rest, reserved]
    single, tested = all(each.single for each in samples), samples[-1].count
    if not (len(plan.rest.scores) and tested):
        return SampleSize(math.inf)
    fewest = fewest_flawless(plan.level, single, plan.risk)
    most = max(_MOST_FLAWLESS * fewest, _MOST_GROWTH * tested)
    sizes = np.geomspace(max(fewest, 1.5 * tested), most, _SIZES).round()
    weightings = zip(*(_sums(each, plan.thresholds) for each in samples), strict=False)
    chances = np.min([_chances(plan, np.hstack(each), samples, sizes, bool(ranked)) for each in weightings], 0)
    frozen = ranked or reserved  # in the plan's answers, each fold's calibrator parts those that are equal
    if chances[-1] < _FAIR_CHANCE and frozen and len(frozen.scores):
        of_surest = _chances_of_surest(plan, frozen, sizes, bool(ranked))
        chances = of_surest if of_surest[-1] > _EVEN_CHANCE else chances
    if chances[-1] < _FAIR_CHANCE:
        return SampleSize(math.inf)
    return SampleSize(sizes[np.argmax(chances >= _POWER * chances[-1])], bool(chances[-1] < _GOOD_CHANCE))


def _sums(answers: ScoredAnswers, thresholds: Array) -> Array:
    """Return (weightings, 3, groups, thresholds): the accepted answers, the wrong ones and their doubt."""
    largest = answers.largest(thresholds)[-1]
    sums = [answers.shares(each, thresholds, largest) for each in (np.ones(1), answers.wrong, answers.doubt)]
    return np.moveaxis(np.stack(sums), 2, 0)


def _chances(plan: ErrorPlan, sums: Array, samples: Sequence[ScoredAnswers], sizes: Array, ranked: bool) -> Array:
    """Return the test's chance of passing with each of these numbers of groups, under one weighting."""
    from scipy.special import bdtr

    single = all(each.single for each in samples)
    worth = 1 if single else _worth(sums[0, :, -1], sums[1, :, -1], plan.level)
    shares = sums[0].sum(0) / sum(each.count for each in samples)
    total, wrong, doubt = np.diff(worth * sums.sum(1), prepend=0)
    errors = _plausible_errors(total, wrong, doubt, plan.level)
    chances = []
    for size in sizes:
        ranks, risks, at_ranks = np.ceil(size * shares), np.full(len(shares), plan.risk), errors
        if ranked:
            ranks, risks = np.array(list(starting_ranks(math.ceil(size * shares[-1]), plan.level, plan.risk).items())).T
            at_ranks = np.stack([np.interp(ranks / size, shares, each) for each in errors])
        allowed = most_errors(ranks, plan.level, single, risks, 1 / worth)
        passes = bdtr(allowed.clip(0, ranks), ranks.astype(int), (at_ranks * worth).clip(max=1)) * (allowed >= 0)
        chances.append(passes.max(1).mean())
    return np.array(chances)


def _chances_of_surest(plan: ErrorPlan, answers: ScoredAnswers, sizes: Array, ranked: bool) -> Array:
    """Return the chances of a test of the answers that share the highest score, as rounding to 1 makes many do.

    Their doubt says nothing, so the curves fit them badly. But no label chose them, so their own error can be used.
    """
    from scipy.special import bdtr, betaincinv

    top, chances = answers.scores.max(), []
    for total, wrong, _ in _sums(answers, np.array([top - ROUNDING * max(1, abs(top))]))[..., 0]:
        worth = 1 if answers.single else _worth(total, wrong, plan.level)
        draws = (np.arange(_CURVES)[:, None] + 0.5) / _CURVES
        errors = betaincinv(1 + worth * wrong.sum(), 1 + worth * (total - wrong).sum(), draws)
        ranks, risks = np.ceil(sizes * total.sum() / answers.count).clip(min=1), np.full(len(sizes), plan.risk)
        if ranked:
            pairs = zip(sizes, ranks, strict=True)
            starts = (starting_ranks(int(size), plan.level, plan.risk, int(rank)) for size, rank in pairs)
            risks = np.array([each.get(int(rank), 1e-9) for each, rank in zip(starts, ranks, strict=True)])
        allowed = most_errors(ranks, plan.level, answers.single, risks, 1 / worth)
        passes = bdtr(allowed.clip(0, ranks), ranks.astype(int), (errors * worth).clip(max=1)) * (allowed >= 0)
        chances.append(passes.mean(0))
    return np.min(chances, 0)


def _worth(total: Array, wrong: Array, level: float) -> float:
    """Return the number of independent answers that would vary as little as one group's do."""
    error = wrong.sum() / max(total.sum(), 1e-9)
    variance = np.square(wrong - error * total).sum()
    return float(
        np.clip(error * (1 - error) * total.sum() / max(variance, 1e-9), 1, max(1, min(_MOST_WORTH, 0.5 / level)))
    )


def _plausible_errors(total: Array, wrong: Array, doubt: Array, level: float) -> Array:
    """Draw (curves, thresholds) errors among the accepted answers, from the sums between neighbouring thresholds."""
    from scipy.special import expit, logit

    log_odds = logit((doubt / total.clip(min=1e-9)).clip(1e-9, 1 - 1e-9))
    slopes, offsets = (each.reshape(-1, 1) for each in np.meshgrid(_SLOPES, _OFFSETS))
    floors = np.geomspace(level / 100, 0.5, _FLOORS)[:, None, None]
    rates = (floors + (1 - floors) * expit(_PIVOT + offsets + slopes * (log_odds - _PIVOT))).clip(max=1 - 1e-9)
    fits = np.log(rates) @ wrong + np.log1p(-rates) @ (total - wrong) - np.square(offsets[:, 0] / _OFFSET_STD) / 2
    posterior = np.exp(fits - fits.max()).cumsum()
    drawn = np.searchsorted(posterior, (np.arange(_CURVES) + 0.5) / _CURVES * posterior[-1])
    return (rates.reshape(-1, len(total))[drawn] * total).cumsum(1) / total.cumsum().clip(min=1e-9)
