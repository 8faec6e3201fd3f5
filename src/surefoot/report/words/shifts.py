"""What the verdict says of shifted images: where the model breaks, and which method stays honest."""

import math
from dataclasses import dataclass

from surefoot.engine.findings import Condition, Findings, Sweep
from surefoot.metrics.paired import difference
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.report.comparisons import mean_over, measurable
from surefoot.report.glossary import Metric, metric
from surefoot.report.words.diagnosis import MATERIAL, SLIGHT
from surefoot.report.words.wording import Point, listed


@dataclass(frozen=True)
class Break:
    sweep: Sweep
    strength: float
    harmed: dict[Metric, float]

    @property
    def brief(self) -> str:
        row, value = next(iter(self.harmed.items()))
        return f"{at_strength(self.sweep, self.strength, unit=False)} ({row.phrase} {row.show(value)})"

    def __str__(self) -> str:
        harms = [
            f"{row.phrase} {'falls' if row.better == 'higher' else 'rises'} to {row.show(value)}"
            for row, value in self.harmed.items()
        ]
        return f"{at_strength(self.sweep, self.strength)}: {listed(harms)}"


def breaking_point(findings: Findings, sweep: Sweep) -> Break | None:
    """The mildest strength at which quality or calibration is measurably and materially worse."""
    for shifted in sweep.conditions:
        if names := [name for name in (findings.profile.quality, "ece") if _is_harmed(findings, name, shifted)]:
            values = {metric(name): findings.estimate(name, condition=shifted).value for name in names}
            return Break(sweep, shifted.strength, values)
    return None


def _is_harmed(findings: Findings, name: str, condition: Condition) -> bool:
    row = metric(name)
    clean = findings.estimate(name)
    shifted = findings.estimate(name, condition=condition)
    change = difference(shifted, clean, findings.resampling)
    # Five points would be most of a quality that is low to begin with.
    material = min(MATERIAL, clean.value / 10) if row.better == "higher" else MATERIAL
    # Without an interval the size alone decides: a collapse must never pass for no harm.
    return (measurable(change) or math.isnan(change.low)) and -row.gain(change.value) >= material


def is_graded(sweep: Sweep) -> bool:
    """A folder of shifted images has no strength to speak of, and is filed under 1."""
    return sweep.strengths != (1,)


def at_strength(sweep: Sweep, strength: float, unit: bool = True) -> str:
    return f"{sweep.shift} at {strength:g}" + (f" ({sweep.unit})" if unit else "") if is_graded(sweep) else sweep.shift


def under_shift(findings: Findings) -> Point | None:
    if not findings.sweeps:
        return None
    breaks = [breaking_point(findings, sweep) for sweep in findings.sweeps]
    held = [sweep.shift for sweep, found in zip(findings.sweeps, breaks, strict=True) if not found]
    holds = f"No clear harm from {listed(held, 'or')} at the strengths tried." if held else ""
    if not any(breaks):
        return Point("Under shift", holds)
    quality = metric(findings.profile.quality)
    clean = listed([f"{row.phrase} {row.show(findings.estimate(row.name).value)}" for row in (quality, metric("ece"))])
    text = f"It breaks under {listed([each.brief for each in breaks if each])}. {holds}".rstrip()
    return Point("Under shift", text, tone="bad", evidence=(f"clean images: {clean}", *map(str, filter(None, breaks))))


def best_under_shift(findings: Findings) -> Point | None:
    """The method whose confidence stays most honest under shift, if it is measurably and materially so."""
    conditions = [each for sweep in findings.sweeps for each in sweep.conditions]
    means = {
        method.name: mean_over([findings.estimate("ece", method.name, each) for each in conditions])
        for method in findings.methods
    }
    baseline = findings.baseline
    best = min(means, key=lambda name: means[name].value if means[name].defined else math.inf)
    gain = difference(means[baseline], means[best], findings.resampling)
    if not (measurable(gain) and gain.value >= SLIGHT):
        return None
    own, usual = (metric("ece").show(means[name].value) for name in (best, baseline))
    evidence = [f"That is the mean over the shifts and strengths tried, against {baseline}'s."]
    if ShiftAware.name in best.split("+"):
        evidence.append("It was measured only on families of shift that it was not fitted on.")
    text = f"ECE {own}, down from {usual}."
    return Point("If images drift", text, lead=f"{best} stays the most honest.", evidence=tuple(evidence))
