"""Setting a guard's thresholds: from held-out answers and, for a promise, from reserved ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from surefoot.engine.guard_info import Promise
from surefoot.engine.guard_options import GuardOptions
from surefoot.engine.guarding.readings import Readings, SetReadings
from surefoot.posthoc.deciding.bounds import RISK, fewest_flawless
from surefoot.posthoc.deciding.conformal import conformal_threshold, fewest_groups
from surefoot.posthoc.deciding.decider import FAR, NEVER, Decider
from surefoot.posthoc.deciding.promises import ErrorPlan, bound_misses, control_misses, groups_to_clear_floor

_GRID_SHARES = np.linspace(0, 1, 30) ** 2  # shares of answers, at the thresholds that a watch may take beside max_error


@dataclass(frozen=True)
class Certifier:
    """`rest` always stands for the held-out images that are not reserved."""

    options: GuardOptions
    levels: Mapping[str, float]  # of each watch, in the decider's order
    blank: Decider  # accepts everything that is familiar
    reserved: SetReadings | None

    def for_all(self, rest: SetReadings) -> tuple[Decider, tuple[Promise, ...]]:
        decider, risk, limits, promises = self._unpromised(rest), RISK, [], []
        for watch, name in enumerate(self.levels):
            limit, choices, promise = self._misses(rest, decider, watch, name)
            risk /= choices
            limits.append(limit)
            promises.append(promise)
        decider = decider.at(suspicion=limits)
        if not self.options.max_error:
            return decider, tuple(promises)
        limit, promise = self._errors(rest, decider, self.options.max_error, risk)
        return decider.at(score=limit), (promise, *promises)

    def for_fold(self, rest: SetReadings, reserved: SetReadings | None, whole: Decider) -> Decider:
        """The thresholds of the copy of the guard that was fitted without one fold, and which judges that fold.

        The copies stand in for the saved guard, so they take its thresholds. Thresholds of their own would vary so much
        that the figures would describe other guards. `reserved` is those images again, as this copy reads them.
        """
        decider = replace(self, reserved=reserved)._unpromised(rest)

        def carried(name: str, *watch: int) -> float:
            limit = float(whole.tensors[name][watch])
            if not (self.reserved and reserved):
                return limit
            theirs, own = (getattr(each.answers.reading, name)[:, *watch] for each in (self.reserved, reserved))
            return _at_same_rank(limit, theirs, own)

        decider = decider.at(suspicion=[carried("suspicion", watch) for watch in range(len(self.levels))])
        return decider.at(score=carried("score")) if self.options.max_error else decider

    def _unpromised(self, rest: SetReadings) -> Decider:
        options = self.options
        decider = self.blank.at(confidence=options.least_confidence)
        if not decider.gives_sets or options.sets == "none":
            return decider
        answers, classes = (self.reserved or rest).answers, decider.tensors["watched"].shape[1]
        parts = [answers.select(answers.truth == each) for each in range(classes)] if options.per_class else [answers]
        least = [_least_conformity(each, options.coverage) for each in parts]
        return decider.at(**{options.sets: least * (classes // len(least))})

    def _errors(self, rest: SetReadings, decider: Decider, level: float, risk: float) -> tuple[float, Promise]:
        """The threshold on the score, and the promise."""
        plan = ErrorPlan(rest.answers.answered(decider), level, risk)
        limit, bound, groups = float(plan.sequence(plan.rest.count)[0]), None, 0
        if self.reserved:
            answered = self.reserved.answers.answered(decider)
            (limit, bound), groups = plan.certify(answered), answered.count
        needed = self._images_needed(max(plan.groups_needed, 1.5 * groups), plan.rest.count, rest)
        return limit, Promise("", level, _unless_vacuous(bound), False, groups, None if bound == level else needed)

    def _misses(self, rest: SetReadings, decider: Decider, watch: int, name: str) -> tuple[float, int, Promise]:
        """The threshold; among how many the reserved images chose it, as far as the error goes; and the promise."""
        level, seen = self.levels[name], rest.watched[watch].sought(decider, watch)
        fewest: float = fewest_groups(level) if decider.dense else fewest_flawless(level, seen.single)
        if not decider.can_find_all:
            fewest = groups_to_clear_floor(level, seen.lost)
        limit, bound, choices, groups, worth = seen.aim(level), None, 1, 0, 0.0
        if self.reserved:
            sought = replace(self.reserved.watched[watch].sought(decider, watch), largest_elsewhere=seen.largest)
            groups, worth = sought.count, sought.worth
            foreseen = seen.worth * len(self.reserved.answers.feed) / len(rest.answers.feed)
            if self.options.max_error and not decider.dense and foreseen < fewest / 2:
                bound = max(level, sought.bound(limit))  # out of reach, so it had better cost the error nothing
            else:
                floor = 0 if decider.can_find_all else seen.joined(sought).bound(-NEVER)
                test = partial(control_misses, floor=floor) if decider.dense else bound_misses
                limit, bound = test(sought, level, limit)
                if self.options.max_error and decider.refers_suspects:
                    limit, choices = _lowered_to_grid(rest.answers, watch, limit)
        # Half as many again as the fewest, since the number that falls into the reserve varies.
        needed = self._images_needed(1.5 * max(fewest, worth), seen.worth + worth, rest, self.reserved)
        promise = Promise(
            name, level, _unless_vacuous(bound), decider.dense, groups, None if bound == level else needed
        )
        return limit, choices, promise

    def _images_needed(self, wanted: float, found: float, *among: SetReadings | None) -> int | None:
        """The held-out images in all that would put so many such groups into the reserve."""
        if not found or math.isinf(wanted):
            return None
        images = sum(len(each.answers.feed) for each in among if each)
        return int(float(f"{wanted * images / found / self.options.reserved_share:.2g}"))


def _least_conformity(answers: Readings, coverage: float) -> float:
    """The threshold for prediction sets that reach this coverage both in the mean group and over all images."""
    by_group = answers.weighed()[1]
    pooled = np.full(len(by_group), by_group.sum() / max(1, len(by_group)))
    least = -max(conformal_threshold(-answers.conformity.numpy(), 1 - coverage, each) for each in (by_group, pooled))
    return max(least, 0) * (1 - 1e-5)  # a little lower, so that rounding never breaks a tie the wrong way


def _at_same_rank(limit: float, theirs: Tensor, own: Tensor) -> float:
    """Each fold's calibrator has its own scale, and the slightest change would tip all the answers that tie."""
    if not (len(theirs) and len(own)):
        return limit
    old, new = (np.sort(each.double().numpy()) for each in (theirs, own))
    moves = new[np.linspace(0, len(new) - 1, len(old)).round().astype(int)] - old
    return limit + float(np.interp(limit, old, np.where(abs(moves) < NEVER, moves, 0)))


def _unless_vacuous(bound: float | None) -> float | None:
    return bound if bound is not None and bound < 1 else None


def _lowered_to_grid(answers: Readings, watch: int, limit: float) -> tuple[float, int]:
    """The reserved images chose this limit, and are about to test the error of what it leaves.

    So it is lowered to one of a few that the rest fixed, among which the error's risk is divided (Bonferroni).
    """
    suspicion = answers.reading.suspicion[answers.reading.shown, watch].double().numpy()
    open_to_doubt = suspicion[suspicion < NEVER]
    grid = np.array([-FAR, NEVER, *(np.quantile(open_to_doubt, 1 - _GRID_SHARES) if len(open_to_doubt) else ())])
    return float(grid[grid <= limit].max()), len(grid)
