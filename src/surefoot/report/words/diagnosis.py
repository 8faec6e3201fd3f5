"""What is right and wrong with the model as it is, on clean images."""

import math
from collections import Counter
from dataclasses import dataclass

from surefoot.core.errors import some
from surefoot.core.tally import Estimate
from surefoot.engine.findings import CLEAN, Findings
from surefoot.metrics.paired import difference
from surefoot.report.comparisons import measurable
from surefoot.report.glossary import SHARE, metric
from surefoot.report.words.wording import Point, Tone

SLIGHT, MATERIAL, SEVERE = 0.02, 0.05, 0.10  # sizes of a calibration error, or of a loss of quality
_GOOD_ECE, _WEAK_AUROC = 0.03, 0.65


@dataclass(frozen=True)
class Diagnosis:
    clause: str  # follows "The model"
    point: Point


def mislabelled(findings: Findings) -> Diagnosis | None:
    """Classes in the wrong order, which can leave the accuracy far above chance."""
    clean = findings.evaluations.get((findings.baseline, CLEAN))
    if clean is None or (confusion := clean.details.get("confusion")) is None:
        return None
    cells = {(truth, answer): count for truth, answer, count in confusion.tolist()}
    members, answers = Counter[int](), Counter[int]()
    for (truth, answer), count in cells.items():
        members[truth] += count
        answers[answer] += count
    swaps = [
        f"“{findings.classes[truth]}” as “{findings.classes[answer]}”"
        for (truth, answer), count in cells.items()
        # Most of the class, by two standard errors; and most of that answer, unlike a class that takes all comers.
        if count > members[truth] / 2 + math.sqrt(members[truth]) and count > answers[answer] / 2
        if cells.get((answer, answer), 0) < members[answer] / 2
    ]
    if len(swaps) < 2:
        return None
    mend = "Put the model's class names in the order of its training (an audit's --classes), or correct the labels."
    point = Point("Check first", f"It mostly answers {some(swaps, 3)}. {mend}", tone="bad")
    return Diagnosis("seems to have its classes in another order than the labels", point)


def near_chance(findings: Findings) -> Diagnosis | None:
    chance = findings.profile.chance
    quality = metric(findings.profile.telltale or findings.profile.quality)
    value = findings.estimate(quality.name).value
    if chance is None:
        return None
    margin = max(SLIGHT, min(chance / 2, (1 - chance) / 5)) if chance else MATERIAL
    if math.isnan(value) or value > chance + margin:
        return None
    than = "no better than" if value <= chance else "little better than"
    figures = f"{quality.phrase} {quality.show(value)}" + (f", against {quality.show(chance)}" if chance else "")
    causes = (
        "The classes are in another order, or have other names, than in training.",
        "The images are normalised differently than in training.",
        "The weights are the wrong ones, or untrained.",
        "The resize or crop cuts off what matters.",
        *findings.profile.pitfalls,
    )
    point = Point("Check first", "Until this is explained, the rest says little. Likely causes:", causes, "bad")
    return Diagnosis(f"does {than} guessing ({figures})", point)


def calibration(findings: Findings) -> Diagnosis:
    ece = findings.estimate("ece")
    if not ece.defined:
        text = f"There were no {findings.profile.units} to measure it on."
        return Diagnosis("gave no answers whose confidence could be judged", Point("Calibration", text))
    details = findings.evaluations[findings.baseline, CLEAN].details
    count, confidence, accuracy = details["reliability"][:3]
    sure, right = (float((count * row).nansum() / count.sum()) for row in (confidence, accuracy))
    floor = float(details.get("ece_if_calibrated", math.nan))
    state, tone = _calibration_state(findings, sure - right, floor)
    text = f"Its confidence is off by {metric('ece').quote(ece)} on average (ECE)."
    if_perfect = f"{SHARE.show(floor)} on this many {findings.profile.units}"
    evidence = (f"A perfectly calibrated model would score about {if_perfect}.",)
    own = findings.estimate("foreground_ece")
    if "foreground_gap" in details and own.low > max(SLIGHT, ece.value):  # an easy background hides the fault
        text += f" Where it finds foreground, it is off by {metric('foreground_ece').quote(own)}."
        figures = f"off by {SHARE.show(own.value)}, against {SHARE.show(ece.value)} over all pixels"
        clause = f"{_miscalibrated(own, float(details['foreground_gap']))} where it finds foreground: {figures}"
        return Diagnosis(clause, Point("Calibration", text, tone="bad", evidence=evidence))
    if tone == "plain" and ece.high > MATERIAL:
        text += " More test images would narrow this down."
    if findings.sweeps and tone != "bad":
        state += " on clean images"
    clause = f"{state}: {SHARE.show(sure)} sure on average, and right {SHARE.show(right)} of the time"
    return Diagnosis(clause, Point("Calibration", text, tone=tone, evidence=evidence))


def blind_to_mistakes(findings: Findings) -> Point | None:
    """A calibrator makes such a model honest by giving every answer the same confidence, which passes for a remedy."""
    auroc = findings.estimate("auroc")
    if not (auroc.low <= 0.5 and auroc.high < _WEAK_AUROC):
        return None
    text = f"Its AUROC is {metric('auroc').quote(auroc)}, so no threshold on it will keep mistakes out."
    return Point("Mistakes", text, tone="bad", lead="Its confidence does not tell right answers from wrong ones.")


def _calibration_state(findings: Findings, gap: float, floor: float) -> tuple[str, Tone]:
    """`gap` is confidence less accuracy, and `floor` the ECE that a calibrated model would score."""
    ece = findings.estimate("ece")
    if math.isnan(ece.low) or (ece.low == 0 and ece.value > 2 * SEVERE):
        return "was tested on too little to judge its confidence", "plain"
    # ECE's interval is cautious, so a steady lean to one side can show in the mean gap first.
    leans = measurable(difference(findings.estimate("confidence"), findings.estimate("accuracy"), findings.resampling))
    is_off = (ece.low > 0 or leans) and ece.value > 1.5 * floor
    if not is_off and ece.high <= _GOOD_ECE:
        return "is well calibrated", "good"
    if not is_off:
        return "shows no measurable miscalibration", "plain"
    return _miscalibrated(ece, gap), "plain" if ece.value < SLIGHT else "bad"


def _miscalibrated(ece: Estimate, gap: float) -> str:
    degree = "slightly " if ece.value < SLIGHT else "badly " if ece.low >= SEVERE else ""
    lean = "overconfident" if gap > 0 else "underconfident"
    kind = "miscalibrated in both directions" if abs(gap) < ece.value / 2 else lean
    return f"is {degree}{kind}"
