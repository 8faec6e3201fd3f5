"""Thresholds that keep a promise: planned on held-out answers, then tested once on reserved ones.

Only groups of answers are independent: a patient's images, or an image's boxes. A promise must hold both for the mean
group and for all answers pooled, where a large group counts for more. No finite sample can rule out a rare group of
enormous size, so the pooled bound takes it that no group is larger than the largest that was held out.

Copies of an image are either an accident of the data set, or a sign that such images are common. So single answers are
tested twice where there are copies: once with one of each, and once with them all.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from surefoot.conformal.bounds import RISK, Array, binomial_bound, fewest_flawless, upper_bound
from surefoot.conformal.quantiles import FAR, NEVER, conformal_threshold, group_weights

# The candidate thresholds are those that accept these shares of the answers.
_SHARES = np.concatenate([np.arange(1, 49) / 50, [0.97, 0.98, 0.99, 0.995, 1]])
ROUNDING = 1e-5  # another batch size or device moves a score by less than this, relative to its size


class Certified(NamedTuple):
    """A threshold, and the bound that holds at it."""

    threshold: float
    bound: float | None = None  # the level that was asked for, or else a higher one; None if nothing can be promised


@dataclass(frozen=True)
class ScoredAnswers:
    """The answers that are accepted unless their score is too low. Each array has an entry for each of them."""

    scores: Array
    wrong: Array  # 0 or 1
    doubt: Array  # one minus the calibrated confidence
    groups: NDArray[np.int64]
    weights: Array  # with the answers that are referred anyway, they sum to 1 in each group
    count: int  # of groups
    single: bool  # whether every group is one answer, or copies of it. One of those then has all the weight.
    pooled: Array | None = None  # where a group can hold several answers: how many of them each entry represents
    images: Array | None = None  # in each group, and then in each of the groups that gave no answer. By default, one.

    @classmethod
    def of(
        cls,
        columns: Sequence[Array],
        kept: NDArray[np.bool_],
        images: NDArray[np.int64],
        groups: NDArray[np.int64],
        single: bool,
    ) -> Self:
        """Weigh some answers by their groups.

        Args:
            columns: Each answer's score, whether it is wrong, its doubt, and how many answers it represents.
            kept: The answers that are accepted unless their score is too low.
            images: The number of each answer's image.
            groups: The group of each image, by its number, including the images that gave no answer.
            single: Whether every group is one answer, or copies of it.
        """
        (group, weights), sizes = group_weights(images, groups, single), np.bincount(groups).astype(np.float64)
        answered = np.bincount(groups[images], minlength=len(sizes)) > 0
        scores, wrong, doubt, stands_for = (each[kept] for each in columns)
        pooled = None if single and sizes.max() == 1 else stands_for
        sizes = np.append(sizes[answered], sizes[~answered])
        return cls(scores, wrong, doubt, group[kept], weights[kept], int(answered.sum()), single, pooled, sizes)

    @property
    def sizes(self) -> Array:
        return np.ones(self.count) if self.images is None else self.images

    def shares(self, values: Array, thresholds: Array, largest: Array | float = 1) -> Array:
        """Sum the values over the answers that each of the falling thresholds accepts.

        The result is (groups, weightings, thresholds), and each group's sum is at most 1. The first weighting makes
        all groups count equally. The second pools the answers, in units of the `largest` group's at each threshold.
        Single answers are summed into one row.
        """
        sums = [self._sums(values * self.weights, thresholds)]
        if self.pooled is not None:
            sums.append(self._sums(values * self.pooled, thresholds) / largest)
        return np.stack(sums, 1)

    def largest(self, thresholds: Array) -> Array:
        """Return the most answers that any one group has accepted, at each threshold. It is at least 1."""
        if self.single or self.pooled is None:
            return np.ones(len(thresholds))
        return self._sums(self.pooled, thresholds).max(0, initial=1)

    def accepted(self, thresholds: Array) -> Array:
        """Count the answers that each threshold accepts, as (groups, thresholds), for each group in `sizes`."""
        return self._sums(self.weights if self.pooled is None else self.pooled, thresholds, len(self.sizes))

    def forecast(self, thresholds: Array) -> tuple[Array, Array]:
        """Estimate the share that each threshold answers and its error, both as (weightings, thresholds)."""
        total, seen, foreseen = (
            self.shares(each, thresholds, self.largest(thresholds)).sum(0)
            for each in (np.ones(1), self.wrong, self.doubt)
        )
        # A few errors say little, so the model's own doubt counts too, for as much as one error. But a model
        # that is sure of its mistakes, as under a shift, may at most halve the error that is seen.
        error = (seen + 1) / np.maximum(total + total / np.maximum(foreseen, 1e-9), seen + 1)
        return total / max(1, self.count), np.maximum(error, seen / np.maximum(2 * total, 1e-9))

    def error_bounds(self, thresholds: Array, rest: "ScoredAnswers", risk: float) -> Array:
        """Bound the error at each threshold, under both weightings. `rest` only shows how large a group can be."""
        largest = np.maximum(rest.largest(thresholds), self.largest(thresholds))
        wrong, total = (self.shares(each, thresholds, largest) for each in (self.wrong, np.ones(1)))
        return upper_bound(wrong, total, self.single, risk).max(0)

    def _sums(self, values: Array, thresholds: Array, rows: int | None = None) -> Array:
        merged = self.single and rows is None
        rows, width = 1 if merged else rows or self.count, len(thresholds) + 1
        cells = np.searchsorted(-thresholds, -self.scores) + (0 if merged else self.groups * width)
        return np.bincount(cells, values, rows * width).reshape(rows, width)[:, :-1].cumsum(1)


def evidence_against(level: float, error: Array) -> Array:
    """The evidence that one accepted answer is expected to add that the error is under the level: a KL divergence."""
    error = error.clip(1e-12, level)
    return error * np.log(error / level) + (1 - error) * np.log((1 - error) / (1 - level))


@dataclass(frozen=True)
class ErrorPlan:
    """Chooses the thresholds to test, and their order, from `rest`: the answers that are not reserved for the test."""

    rest: ScoredAnswers
    level: float
    risk: float = RISK

    @cached_property
    def thresholds(self) -> Array:
        """The candidates, in falling order. The last accepts everything."""
        scores = self.rest.scores
        quantiles = np.quantile(scores, 1 - _SHARES[:-1], method="lower") if len(scores) else []
        return np.unique(np.append(quantiles, -FAR))[::-1]

    @cached_property
    def _forecast(self) -> tuple[Array, Array]:
        return self.rest.forecast(self.thresholds)

    def sequence(self, groups: int) -> Array:
        """Return the thresholds to test: from the likeliest to pass on so many groups, down to accepting everything."""
        share, error = self._forecast
        bounds = binomial_bound(groups * share * error, groups * share, self.risk).max(0)
        return self.thresholds[np.argmax(self._evidence) if bounds.min() <= self.level else np.argmin(bounds) :]

    @property
    def _evidence(self) -> Array:
        """The evidence that one group is expected to add at each threshold."""
        share, error = self._forecast
        return (share * evidence_against(self.level, error)).min(0)

    def certify(self, reserved: ScoredAnswers) -> Certified:
        """Test the thresholds in order on the reserved answers, and return the last that passes.

        A fixed sequence stops at its first failure, so it needs no correction for the number of thresholds. A threshold
        passes only if it passes under both weightings, which needs no correction either. If the very first threshold
        fails, its own bound still holds, and is what can be promised.
        """
        thresholds = self.sequence(reserved.count)
        bounds = reserved.error_bounds(thresholds, self.rest, self.risk)
        last_passed = max(int(np.cumprod(bounds <= self.level).sum()) - 1, 0)
        return Certified(float(thresholds[last_passed]), max(self.level, float(bounds[last_passed])))


@dataclass(frozen=True)
class Positives:
    """True instances of a constrained class. Each is missed unless its score exceeds the threshold."""

    scores: Array
    groups: NDArray[np.int64]  # numbered from 0, among those that have any
    weights: Array  # sum to 1 in each group
    single: bool  # whether every group is one instance, or copies of it. One of those then has all the weight.
    pooled: Array | None = None  # sum to 1 in each image, where groups can hold several images
    largest_elsewhere: float = 1  # the most such images that a group has among the other held-out ones

    @property
    def count(self) -> int:
        return round(self.weights.sum())

    @property
    def largest(self) -> float:
        """The most images with such instances that any held-out group has."""
        if self.single or self.pooled is None:
            return 1
        return np.bincount(self.groups, self.pooled).max(initial=self.largest_elsewhere)

    @cached_property
    def _weightings(self) -> list[Array]:
        """The weights by group, and the pooled ones if they differ. In both, a group's weights sum to at most 1."""
        return [self.weights] if self.pooled is None else [self.weights, self.pooled / self.largest]

    @property
    def worth(self) -> float:
        """The effective sample size: how many groups of equal size would be as informative."""
        return round(min(each.sum() for each in self._weightings), 6)

    @property
    def lost(self) -> float:
        """The share that no threshold finds, such as objects with no box at all."""
        return self.missed(-NEVER)

    def joined(self, other: "Positives") -> "Positives":
        """Return these instances together with those of other groups."""
        scores, weights = np.append(self.scores, other.scores), np.append(self.weights, other.weights)
        pooled = None if self.pooled is None or other.pooled is None else np.append(self.pooled, other.pooled)
        return Positives(scores, np.append(self.groups, other.groups + self.count), weights, self.single, pooled)

    def bound(self, threshold: float, risk: float = RISK) -> float:
        """Return an upper bound on the share that this threshold misses. It is wrong with a chance of `risk`."""
        missed, total = (
            np.stack([np.bincount(self.groups, each * among, self.count) for each in self._weightings], 1)
            for among in (self.scores <= threshold, 1)
        )
        most = np.inf if self.single else 1  # rounding may take a group's sum past 1
        return float(upper_bound(missed.clip(max=most), total.clip(max=most), self.single, risk).max())

    def missed(self, threshold: float) -> float:
        """Return the share of these instances that the threshold misses."""
        return float(self.weights[self.scores <= threshold].sum() / max(1, self.count))

    def missing(self, share: float) -> float:
        """Return the highest threshold that misses no more than this share of these instances."""
        order = np.argsort(self.scores)
        beyond = self.scores[order][self.weights[order].cumsum() > share * self.count + 1e-9]
        return max(_just_under(beyond[0]), -NEVER) if len(beyond) else NEVER

    def aim(self, level: float) -> float:
        """Return the threshold that misses about this share beyond what is lost anyway. It promises nothing."""
        found = self.control(min(self.lost + max(level, 1 / (self.worth + 1)), 0.999)) if self.count else None
        return NEVER if found is None else found

    def control(self, level: float) -> float | None:
        """Return the threshold whose expected share of misses is within the level, or None if there is none."""
        lowest = -max(conformal_threshold(-self.scores, level, each) for each in self._weightings)
        return _just_under(lowest) if lowest > -NEVER else None


def bound_misses(reserved: Positives, level: float, aimed: float, risk: float = RISK) -> Certified:
    """Return the highest threshold whose misses are bounded by the level, or else `aimed` with the bound that it has.

    Misses only grow with the threshold, so testing all thresholds in rising order costs no confidence.
    """
    thresholds, bound = [_just_under(score) for score in np.unique(reserved.scores)], partial(reserved.bound, risk=risk)
    if reserved.count < fewest_flawless(level, reserved.single, risk) or bound(thresholds[0]) > level:
        # A weaker bound has no slack at all, so it takes only half of the risk.
        return Certified(aimed, max(level, reserved.bound(aimed, risk / 2)) if reserved.count else None)
    return Certified(thresholds[bisect_right(thresholds, level, key=bound) - 1], level)


def control_misses(reserved: Positives, level: float, aimed: float, floor: float = 0) -> Certified:
    """Bound the expected misses by conformal risk control.

    That needs a threshold that finds everything, so the instances that none finds are set apart. `floor` is an upper
    bound on their share, and the others may use what it leaves of the level. Where that is too little for so few
    groups, the level rises by the floor, and if need be by what one more group could add.
    """
    findable = replace(reserved, scores=np.where(reserved.scores <= -NEVER, FAR, reserved.scores))
    for bound in (level, level + floor, level + floor + 1 / (reserved.worth + 1)):
        if floor < bound < 1 and (threshold := findable.control(bound - floor)) is not None:
            return Certified(threshold, bound)
    return Certified(aimed)


def groups_to_clear_floor(level: float, lost: float) -> float:
    """Estimate the reserved groups that `control_misses` needs where this share is lost. Infinite if none would do."""
    groups = 1.25 ** np.arange(5, 60)
    floors = binomial_bound(2 * groups * lost, 2 * groups, RISK / 2)  # from as many unreserved groups again
    return float(groups[floors + 1 / (groups + 1) <= level].min(initial=math.inf))


def _just_under(score: float) -> float:
    """Lower a score by more than another batch size or device could move it."""
    return min(float(score - ROUNDING * max(1, abs(score))), NEVER)
