"""Chooses the level of a --max-miss to suggest, among those that the run's own images could certify."""

import math
from dataclasses import dataclass

import numpy as np

from surefoot.conformal.bounds import RISK, betting_bound, binomial_bound, fewest_flawless
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.certify import MOST_MISS_THRESHOLDS
from surefoot.guard.info import GUARD, OTHER_THRESHOLDS
from surefoot.report.assessment.classes import ClassResult, class_results
from surefoot.report.assessment.commands import Change, stored_settings

_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
# A level should allow this many misses among the reserved images. If it allowed fewer than three, even a guard that
# missed nothing could not be certified.
_MISSES_ALLOWED = 5
_USUAL_RESERVE = 0.5  # the least share of the images that a run reserves by itself


@dataclass(frozen=True)
class MissLimit:
    """What --max-miss can do for one class."""

    change: Change | None  # the option to give; None if no level up to a half could be certified
    lost: float = 0  # the share of the class in the mean image that no threshold finds


def limit_on_misses(findings: Findings, result: ClassResult, retrained: bool = False) -> MissLimit:
    """Suggest the strictest round --max-miss that the class's images should be enough to certify.

    Args:
        findings: The run's findings.
        result: The class.
        retrained: Whether the limit is for a new model, so that only the number of images counts.
    """
    own = next(each for each in class_results(findings) if each.name == result.name)
    held_out = findings.images.get("validation", findings.images["test"]) / findings.images["test"]
    share = stored_settings(findings).get("guard", {}).get("reserve") or _USUAL_RESERVE
    reserved = _independent_members(findings, own) * held_out * share
    fewest = max(0, reserved - 2 * math.sqrt(reserved * (1 - share)))  # the split is random, and may be unlucky
    lost, floor = _beyond_any_threshold(findings, own, held_out, retrained)
    if _unsettles_error_promise(findings):
        return MissLimit(None, lost)

    # Pixels and boxes are bounded by conformal risk control, and single answers and tags by a confidence bound.
    on_average = floor > 0 or (findings.guard is not None and findings.guard.dense and not findings.profile.selective)

    def can_be_certified(level: float) -> bool:
        if on_average:
            return level >= floor + 1 / (fewest + 1)
        return fewest >= fewest_flawless(level, single=findings.groups == findings.images["test"])

    levels = [level for level in _LEVELS if can_be_certified(level) and (level >= 0.05 or result.missed < 0.1)]
    level = next((level for level in levels if reserved * level >= _MISSES_ALLOWED), max(levels, default=None))
    return MissLimit(Change.max_miss(findings, result.name, level) if level else None, lost)


def _independent_members(findings: Findings, result: ClassResult) -> float:
    """Estimate what a class's members are worth to the test, which counts them in units of the fullest group."""
    if findings.guard is None or findings.guard.dense or not findings.guard.grouped:
        return result.trials
    mean = result.support / result.trials
    return result.support / (mean + 3 * math.sqrt(mean - 1))


def _beyond_any_threshold(
    findings: Findings, result: ClassResult, held_out: float, retrained: bool
) -> tuple[float, float]:
    """Give the share of a class that no threshold finds, and the part of a level that its upper bound would use up.

    The bound takes it that an image loses all of the class or none, which is the worst case for that share.
    """
    if (shares := findings.evaluations[findings.baseline, CLEAN].details.get("lost_shares")) is None:
        return 0, 0
    summed, images = shares[:, findings.classes.index(result.name)].tolist()
    lost = 0 if retrained else summed / images
    groups = images if findings.groups == findings.images["test"] else result.trials / 2  # they may be uneven
    count = max(1, int(groups * held_out))
    # Another set of images loses another share, so allow for a standard error.
    expected = lost + ("validation" in findings.images) * math.sqrt(lost * (1 - lost) * (1 / count + 1 / groups))
    wrong = (expected * count - np.arange(count)).clip(0, 1)
    return lost, float(betting_bound(wrong, np.ones(count)))


def _unsettles_error_promise(findings: Findings) -> bool:
    """Whether a classifier's certified --max-error would probably fail beside a --max-miss.

    The error is then tested on reserved images only, and at a small part of the risk.
    """
    guard = findings.guard
    if guard is None or guard.dense:
        return False
    levels = [promise.asked for promise in guard.promises if promise.kept_on_clean and not promise.subject]
    if not levels:
        return False
    groups_an_image = findings.groups / findings.images["test"]
    tested = (guard.reserved or guard.images * _USUAL_RESERVE) * groups_an_image
    suffixes = ["", *(f":{least:g}" for least in OTHER_THRESHOLDS)]
    share, error = (
        np.nan_to_num([findings.estimate(name + suffix, GUARD).value for suffix in suffixes])
        for name in ("answered", "answered_error")
    )
    bounds = binomial_bound(tested * share * error, tested * share, RISK / MOST_MISS_THRESHOLDS)
    return bool(bounds.min() > min(levels))
