"""Setting a guard's thresholds: from held-out answers and, for a promise, from those that test it.

All that it reads is tables of answers, so a guard can be certified again from stored predictions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from surefoot.conformal.bounds import RISK, fewest_flawless
from surefoot.conformal.conditions import Labelled, Mixture, Population, certify_on
from surefoot.conformal.promises import (
    ROUNDING,
    Certified,
    ErrorPlan,
    Positives,
    ScoredAnswers,
    bound_misses,
    control_misses,
    groups_to_clear_floor,
)
from surefoot.conformal.quantiles import (
    FAR,
    NEVER,
    covering_threshold,
    fewest_groups,
    group_weights,
    least_conformity,
    least_margin,
)
from surefoot.conformal.ranked import certify_ranked
from surefoot.conformal.sample_size import SampleSize, sample_size
from surefoot.guard.answer_table import AnswerTable
from surefoot.guard.info import Promise, PromiseCondition
from surefoot.guard.options import GuardOptions
from surefoot.tasks.deciders import WITHOUT_FOLD, Decider

# Beside max_error, a constraint's threshold is one that this share of the answers exceeds.
_GRID_SHARES = np.linspace(0, 1, 30) ** 2
MOST_MISS_THRESHOLDS = len(_GRID_SHARES) + 2  # with the two that refer everything and nothing
_ROUND_LEVELS = (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4)


class ConditionTables(NamedTuple):
    """The answers under one condition of --promise-on."""

    condition: PromiseCondition
    rest: AnswerTable
    reserved: AnswerTable


@dataclass(frozen=True)
class Certifier:
    """In its methods, `rest` is the table of the held-out images that are not reserved.

    A promise is tested on `reserved`, which nothing was fitted on. Or else it is tested on `uncalibrated`: all the
    held-out images as the network itself answers them. `blank` must then read the outputs as they were before
    calibration too.
    """

    options: GuardOptions
    levels: Mapping[str, float]  # the most that each constraint may miss, in the decider's order
    blank: Decider  # accepts everything that is familiar
    reserved: AnswerTable | None
    uncalibrated: AnswerTable | None = None
    conditions: Sequence[ConditionTables] = ()

    def certify(self, rest: AnswerTable) -> tuple[Decider, tuple[Promise, ...]]:
        """The decider to deploy, and what could be promised of it."""
        decider, promises = self._certified(rest)
        weaker = {each.subject: each.weaker_level for each in promises if each.subject and each.weaker_level}
        if not (weaker and promises[0].level_to_ask):
            return decider, promises
        # Those limits will be advised together with the error's level, and they change its test.
        error = replace(self, levels={**self.levels, **weaker})._certified(rest)[1][0]
        return decider, (replace(promises[0], level_to_ask=error.level_to_ask or error.asked), *promises[1:])

    def _certified(self, rest: AnswerTable) -> tuple[Decider, tuple[Promise, ...]]:
        decider, risk, limits, promises = self._unpromised(self.blank, self.reserved or rest), RISK, [], []
        for constraint, name in enumerate(self.levels):
            limit, choices, promise = self._misses(rest, decider, constraint, name)
            risk /= choices
            limits.append(limit)
            promises.append(promise)
        decider = self._with_margin(decider.at(class_score=limits), self.reserved or rest)
        if not self.options.max_error:
            return decider, tuple(promises)
        limit, promise = self._errors(rest, decider, self.options.max_error, risk)
        return decider.at(score=limit), (replace(promise, wording=decider.wording()), *promises)

    def copy_for_fold(
        self, deployed: Decider, fold: int, blank: Decider, rest: AnswerTable, reserved: AnswerTable | None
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
        if "margin" in deployed.tensors:
            decider = self._with_margin(decider, reserved or rest.without(fold))
        if self.options.max_error:
            decider = decider.at(score=carried(deployed.tensors["score"], AnswerTable.scores))
        return _unflattered(decider, self.uncalibrated, fold) if self.uncalibrated else decider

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

    def _with_margin(self, decider: Decider, table: AnswerTable) -> Decider:
        """With the conformal margin of the boxes that it shows, if it decides on boxes and the images are enough.

        The margin that holds over all classes is widened for each class that needs more. A class in too few images for
        a margin of its own is marked in `pooled_margin`, and is widened to the most that any of its boxes needed.
        """
        if not decider.gives_margins:
            return decider
        answers, classes = table.answers, decider.tensors["constrained"].shape[1]
        shown = decider.decide(answers.inputs).shown
        assert shown is not None
        hits, groups, coverage = shown & (answers.truth >= 0), answers.groups.numpy(), self.options.coverage
        conformity, truth, images = (
            each[hits].numpy() for each in (answers.conformity, answers.truth, answers.positions)
        )
        if (overall := least_margin(conformity, *group_weights(images, groups), coverage)) == math.inf:
            return decider
        margins, pooled = [], []
        for of_class in (truth == each for each in range(classes)):
            needed = conformity[of_class]
            own = covering_threshold(needed, group_weights(images[of_class], groups)[1], coverage)
            pooled.append(float(own == math.inf))
            margins.append(float(needed.max(initial=overall)) if own == math.inf else max(own, overall))
        return decider.at(margin=margins, pooled_margin=pooled)

    def _errors(self, rest: AnswerTable, decider: Decider, level: float, risk: float) -> tuple[float, Promise]:
        """The threshold on the score, and the promise."""
        plan = ErrorPlan(rest.scored_answers(decider), level, risk)
        table = self.uncalibrated or self.reserved
        tested = table.scored_answers(decider) if table else None
        limit, bound = self._test_error(plan, tested)
        conditions = [each.condition for each in self.conditions]
        if conditions and self.reserved:
            (limit, bound), conditions = self._errors_on(plan, rest, decider, limit)
        groups = tested.count if tested else 0
        promise = Promise("", level, _unless_vacuous(bound), False, groups, None, conditions=tuple(conditions))
        if bound == level:
            return limit, promise
        size = self._sample_size(rest, decider, level)
        return limit, replace(
            promise,
            needed=self._images_needed(size.groups, plan.rest.count / len(rest.loader), rest),
            may_be_out_of_reach=size.may_be_out_of_reach,
            level_to_ask=self._level_to_ask(plan, tested, bound or 1),
        )

    def _sample_size(self, rest: AnswerTable, decider: Decider, level: float) -> SampleSize:
        """Estimate the groups that the error's test needs. Limits on misses are ignored: more images loosen them."""
        decider = decider.at(class_score=[NEVER] * len(self.levels))
        choices = MOST_MISS_THRESHOLDS ** len(self.levels) if _misses_decide(decider) else 1
        reserved = self.reserved.scored_answers(decider) if self.reserved else None
        plan = ErrorPlan(rest.scored_answers(decider), level, RISK / choices)
        return sample_size(plan, reserved, self.uncalibrated.scored_answers(decider) if self.uncalibrated else None)

    def _test_error(self, plan: ErrorPlan, tested: ScoredAnswers | None) -> Certified:
        """Test the error without any conditions. With nothing to test it on, the threshold is the likeliest to hold."""
        if tested is None:
            return Certified(float(plan.sequence(plan.rest.count)[0]))
        return certify_ranked(tested, plan.level, plan.risk, ROUNDING) if self.uncalibrated else plan.certify(tested)

    def _level_to_ask(self, plan: ErrorPlan, tested: ScoredAnswers | None, bound: float) -> float:
        """Find the lowest round level, from the weaker bound up, that these answers certify. It is 1 if none is."""
        plans = (replace(plan, level=each) for each in _ROUND_LEVELS if each >= bound)
        return next((each.level for each in plans if self._test_error(each, tested).bound == each.level), 1)

    def _errors_on(
        self, plan: ErrorPlan, rest: AnswerTable, decider: Decider, usual: float
    ) -> tuple[Certified, list[PromiseCondition]]:
        """Certify the error under the conditions too. `usual` is the threshold that it would have without them."""

        def labelled(rest: AnswerTable, reserved: AnswerTable) -> Labelled:
            scale = reserved.loader.groups / rest.loader.groups
            return Labelled(rest.scored_answers(decider), reserved.scored_answers(decider), scale)

        assert self.reserved is not None
        clean = labelled(rest, self.reserved)
        populations: list[Population] = []
        for condition, own_rest, own_reserved in self.conditions:
            own = labelled(own_rest, own_reserved)
            populations.append(Mixture(clean, own, condition.strength) if condition.kind == "unknown set" else own)
        certified, outcomes = certify_on(plan, clean, populations)
        return certified, [
            replace(
                each.condition,
                bound=_unless_vacuous(outcome.bound),
                cost=self._cost(decider.at(score=usual), decider.at(score=outcome.alone)),
                within_reach=outcome.within_reach,
            )
            for each, outcome in zip(self.conditions, outcomes, strict=True)
        ]

    def _misses(self, rest: AnswerTable, decider: Decider, constraint: int, name: str) -> tuple[float, int, Promise]:
        """The threshold, the number of thresholds that the error's test must allow for, and the promise."""
        level, seen = self.levels[name], rest.positives(decider, constraint)
        many = decider.has_many_positives(constraint)
        fewest: float = fewest_groups(level) if many else fewest_flawless(level, seen.single)
        if not decider.can_find_all:
            fewest = groups_to_clear_floor(level, seen.lost)
        limit, bound, choices, tested = seen.aim(level), None, 1, None
        on = [each for each in self.conditions if each.condition.kind != "unknown set"]  # those have nothing to miss
        conditions = [each.condition for each in on]
        if self.uncalibrated:
            # What is referred for being unsure or unfamiliar is not counted on. It can only lower the misses.
            tested = self.uncalibrated.positives(decider.at(confidence=0, novelty=FAR), constraint)
            limit, bound = _test_misses(decider, constraint, tested, None, level, tested.aim(level if many else 0))
        elif self.reserved:
            tested = replace(self.reserved.positives(decider, constraint), largest_elsewhere=seen.largest)
            foreseen = seen.worth * len(self.reserved.loader) / len(rest.loader)
            if self.options.max_error and not decider.dense and foreseen < fewest / 2:
                bound = max(level, tested.bound(limit))  # it is out of reach, so it should cost the error nothing
            else:
                usual, bound = _test_misses(decider, constraint, tested, seen, level, limit)
                found = [self._misses_on(each, decider, constraint, level, usual) for each in on]
                limit, conditions = min([usual, *(own for own, _ in found)]), [each for _, each in found]
                if self.options.max_error and _misses_decide(decider):
                    limit, choices = _lowered_to_grid(rest.answers, constraint, limit)
        groups, worth, needed = tested.count if tested else 0, tested.worth if tested else 0, None
        if bound != level:
            reserved_images, reserved_worth = (len(self.reserved.loader), worth) if self.reserved else (0, 0)
            an_image = (seen.worth + reserved_worth) / (len(rest.loader) + reserved_images)
            # Half as many again as the fewest, since the number that a sample holds varies.
            needed = self._images_needed(1.5 * max(fewest, worth), an_image, rest)
        promise = Promise(
            name,
            level,
            _unless_vacuous(bound),
            many,
            groups,
            needed,
            conditions=tuple(conditions),
            wording=decider.wording(name, constraint),
        )
        return limit, choices, promise

    def _misses_on(
        self, tables: ConditionTables, decider: Decider, constraint: int, level: float, usual: float
    ) -> tuple[float, PromiseCondition]:
        """The threshold that keeps the level under one more condition, or the `usual` one if none does."""
        seen, tested = (each.positives(decider, constraint) for each in (tables.rest, tables.reserved))
        tested = replace(tested, largest_elsewhere=seen.largest)
        limit, bound = _test_misses(decider, constraint, tested, seen, level, usual)
        if bound != level:
            return usual, replace(tables.condition, within_reach=tested.lost < level)
        limit = min(limit, usual)
        before, after = (
            decider.at(class_score=[own if each == constraint else NEVER for each in range(len(self.levels))])
            for own in (usual, limit)
        )
        return limit, replace(tables.condition, bound=level, cost=self._cost(before, after))

    def _cost(self, before: Decider, after: Decider) -> float:
        """The share of the clean answers that the first decider accepts, less the share that the second does."""
        assert self.reserved is not None
        return max(0, self.reserved.answered(before) - self.reserved.answered(after))

    def _images_needed(self, wanted: float, an_image: float, rest: AnswerTable) -> int | None:
        """The held-out images in all that would give the test `wanted` groups, if each image gives this many."""
        if not an_image or math.isinf(wanted):
            return None
        share = 1 if self.uncalibrated else self.options.reserve or 0.5
        if self.reserved:
            share = len(self.reserved.loader) / (len(self.reserved.loader) + len(rest.loader))
        return int(float(f"{wanted / an_image / share:.2g}"))


def _misses_decide(decider: Decider) -> bool:
    """Whether a constraint's threshold changes which of the answers that an error is about are accepted."""
    return decider.refers_suspects and not decider.by_image


def _test_misses(
    decider: Decider, constraint: int, tested: Positives, others: Positives | None, level: float, aimed: float
) -> Certified:
    """Bound the misses. `others` are further held-out instances, which help to bound those that nothing finds."""
    if not decider.has_many_positives(constraint):
        return bound_misses(tested, level, aimed)
    floor = 0 if decider.can_find_all else (others.joined(tested) if others else tested).bound(-NEVER)
    return control_misses(tested, level, aimed, floor)


def _unflattered(decider: Decider, tested: AnswerTable, fold: int) -> Decider:
    """Change a fold's copy of a decider that all the images tested, so that no label counts in its own favour.

    The error's test stopped at a mistake, which it would have passed if it had not seen that label. So the copy accepts
    that answer too. Misses are counted at thresholds that miss the same share, but were set without this fold.
    """
    scores, limit = tested.answers.inputs.score.double().numpy(), float(decider.tensors["score"])
    if len(referred := scores[scores < limit]):
        lower = referred.max() - ROUNDING * max(1, abs(referred.max()))
        decider = decider.at(score=lower) if (referred >= lower).sum() == 1 else decider
    plain = decider.at(score=-FAR, confidence=0, novelty=FAR, class_score=[NEVER] * len(decider.tensors["class_score"]))
    others = tested.without(fold)
    limits = [
        others.positives(plain, constraint).missing(tested.positives(plain, constraint).missed(limit))
        for constraint, limit in enumerate(decider.tensors["class_score"].tolist())
    ]
    return decider.at(**{WITHOUT_FOLD: limits})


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
