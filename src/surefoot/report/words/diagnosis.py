"""What is right and wrong with the model as it is: its honesty, and where it breaks."""

import math
from dataclasses import dataclass

from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.metrics.paired import difference
from surefoot.report.glossary import Metric, metric
from surefoot.report.words.wording import Point, Tone, listed, measurable

SLIGHT, MATERIAL, SEVERE = 0.02, 0.05, 0.10  # sizes of a calibration error, or of a loss of quality
_WEAK_AUROC = 0.65
_percent = metric("ece").show


@dataclass(frozen=True)
class Diagnosis:
    clause: str  # follows "The model"
    point: Point


def near_chance(findings: Findings) -> Diagnosis | None:
    chance = findings.profile.chance
    quality = metric(findings.profile.telltale or findings.profile.quality)
    value = findings.estimate(quality.name).value
    if chance is None or not value <= (chance + max(SLIGHT, min(chance / 2, (1 - chance) / 5)) if chance else MATERIAL):
        return None
    than = "no better than" if value <= chance else "little better than"
    figures = f"{quality.phrase} {quality.show(value)}" + (f", against {quality.show(chance)}" if chance else "")
    causes = (
        "The classes are in another order, or have other names, than in training.",
        "The images are normalised differently than in training.",
        "The weights are the wrong ones, or untrained.",
        "The resize or crop cuts off what matters.",
    )
    point = Point("Check first", "Until this is explained, the rest says little. Likely causes:", causes, "bad")
    return Diagnosis(f"does {than} guessing ({figures})", point)


def ece_if_calibrated(findings: Findings, method: str) -> float:
    evaluation = findings.evaluations.get((method, CLEAN))
    return float(evaluation.details.get("ece_if_calibrated", math.nan)) if evaluation else math.nan


def calibration(findings: Findings) -> Diagnosis:
    baseline, ece = findings.baseline, findings.estimate("ece")
    if not ece.defined:
        text = f"There were no {findings.profile.units} to measure it on."
        return Diagnosis("gave no answers whose confidence could be judged", Point("Calibration", text))
    count, confidence, accuracy = findings.evaluations[baseline, CLEAN].details["reliability"][:3]
    sure, right = (float((count * row).nansum() / count.sum()) for row in (confidence, accuracy))
    state, tone = _calibration_state(findings, sure - right)
    text = f"Its confidence is off by {metric('ece').quote(ece)} on average (ECE)."
    floor = f"{_percent(ece_if_calibrated(findings, baseline))} on this many {findings.profile.units}"
    evidence = (f"A perfectly calibrated model would score about {floor}.",)
    if tone == "plain" and ece.high > MATERIAL:
        text += " More test images would narrow this down."
    if findings.sweeps and tone != "bad":
        state += " on clean images"
    clause = f"{state}: {_percent(sure)} sure on average, and right {_percent(right)} of the time"
    return Diagnosis(clause, Point("Calibration", text, tone=tone, evidence=evidence))


def blind_to_mistakes(findings: Findings) -> Point | None:
    """A calibrator makes such a model honest by giving every answer the same confidence, which passes for a remedy."""
    auroc = findings.estimate("auroc")
    if not (auroc.low <= 0.5 and auroc.high < _WEAK_AUROC):
        return None
    text = f"Its AUROC is {metric('auroc').quote(auroc)}, so no threshold on it will keep mistakes out."
    return Point("Mistakes", text, tone="bad", lead="Its confidence does not tell right answers from wrong ones.")


def _calibration_state(findings: Findings, gap: float) -> tuple[str, Tone]:
    ece = findings.estimate("ece")
    if math.isnan(ece.low) or (ece.low == 0 and ece.value > 2 * SEVERE):
        return "was tested on too little to judge its confidence", "plain"
    # ECE's interval is cautious, so a steady lean to one side can show in the mean gap first.
    leans = measurable(difference(findings.estimate("confidence"), findings.estimate("accuracy"), findings.resampling))
    if not ((ece.low > 0 or leans) and ece.value > 1.5 * ece_if_calibrated(findings, findings.baseline)):
        return ("is well calibrated", "good") if ece.high <= 0.03 else ("shows no measurable miscalibration", "plain")
    degree = "slightly " if ece.value < SLIGHT else "badly " if ece.low >= SEVERE else ""
    kind = (
        "miscalibrated in both directions" if abs(gap) < ece.value / 2 else f"{'over' if gap > 0 else 'under'}confident"
    )
    return f"is {degree}{kind}", "plain" if ece.value < SLIGHT else "bad"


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
