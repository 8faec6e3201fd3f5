"""Setting a guard's thresholds: from held-out answers and, for a promise, from reserved ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from surefoot.conformal.bounds import RISK, fewest_flawless
from surefoot.conformal.promises import ErrorPlan, bound_misses, control_misses, groups_to_clear_floor
from surefoot.conformal.quantiles import FAR, NEVER, fewest_groups, least_conformity
from surefoot.guard.answer_table import AnswerTable
from surefoot.guard.info import Promise
from surefoot.guard.options import GuardOptions
from surefoot.tasks.deciders import Decider

# Beside max_error, a constraint's threshold is one that this share of the answers exceeds.
_GRID_SHARES = np.linspace(0, 1, 30) ** 2


@dataclass(frozen=True)
class Certifier:
    """In its methods, `rest` is the table of the held-out images that are not reserved."""

    options: GuardOptions
    levels: Mapping[str, float]  # the most that each constraint may miss, in the decider's order
    blank: Decider  # accepts everything that is familiar
    reserved: AnswerTable | None

    def certify(self, rest: AnswerTable) -> tuple[Decider, tuple[Promise, ...]]:
        """The decider to deploy, and what could be promised of it."""
        decider, risk, limits, promises = self._unpromised(self.blank, self.reserved or rest), RISK, [], []
        for constraint, name in enumerate(self.levels):
            limit, choices, promise = self._misses(rest, decider, constraint, name)
            risk /= choices
            limits.append(limit)
            promises.append(promise)
        decider = decider.at(class_score=limits)
        if not self.options.max_error:
            return decider, tuple(promises)
        limit, promise = self._errors(rest, decider, self.options.max_error, risk)
        return decider.at(score=limit), (promise, *promises)

    def copy_for_fold(
        self, deployed: Decider, blank: Decider, rest: AnswerTable, reserved: AnswerTable | None
    ) -> Decider:
        """The decider of the copy of the guard that was fitted without one fold, and which judges that fold.

        The copies stand in for the deployed guard, so they take its thresholds. Thresholds of their own would vary so
        much that the figures would describe other guards. `reserved` is those images again, as this copy answers them.
        """

        def carried(limit: Tensor, scores: Callable[[AnswerTable, Decider], Tensor]) -> float:
            if not (self.reserved and reserved):
                return float(limit)
            return _at_same_rank(float(limit), scores(self.reserved, deployed), scores(reserved, blank))

        limits = [
            carried(limit, partial(_class_scores, constraint))
            for constraint, limit in enumerate(deployed.tensors["class_score"])
        ]
        decider = self._unpromised(blank, reserved or rest).at(class_score=limits)
        if not self.options.max_error:
            return decider
        return decider.at(score=carried(deployed.tensors["score"], AnswerTable.scores))

    def _unpromised(self, blank: Decider, table: AnswerTable) -> Decider:
        """With the thresholds that a guard has even if it promises nothing: on the confidence, and for its sets."""
        options = self.options
        decider = blank.at(confidence=options.least_confidence)
        if not decider.gives_sets or options.sets == "none":
            return decider
        answers, classes = table.answers, decider.tensors["constrained"].shape[1]
        parts = [answers.select(answers.truth == each) for each in range(classes)] if options.per_class else [answers]
        least = [least_conformity(each.conformity.numpy(), each.group_weights()[1], options.coverage) for each in parts]
        return decider.at(**{options.sets: least * (classes // len(least))})

    def _errors(self, rest: AnswerTable, decider: Decider, level: float, risk: float) -> tuple[float, Promise]:
        """The threshold on the score, and the promise."""
        plan = ErrorPlan(rest.scored_answers(decider), level, risk)
        limit, bound, groups = float(plan.sequence(plan.rest.count)[0]), None, 0
        if self.reserved:
            answers = self.reserved.scored_answers(decider)
            (limit, bound), groups = plan.certify(answers), answers.count
        needed = self._images_needed(max(plan.groups_needed, 1.5 * groups), plan.rest.count, rest)
        return limit, Promise("", level, _unless_vacuous(bound), False, groups, None if bound == level else needed)

    def _misses(self, rest: AnswerTable, decider: Decider, constraint: int, name: str) -> tuple[float, int, Promise]:
        """The threshold, the number of thresholds that the error's test must allow for, and the promise."""
        level, seen = self.levels[name], rest.positives(decider, constraint)
        fewest: float = fewest_groups(level) if decider.dense else fewest_flawless(level, seen.single)
        if not decider.can_find_all:
            fewest = groups_to_clear_floor(level, seen.lost)
        limit, bound, choices, groups, worth = seen.aim(level), None, 1, 0, 0.0
        if self.reserved:
            positives = replace(self.reserved.positives(decider, constraint), largest_elsewhere=seen.largest)
            groups, worth = positives.count, positives.worth
            foreseen = seen.worth * len(self.reserved.loader) / len(rest.loader)
            if self.options.max_error and not decider.dense and foreseen < fewest / 2:
                bound = max(level, positives.bound(limit))  # it is out of reach, so it should cost the error nothing
            else:
                floor = 0 if decider.can_find_all else seen.joined(positives).bound(-NEVER)
                test = partial(control_misses, floor=floor) if decider.dense else bound_misses
                limit, bound = test(positives, level, limit)
                if self.options.max_error and decider.refers_suspects and not decider.by_image:
                    limit, choices = _lowered_to_grid(rest.answers, constraint, limit)
        # Half as many again as the fewest, since the number that falls into the reserve varies.
        needed = self._images_needed(1.5 * max(fewest, worth), seen.worth + worth, rest, self.reserved)
        needed = None if bound == level else needed
        return limit, choices, Promise(name, level, _unless_vacuous(bound), decider.dense, groups, needed)

    def _images_needed(self, wanted: float, found: float, *among: AnswerTable | None) -> int | None:
        """The held-out images in all that would put `wanted` groups into the reserve, if these tables hold `found`."""
        if not found or math.isinf(wanted):
            return None
        images = sum(len(each.loader) for each in among if each)
        return int(float(f"{wanted * images / found / self.options.reserved_share:.2g}"))


def _class_scores(constraint: int, table: AnswerTable, _: Decider) -> Tensor:
    return table.answers.inputs.class_score[:, constraint]


def _at_same_rank(limit: float, theirs: Tensor, own: Tensor) -> float:
    """The limit that cuts `own` where this one cuts `theirs`.

    Each fold's calibrator has a scale of its own, and the slightest change would tip all the answers that tie.
    """
    if not (len(theirs) and len(own)):
        return limit
    old, new = (np.sort(each.double().numpy()) for each in (theirs, own))
    moves = new[np.linspace(0, len(new) - 1, len(old)).round().astype(int)] - old
    return limit + float(np.interp(limit, old, np.where(abs(moves) < NEVER, moves, 0)))


def _unless_vacuous(bound: float | None) -> float | None:
    return bound if bound is not None and bound < 1 else None


def _lowered_to_grid(answers: AnswerTable, constraint: int, limit: float) -> tuple[float, int]:
    """Lower a constraint's limit to one of a few that the unreserved answers fixed, and say how many those are.

    The reserved images chose the limit, and are about to test the error of what it leaves. That test is valid only if
    its risk is divided among all the limits that they could have chosen (Bonferroni).
    """
    scores = answers.inputs.class_score[answers.inputs.shown, constraint].double().numpy()
    of_other_labels = scores[scores < NEVER]
    grid = np.array([-FAR, NEVER, *(np.quantile(of_other_labels, 1 - _GRID_SHARES) if len(of_other_labels) else ())])
    return float(grid[grid <= limit].max()), len(grid)
