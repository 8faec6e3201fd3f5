"""The threshold of an error promise, chosen and tested on the same independent answers. No label is set aside.

The answers are ranked from the surest down, and the error among the first k is tested for every k in turn. A test may
start at a few ranks, which depend only on the number of answers and the level, and each start has its share of the
risk. Risk is carried on for as long as the tests pass, and is lost at a failure (the fallback procedure of Wiens 2003).
docs/certification.md has the proof. It needs a score that was not fitted on these answers.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from surefoot.conformal.bounds import RISK, Array, binomial_bound, fewest_flawless
from surefoot.conformal.promises import Certified, ScoredAnswers
from surefoot.conformal.quantiles import FAR

# The main start is at this share of the answers, or earlier if the level would allow so many errors there.
_MAIN_SHARE, _MAIN_ERRORS = 0.55, 12
_SPACING = 1.6  # the ratio between the ranks of neighbouring starts
# The weights by which the risk is divided: of one start before the main one, of that one, and of each after it.
_EARLY_WEIGHT, _MAIN_WEIGHT, _LATE_WEIGHT = 4, 10, 1


def certify_ranked(answers: ScoredAnswers, level: float, risk: float = RISK, rounding: float = 0) -> Certified:
    """Return the lowest threshold whose error is bounded by the level, or else one with the higher bound that it has.

    Where some answers are copies of others, the threshold must pass both with them and without them.

    Args:
        answers: Single answers, none of which is referred for another reason.
        level: The most that the error may be.
        risk: The chance that the bound is wrong.
        rounding: The relative amount by which another device might move a score. No threshold is put closer to one.
    """
    weightings = [answers.weights] if answers.pooled is None else [answers.weights, answers.pooled]
    parts = ((answers.scores[each > 0], answers.wrong[each > 0]) for each in weightings)
    tests = [_RankTest.of(*part, level, risk, rounding) for part in parts]
    scores = np.unique(answers.scores)[::-1]
    margins = rounding * np.maximum(1, abs(scores))
    # A threshold accepts one of the scores and all higher ones. It cannot part two that rounding might swap.
    can_part = np.append(scores[:-1] - scores[1:] > 2 * margins[:-1], True)
    thresholds = np.append((scores - margins)[:-1], -FAR)[can_part]
    passed = np.all([test.passes(thresholds) for test in tests], 0)
    if passed.any():
        return Certified(float(thresholds[passed][-1]), level)
    bound, threshold = min(
        (max(test.bound(threshold, own_risk) for test in tests), threshold)
        for threshold, own_risk in tests[0].starting_thresholds().items()
    )
    return Certified(threshold, max(level, bound))


@dataclass(frozen=True)
class _RankTest:
    """The test of one set of independent answers."""

    scores: Array  # falling
    errors: NDArray[np.int64]  # among the first 0, 1, 2, ... answers
    level: float
    risk: float
    rounding: float

    @classmethod
    def of(cls, scores: Array, wrong: Array, level: float, risk: float, rounding: float) -> "_RankTest":
        # Equal scores come in a random order, since files are often sorted by class.
        order = np.argsort(-scores)
        equals_next = np.append(scores[order[:-1]] == scores[order[1:]], False)[: len(scores)]
        tied = order[is_tied := equals_next | np.roll(equals_next, 1)]
        order[is_tied] = tied[np.lexsort((np.random.default_rng(0).random(len(scores))[tied], -scores[tied]))]
        return cls(scores[order], np.append(0, np.cumsum(wrong[order])).astype(np.int64), level, risk, rounding)

    @cached_property
    def _margins(self) -> Array:
        return self.rounding * np.maximum(1, abs(self.scores))

    @cached_property
    def _cuts(self) -> NDArray[np.int64]:
        """The numbers of answers that a threshold can accept, in rising order. It cannot part equal scores."""
        return np.append(np.flatnonzero(-np.diff(self.scores) > 2 * self._margins[1:]) + 1, len(self.scores))

    @cached_property
    def _starts(self) -> dict[int, float]:
        return starting_ranks(len(self.scores), self.level, self.risk, int(self._cuts[0]))

    @cached_property
    def _passed(self) -> NDArray[np.bool_]:
        """Whether the test of the first 0, 1, 2, ... answers was reached, and passed."""
        from scipy.special import bdtr

        count = len(self.scores)
        starts, passed, carried = self._starts, np.zeros(count + 1, dtype=bool), 0.0
        # A right answer lowers the p-value, so a test can first fail only at a start or at an error.
        ranks, p_values = np.append(list(starts), np.flatnonzero(np.diff(self.errors)) + 1), np.zeros(count + 1)
        p_values[ranks] = bdtr(self.errors[ranks], ranks, self.level)
        for (start, risk), end in zip(starts.items(), [*starts, count + 1][1:], strict=True):
            passed[start:end] = np.logical_and.accumulate(p_values[start:end] <= carried + risk)
            carried = (carried + risk) * passed[end - 1]
        passed[1 : self._cuts[0]] = passed[self._cuts[0]]
        return passed

    def passes(self, thresholds: Array) -> NDArray[np.bool_]:
        """Say which thresholds are certified. A test that starts with k answers starts below the score of the last."""
        accepted = np.searchsorted(-self.scores, -thresholds, side="right")
        return self._passed[accepted] & (self._passed[np.maximum(accepted - 1, 0)] | (thresholds == -FAR))

    def starting_thresholds(self) -> dict[float, float]:
        """The threshold and the risk of each start.

        A start among equal scores can accept only those above them. That is another test, so it has half the risk.
        """
        found: dict[float, float] = {}
        for start, risk in self._starts.items():
            cut, threshold = self._cuts[self._cuts <= start][-1], -FAR
            if cut < len(self.scores):
                threshold = float(np.nextafter(self.scores[cut] + self._margins[cut], math.inf))
            found[threshold] = found.get(threshold, 0) + (risk if cut == start else risk / 2)
        return found

    def bound(self, threshold: float, risk: float) -> float:
        accepted = int((self.scores >= threshold).sum())
        return float(binomial_bound(self.errors[accepted], accepted, risk))


@lru_cache(maxsize=64)
def starting_ranks(count: int, level: float, risk: float, surest: int = 1) -> dict[int, float]:
    """The ranks at which a test starts, in rising order, with the risk of each. The last is that of all the answers.

    `surest` answers share the highest score, as rounding to 1 makes them do. A start among those moves to their end.
    """
    if count < 2:
        return {count: risk}
    main = min(_MAIN_SHARE * count, _MAIN_ERRORS / level)
    late = np.geomspace(main, count, 1 + math.ceil(math.log(count / main, _SPACING)))[1:]
    weights = np.array([_EARLY_WEIGHT, _MAIN_WEIGHT, *[_LATE_WEIGHT] * len(late)])
    starts: dict[int, float] = {}
    given = 0.0
    for aim, so_far in zip([main / _SPACING, main, *late], risk * weights.cumsum() / weights.sum(), strict=True):
        rank = _nearest_step(aim, count, level, so_far) if aim <= main else round(aim)
        if rank < (fewest := fewest_flawless(level, True, so_far)):
            if aim < main:
                continue  # it could never pass, so the next start gets its risk
            rank = min(fewest, count) if count >= fewest_flawless(level, True, risk) else rank
        rank = max(rank, surest)
        starts[rank], given = starts.get(rank, 0) + float(so_far) - given, float(so_far)
    return dict(sorted(starts.items()))


def _nearest_step(aim: float, count: int, level: float, risk: float) -> int:
    """The rank near `aim` from which a test allows one more error. Counts are whole, so it has most power there."""
    from scipy.special import bdtrin

    steps = np.ceil(bdtrin(np.arange(_MAIN_ERRORS + 1), risk, level)).astype(int)
    near = steps[(steps > aim / 1.25) & (steps < min(count, aim * 1.25))]
    return int(near[abs(near - aim).argmin()]) if len(near) else max(1, round(aim))
