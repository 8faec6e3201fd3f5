"""Finds the strength of a shift at which the model breaks, and at which a promise does."""

import math
from dataclasses import dataclass

from surefoot.engine.findings import Condition, Findings, Sweep
from surefoot.guard.info import GUARD, Promise
from surefoot.metrics.paired import difference
from surefoot.report.assessment.calibration import MATERIAL
from surefoot.report.comparisons import measurable
from surefoot.report.glossary import metric


@dataclass(frozen=True)
class Break:
    """The mildest strength at which a shift does harm."""

    sweep: Sweep
    strength: float
    harmed: dict[str, tuple[float, float]]  # each metric that got worse: on clean images, and at this strength


def breaking_point(findings: Findings, sweep: Sweep) -> Break | None:
    """Find the mildest strength at which quality or calibration is measurably and materially worse."""
    for shifted in sweep.conditions:
        harmed = {
            name: (findings.estimate(name).value, findings.estimate(name, condition=shifted).value)
            for name in (findings.profile.quality, "ece")
            if _is_harmed(findings, name, shifted)
        }
        if harmed:
            return Break(sweep, shifted.strength, harmed)
    return None


def _is_harmed(findings: Findings, name: str, condition: Condition) -> bool:
    row = metric(name)
    clean = findings.estimate(name)
    shifted = findings.estimate(name, condition=condition)
    change = difference(shifted, clean, findings.resampling)
    # Five points would be most of a quality that is low to begin with.
    material = min(MATERIAL, clean.value / 10) if row.better == "higher" else MATERIAL
    harm = -row.gain(change.value)
    if name == "ece" and shifted.low <= clean.value:
        return False  # chance alone raises the ECE of a few images, and only its own interval allows for that
    # Without an interval the size alone decides: a collapse must never pass for no harm.
    return (measurable(change) or math.isnan(change.low)) and harm >= material and harm > 0


def is_broken(findings: Findings, promise: Promise, condition: Condition) -> bool:
    """Whether the guard's figure is measurably over the bound that it promises."""
    return promise.bound is not None and findings.estimate(promise.metric, GUARD, condition).low > promise.bound


def promise_breaks_at(findings: Findings, sweep: Sweep, promise: Promise) -> Condition | None:
    """Find the mildest strength of this shift that breaks the promise."""
    return next((each for each in sweep.conditions if is_broken(findings, promise, each)), None)
