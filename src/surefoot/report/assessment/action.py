"""Chooses the one thing that the user should do next."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from surefoot.calibration.affine import Platt
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD, GuardInfo, Promise
from surefoot.report.assessment.calibration import harmful_remedy, is_blind_to_mistakes
from surefoot.report.assessment.classes import FEW_CLASSES, ClassResult, Weakest, guard_results, is_found_by_guard
from surefoot.report.assessment.commands import Change, takes_images
from surefoot.report.assessment.fitness import Fitness, needs_only_an_offset
from surefoot.report.assessment.miss_limit import limit_on_misses
from surefoot.report.assessment.screening import with_costs
from surefoot.report.assessment.shifts import is_broken
from surefoot.report.assessment.thresholds import ThresholdOptions

NEXT_TO_NOTHING, WORTH_HAVING = 0.05, 0.2  # shares that a guard answers, or average precisions
_MANY_MISSED = 0.25  # a share of a class
_MANY_LOST = 0.2  # a share of a class that no threshold finds, for which more labels are no remedy

Kind = Literal[
    "check_loading",
    "add_offset",
    "retrain",
    "limit_misses",
    "label_more_images",
    "ask_weaker_promise",
    "avoid_condition",
    "check_validation_set",
    "lower_threshold",
    "improve_model",
    "use_guard",
]


@dataclass(frozen=True)
class Action:
    """The next step, with what it is about."""

    kind: Kind
    change: Change | None = None  # the option to give when the run is repeated
    classes: tuple[ClassResult, ...] = ()  # the classes at fault
    promise: Promise | None = None  # the promise at fault
    lost: float = 0  # the share of the class at fault that no threshold finds, where that rules out a limit on misses


def choose_action(
    findings: Findings, fitness: Fitness, thresholds: ThresholdOptions | None, most_missed: Weakest | None
) -> Action | None:
    """Choose the action for the gravest fault. The result is None if the run has neither a fault nor a guard."""
    guard = findings.guard
    if fitness.seems_misloaded:
        return Action("check_loading", _other_order(findings, fitness))
    promises = guard.promises if guard else ()
    limited = {promise.subject: promise.kept_on_clean for promise in promises if promise.subject}
    if costed := with_costs(findings):  # the user has weighed the misses of that class
        limited.setdefault(costed.name, costed.guard_saves)
    unfound = tuple(result for result in fitness.never_found if not is_found_by_guard(findings, result.name))
    is_mended = bool(fitness.never_found) and not unfound
    unfound = tuple(result for result in unfound if not limited.get(result.name))
    if findings.profile.selective:
        unfound = _still_missed(findings, unfound)
    if len(fitness.classes) > FEW_CLASSES and len(unfound) < len(fitness.classes) / 10:
        unfound = ()  # the model is still of use for nearly all of its many classes
    if unfound and not limited and all(result.average_precision >= WORTH_HAVING for result in unfound):
        # The boxes are there, with scores too low to count. A limit on the misses lowers that threshold.
        return _for_misses(findings, unfound[0])
    if guard and len(unfound) == 1 and _may_get_an_offset(findings, guard) and needs_only_an_offset(findings, *unfound):
        return Action("add_offset", Change.guard(f"{guard.method.partition('+')[0]}+{Platt.name}"), unfound)
    if unfound or (fitness.is_useless and not (is_mended or any(limited.values()))):
        is_one = len(unfound) == 1 and not limited
        return Action(
            "retrain", limit_on_misses(findings, unfound[0], retrained=True).change if is_one else None, unfound
        )
    if guard is None or thresholds is None:
        return None
    if most_missed and all(each.kept for each in promises):  # with one more promise, an unkept one would still fail
        # A limit on other classes does nothing for a weak one. A limit on all objects or all foreground does.
        on_others = all(name in findings.classes and name != most_missed.result.name for name in limited)
        is_unlimited = not limited or (on_others and not costed and fitness.state == "weak_class")
        if is_unlimited and _hides_misses(guard, fitness, most_missed):
            return _for_misses(findings, most_missed.result)
    for promise in sorted(promises, key=_images_needed, reverse=True):
        if not promise.kept:
            return _for_unkept(findings, promise)
        if is_broken(findings, promise, CLEAN):
            return Action("check_validation_set", promise=promise)
    if harmful_remedy(findings) and not (promises or guard.named):
        return Action("check_validation_set")
    if costed:
        return Action("use_guard" if costed.guard_saves or promises else "improve_model")
    lowers_error = findings.estimate("answered_error", GUARD).high < 1 - findings.unguarded_accuracy.value
    if is_blind_to_mistakes(findings) and not (promises or lowers_error or thresholds.whole_images):
        return Action("improve_model")
    if not thresholds.current.answered.value >= NEXT_TO_NOTHING:
        # A confidence is never below one over the number of classes, so such a threshold would refer nothing.
        lowest = 0 if thresholds.whole_images or findings.profile.selective else 1 / len(findings.classes)
        rows = (row for row in thresholds.rows if row.threshold > lowest)
        lower = [row.threshold for row in rows if row.answered.value >= WORTH_HAVING]
        return (
            Action("lower_threshold", Change.setting(thresholds.setting, lower[-1]))
            if lower
            else Action("improve_model")
        )
    return Action("use_guard")


def _may_get_an_offset(findings: Findings, guard: GuardInfo) -> bool:
    """Whether the run can be repeated with Platt scaling in its guard, which does not have it or its like yet."""
    screening = findings.profile.screening
    has_one = f"+{Platt.name}" in guard.method or (screening is not None and screening.adapts_guard)
    return findings.profile.units == "images" and not (has_one or findings.recalibration)


def _images_needed(promise: Promise) -> float:
    """Rank promises by the images that they need, so that the number which is advised is enough for all of them."""
    return 0 if promise.kept_on_clean else promise.needed or math.inf


def _other_order(findings: Findings, fitness: Fitness) -> Change | None:
    """Give the --classes that undo the swaps, if those are a mere reordering of a few names that can be typed."""
    meant = {answer: truth for truth, answer in fitness.swaps}
    if fitness.state != "wrong_class_order" or set(meant) != set(meant.values()) or len(findings.classes) > FEW_CLASSES:
        return None
    if findings.recalibration or not takes_images(findings) or "train" in findings.images:
        return None
    names = [meant.get(name, name) for name in findings.classes]
    return Change.classes(names) if all(re.fullmatch(r"\w([\w -]*\w)?", name) for name in names) else None


def _still_missed(findings: Findings, unfound: tuple[ClassResult, ...]) -> tuple[ClassResult, ...]:
    """Give these classes the guard's recall, and drop those that only needed the lower threshold which it has."""
    recalls = {result.name: result.recall for result in guard_results(findings)}
    guarded = (replace(result, recall=recalls.get(result.name, result.recall)) for result in unfound)
    return tuple(each for each in guarded if each.missed >= _MANY_MISSED or not each.average_precision >= WORTH_HAVING)


def _for_misses(findings: Findings, result: ClassResult) -> Action:
    """Choose the action for a class that is missed too often: a limit on that, if one could be certified."""
    limit = limit_on_misses(findings, result)
    if limit.change:
        return Action("limit_misses", limit.change, (result,))
    if limit.lost >= _MANY_LOST:
        return Action("retrain", classes=(result,), lost=limit.lost)
    return Action("label_more_images", classes=(result,))


def _hides_misses(guard: GuardInfo, fitness: Fitness, most_missed: Weakest) -> bool:
    """Whether the guard's low error conceals that it passes much of one class under a wrong label.

    Among many classes some are always weak, and masks and boxes always miss something. Those get a remark instead.
    """
    if guard.dense and fitness.state == "weak_class":
        return True
    if not most_missed.stands_out or len(fitness.classes) > FEW_CLASSES:
        return False
    asked = [promise.asked for promise in guard.promises]
    if guard.dense:
        return bool(asked) and most_missed.result.missed >= _MANY_MISSED
    return most_missed.result.missed >= min([_MANY_MISSED, *(max(0.1, 3 * level) for level in asked)])


def _for_unkept(findings: Findings, promise: Promise) -> Action:
    """Choose the action for a promise that could not be certified."""
    if promise.kept_on_clean:
        return Action("avoid_condition", promise=promise)
    if promise.needed or not promise.groups:
        return Action("label_more_images", promise=promise)
    if promise.weaker_level is None:
        return Action("improve_model", promise=promise)
    # The run would fail again if any other promise that was not kept were left as it is.
    promises = findings.guard.promises if findings.guard else ()
    levels = {each.subject: each.weaker_level for each in promises if each.weaker_level}
    return Action("ask_weaker_promise", Change.promises(findings, levels), promise=promise)
