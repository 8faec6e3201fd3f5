"""Thresholds that keep a promise: planned on held-out answers, then tested once on reserved ones."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.posthoc.deciding.bounds import RISK, Array, binomial_bound, fewest_flawless, upper_bound
from surefoot.posthoc.deciding.conformal import conformal_threshold, fewest_groups
from surefoot.posthoc.deciding.decider import FAR, NEVER

_SHARES = np.concatenate([np.arange(1, 49) / 50, [0.97, 0.98, 0.99, 0.995, 1]])  # answered, at the thresholds tried


class Certified(NamedTuple):
    threshold: float
    bound: float | None = None  # what is certified there: the level asked for, or else a higher one


@dataclass(frozen=True)
class Answered:
    """The answers that only a threshold on their score could still refer."""

    scores: Array
    wrong: Array  # 0 or 1
    doubt: Array  # one minus the calibrated confidence
    groups: NDArray[np.int64]
    weights: Array  # with the answers that are referred anyway, they sum to 1 in each group
    count: int  # of groups
    single: bool  # a group is one answer

    def sums(self, values: Array, thresholds: Array, by_group: bool = False) -> Array:
        """(groups or 1, thresholds): weighted, over the answers that each of the falling thresholds accepts."""
        rows, width = self.count if by_group else 1, len(thresholds) + 1
        cells = np.searchsorted(-thresholds, -self.scores) + self.groups * width * by_group
        return np.bincount(cells, values * self.weights, rows * width).reshape(rows, width)[:, :-1].cumsum(1)


@dataclass(frozen=True)
class ErrorPlan:
    """The thresholds to test, in order, frozen on answers that are not reserved."""

    rest: Answered
    level: float
    risk: float = RISK

    @cached_property
    def _forecast(self) -> tuple[Array, Array, Array]:
        """Falling thresholds, with the share that each answers and its error."""
        rest = self.rest
        if not len(rest.scores):
            return np.array([-FAR]), np.zeros(1), np.ones(1)
        thresholds = np.unique(np.append(np.quantile(rest.scores, 1 - _SHARES[:-1], method="lower"), -FAR))[::-1]
        total, seen, foreseen = (rest.sums(each, thresholds)[0] for each in (np.ones(1), rest.wrong, rest.doubt))
        # A few errors say little, so the model's own doubt counts too, for as much as one error.
        error = (seen + 1) / (total + total / np.maximum(foreseen, 1e-9))
        return thresholds, total / rest.count, error

    def sequence(self, groups: int) -> Array:
        """From the threshold likeliest to pass on so many reserved groups, down to accepting everything."""
        thresholds, share, error = self._forecast
        bounds = binomial_bound(groups * share * error, groups * share, self.risk)
        return thresholds[np.argmax(self._evidence) if bounds.min() <= self.level else np.argmin(bounds) :]

    @property
    def _evidence(self) -> Array:
        """What a group adds at each threshold, in nats: a binomial tail falls at the rate of this divergence."""
        _, share, error = self._forecast
        error, level = error.clip(1e-12, self.level), self.level
        return share * (error * np.log(error / level) + (1 - error) * np.log((1 - error) / (1 - level)))

    @property
    def groups_needed(self) -> float:
        """To pass about four times in five. Infinite where no threshold seems to reach the level."""
        best = self._evidence.max()
        return -math.log(self.risk / (1 if self.rest.single else 2)) / best if best > 1e-9 else math.inf

    def certify(self, reserved: Answered) -> Certified:
        """A fixed sequence stops at its first failure, so it needs no correction for the number of thresholds.

        If the very first fails, its own bound still holds, and is what can be promised.
        """
        thresholds = self.sequence(reserved.count)
        wrong, total = (reserved.sums(each, thresholds, not reserved.single) for each in (reserved.wrong, np.ones(1)))
        bounds = upper_bound(wrong, total, reserved.single, self.risk)
        last_passed = max(int(np.cumprod(bounds <= self.level).sum()) - 1, 0)
        return Certified(float(thresholds[last_passed]), max(self.level, float(bounds[last_passed])))


@dataclass(frozen=True)
class Sought:
    """Things of a watched class. Each is missed unless its notice exceeds the threshold."""

    notice: Array
    groups: NDArray[np.int64]  # numbered from 0, among those that have any
    weights: Array  # sum to 1 in each group
    single: bool  # a group is one thing

    @property
    def count(self) -> int:
        return round(self.weights.sum())

    @property
    def lost(self) -> float:
        """The share that no threshold finds, such as objects with no box at all."""
        return float(self.weights[self.notice <= -NEVER].sum() / max(1, self.count))

    def bound(self, threshold: float) -> float:
        missed = np.bincount(self.groups, self.weights * (self.notice <= threshold), self.count).clip(max=1)
        return float(upper_bound(missed, np.ones(self.count), self.single))

    def aim(self, level: float) -> float:
        """The threshold that misses about this share beyond what is lost anyway. It promises nothing."""
        found = self.control(min(self.lost + max(level, 1 / (self.count + 1)), 0.999)) if self.count else None
        return NEVER if found is None else found

    def control(self, level: float) -> float | None:
        """By conformal risk control: the expected share that a new group misses is within the level."""
        lowest = -conformal_threshold(-self.notice, level, self.weights)
        return _just_under(lowest) if lowest > -NEVER else None


def bound_misses(reserved: Sought, level: float, aimed: float) -> Certified:
    """Misses only grow with the threshold, so testing all thresholds in rising order costs no confidence."""
    if reserved.count < fewest_flawless(level, reserved.single):
        return Certified(aimed, max(level, reserved.bound(aimed)) if reserved.count else None)
    thresholds = [_just_under(notice) for notice in np.unique(reserved.notice)]
    return Certified(thresholds[max(bisect_right(thresholds, level, key=reserved.bound) - 1, 0)], level)


def control_misses(reserved: Sought, level: float, aimed: float, lost: float = 0) -> Certified:
    """Out of reach, the level rises: by what one more group could add, and by what the rest showed to be lost."""
    if reserved.count < fewest_groups(level):
        level += 1 / (reserved.count + 1)
    for each in (level, level + lost):
        if each < 1 and (threshold := reserved.control(each)) is not None:
            return Certified(threshold, each)
    return Certified(aimed)


def _just_under(notice: float) -> float:
    """By more than another batch size or device could move it."""
    return min(float(notice - 1e-5 * max(1, abs(notice))), NEVER)
