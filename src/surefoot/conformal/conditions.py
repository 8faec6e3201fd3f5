"""An error promise that must hold under several conditions at once, such as a shift or unknown images mixed in.

A threshold passes only if it passes under every condition, which needs no correction for their number. In case the
hardest conditions fail, a little of the risk is kept for the same test without them. So the 95% is for all that is
promised together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.conformal.bounds import Array, betting_bound, binomial_bound
from surefoot.conformal.promises import Certified, ErrorPlan, ScoredAnswers, evidence_against

# The forecast is rough, so a condition is tested if its bound is forecast to be within this multiple of the level.
_WORTH_TESTING = 1.5
_SPARE_RISK = 0.2  # the share that the tests without the hardest one, two, ... conditions divide among them
# A mixture's risk is divided among the error on known images, and the answers accepted on known and unknown ones.
_ERROR_RISK, _KNOWN_RISK, _UNKNOWN_RISK = 0.45, 0.1, 0.45


class Population(Protocol):
    """The images of one condition: unreserved ones to plan on, and reserved ones to test on."""

    def forecast(self, thresholds: Array) -> tuple[Array, Array]:
        """How many independent answers each threshold will accept, and their error, as (weightings, thresholds)."""

    def bounds(self, thresholds: Array, risk: float) -> Array:
        """An upper bound on the error at each threshold, which is wrong with a chance of `risk`."""


@dataclass(frozen=True)
class Labelled:
    """Images with labels: the clean ones, shifted ones, or a slice."""

    rest: ScoredAnswers
    reserved: ScoredAnswers
    scale: float  # how many groups are reserved for each one that is not

    def forecast(self, thresholds: Array) -> tuple[Array, Array]:
        share, error = self.rest.forecast(thresholds)
        return self.scale * self.rest.count * share, error

    def bounds(self, thresholds: Array, risk: float) -> Array:
        return self.reserved.error_bounds(thresholds, self.rest, risk)


@dataclass(frozen=True)
class Mixture:
    """Known images, with a share of unknown ones among them. Every answer about an unknown image is wrong."""

    known: Labelled
    unknown: Labelled
    share: float

    def forecast(self, thresholds: Array) -> tuple[Array, Array]:
        known, unknown = self.known.rest, self.unknown.rest
        rates = [(each.accepted(thresholds).sum(0) + 0.5) / (each.sizes.sum() + 1) for each in (known, unknown)]
        # The bound is about as tight as one from the largest random mixture that the two sets could fill.
        groups = min(len(self.known.reserved.sizes) / (1 - self.share), len(self.unknown.reserved.sizes) / self.share)
        accepted, error = known.forecast(thresholds)
        return groups * accepted, mixed_error(error, rates[0], rates[1], self.share)

    def bounds(self, thresholds: Array, risk: float) -> Array:
        known, unknown = self.known.reserved, self.unknown.reserved
        every_set = (known, unknown, self.known.rest, self.unknown.rest)
        most = np.max([(each.accepted(thresholds) / each.sizes[:, None]).max(0, initial=1) for each in every_set], 0)
        fewest_known = most - _answers_per_image(known, thresholds, most, risk * _KNOWN_RISK, accepted=False)
        most_unknown = _answers_per_image(unknown, thresholds, most, risk * _UNKNOWN_RISK, accepted=True)
        return mixed_error(self.known.bounds(thresholds, risk * _ERROR_RISK), fewest_known, most_unknown, self.share)


def mixed_error(error: Array, known: Array, unknown: Array, share: float) -> Array:
    """The error among accepted answers where this share of the images is unknown.

    It rises with `error`, that on known images, and with the answers accepted on an `unknown` image. It falls with
    those accepted on a `known` one.
    """
    known, unknown = (1 - share) * known, share * unknown
    return (known * error + unknown) / np.maximum(known + unknown, 1e-300)


def _answers_per_image(answers: ScoredAnswers, thresholds: Array, most: Array, risk: float, accepted: bool) -> Array:
    """Bound from above how many of an image's `most` answers are accepted, or else how many are not."""
    sizes = answers.sizes[:, None]
    counted = answers.accepted(thresholds) if accepted else most * sizes - answers.accepted(thresholds)
    if not answers.single:
        total = np.broadcast_to(sizes / sizes.max(), counted.shape)
        return most * betting_bound((counted / (most * sizes.max())).clip(0, total), total, risk)
    distinct = answers.shares(np.ones(1), thresholds)[0, 0]
    without_copies = binomial_bound(distinct if accepted else len(sizes) - distinct, len(sizes), risk)
    return np.maximum(without_copies, binomial_bound(counted.sum(0), sizes.sum(), risk))


class Outcome(NamedTuple):
    """What could be certified under one condition."""

    bound: float | None  # the level, or None
    alone: float  # the threshold that this condition would need if it were the only one
    within_reach: bool  # some threshold seems to reach the level, so that more images may be all that it takes


def certify_on(plan: ErrorPlan, clean: Labelled, conditions: Sequence[Population]) -> tuple[Certified, list[Outcome]]:
    """Find the lowest threshold that keeps the promise on clean images and under the conditions.

    A condition that the unreserved images show to be hopeless is not tested, so that it costs the others nothing.
    """
    thresholds, level = plan.thresholds, plan.level
    populations = [clean, *conditions]
    forecasts = [each.forecast(thresholds) for each in populations]
    foreseen = np.array([binomial_bound(count * error, count, plan.risk).max(0) for count, error in forecasts])
    evidence = np.array([(count * evidence_against(level, error)).min(0) for count, error in forecasts])

    @cache
    def bounds(number: int, risk: float) -> Array:
        return populations[number].bounds(thresholds, risk)

    def test(order: Sequence[int], start: int, risk: float) -> tuple[int, Certified]:
        """Test each threshold in turn, and at each every population. It also returns how many of those are kept."""
        in_sequence = np.stack([bounds(number, risk)[start:] for number in order], 1).ravel()
        passed = int(np.logical_and.accumulate(in_sequence <= level).sum())
        threshold = float(thresholds[start + max(passed // len(order) - 1, 0)])
        return min(passed, len(order)), Certified(threshold, max(level, float(in_sequence[0])))

    numbers = range(1, len(populations))
    *shorter, (order, start) = _plan_sequences(foreseen, evidence, numbers, level)
    risk = plan.risk * (1 - _SPARE_RISK * bool(shorter))
    kept, certified = test(order, start, risk)
    # Where a condition fails, the first threshold is all that the others have, and it is needlessly strict for them.
    for fewer, own_start in shorter[max(kept - 1, 0) :]:
        own_kept, own = test(fewer, own_start, plan.risk * _SPARE_RISK / len(shorter))
        if own_kept and (own_kept, -own.threshold) > (kept, -certified.threshold):
            kept, certified = own_kept, own
    outcomes = []
    for number, (count, error) in zip(numbers, forecasts[1:], strict=True):
        alone = test(*_plan_sequences(foreseen, evidence, [number], level)[-1], risk)[1].threshold
        # Too few answers, even at the lowest threshold, cannot show that a condition is hopeless.
        within_reach = bool(error.max(0).min() < level or count.max() * level < 3)
        outcomes.append(Outcome(level if number in order[:kept] else None, alone, within_reach))
    return certified, outcomes


def _plan_sequences(
    foreseen: Array, evidence: Array, among: Sequence[int], level: float
) -> list[tuple[list[int], int]]:
    """The populations and the first threshold of each test: the clean one alone, and then with ever harder ones."""
    order, possible = [0], foreseen[0] <= max(level, foreseen[0].min())
    sequences = [(order, int(np.where(possible, evidence[0], -1).argmax()))]
    for number in sorted(among, key=lambda each: (-evidence[each].max(), foreseen[each].min())):
        best = foreseen[number, possible].min()
        if best <= _WORTH_TESTING * level:
            order, possible = [*order, number], possible & (foreseen[number] <= max(level, best))
            sequences.append((order, int(np.where(possible, evidence[order].min(0), -1).argmax())))
    return sequences
