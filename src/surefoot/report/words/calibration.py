"""Whether the model's confidence is honest, in words."""

from surefoot.engine.findings import Findings
from surefoot.report.assessment.calibration import (
    MATERIAL,
    SEVERE,
    SLIGHT,
    Calibration,
    is_blind_to_mistakes,
)
from surefoot.report.assessment.fitness import ENOUGH_GROUPS, Fitness
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.words.wording import Point, Tone, points, quoted, sentences

_LABEL = "Is its confidence honest?"


def calibration_clause(calibration: Calibration) -> str:
    """For the headline, after a clause about the model."""
    if calibration.is_off:
        return f"but it is {_fault(calibration)}"
    return {
        "well_calibrated": "and its confidence is honest",
        "roughly_calibrated": "and its confidence is roughly honest",
        "too_few_images": "but there are too few images to tell whether its confidence is honest",
        "no_answers": "so its confidence cannot be judged",
    }[calibration.state]


def _fault(calibration: Calibration) -> str:
    error = calibration.error
    degree = "slightly " if error.value < SLIGHT else "badly " if error.low >= SEVERE else ""
    kind = "miscalibrated in both directions" if calibration.state == "miscalibrated_both_ways" else calibration.state
    return f"{degree}{kind}" + (" where it finds foreground" if calibration.on_foreground else "")


def calibration_point(findings: Findings, calibration: Calibration, fitness: Fitness) -> Point:
    units = findings.profile.units
    if calibration.state == "no_answers":
        return Point(_LABEL, f"There were no {units} to measure it on.", lead="That cannot be judged.")
    sure, right = SHARE.show(calibration.confidence), SHARE.show(calibration.accuracy)
    text = f"On average it is {sure} sure, and right {right} of the time."
    tone: Tone = "plain"
    if calibration.is_off:
        is_slight = calibration.error.value < SLIGHT
        lead, tone = f"{'Nearly' if is_slight else 'No'}: it is {_fault(calibration)}.", "plain" if is_slight else "bad"
        gap = points(calibration.error.value)
        if calibration.on_foreground:
            overall = points(findings.estimate("ece").value)
            text = f"There its confidence is off by {gap}, against {overall} over all {units}, which are mostly easy."
        elif calibration.state == "miscalibrated_both_ways":
            text += f" Yet it is too sure of some answers and too unsure of others, by {gap} on average."
    elif calibration.state == "too_few_images":
        lead, text = "Too few images to tell.", sentences(text, _how_many(findings, calibration))
    elif fitness.never_found or fitness.state in ("no_better_than_commonest", "weak_class"):
        missed = fitness.never_found or fitness.classes[:1]
        lead = "Only on the whole."
        text += f" That hides its mistakes on {quoted([result.name for result in missed], 3)}."
    elif calibration.state == "well_calibrated":
        lead, tone = "Yes, it is well calibrated.", "good"
    else:
        lead = "Yes, roughly."
        text += f" Its confidence may be off by up to {points(calibration.error.high)}."
    if is_blind_to_mistakes(findings):
        tone = "bad"
        text += " Its confidence does not tell right answers from wrong ones, so no threshold on it keeps mistakes out."
    return Point(_LABEL, text, tone=tone, lead=lead, evidence=_evidence(findings, calibration))


def _how_many(findings: Findings, calibration: Calibration) -> str:
    if calibration.images_needed is None:
        return f"Test it on at least {ENOUGH_GROUPS} independent images or groups."
    images = findings.images.get("test", 0)
    alike = ", in groups of the same size," if findings.groups < images else ""
    return (
        f"With {images:,} test images, its confidence could be off by up to {points(calibration.error.high)}. "
        f"About {calibration.images_needed:,} images{alike} would tell, to within {MATERIAL * 100:.0f} points."
    )


def _evidence(findings: Findings, calibration: Calibration) -> tuple[str, ...]:
    lines = [
        f"Its calibration error, the mean gap between confidence and accuracy, is "
        f"{SHARE.quote(findings.estimate('ece'))}. "
        f"On this many {findings.profile.units}, a perfectly calibrated model would score about "
        f"{SHARE.show(calibration.error_if_calibrated)} by chance."
    ]
    if (separation := findings.estimate("auroc")).defined:
        lines.append(
            f"Its confidence separates right answers from wrong ones with a score of {NUMBER.quote(separation)}, "
            "where 0.5 is chance and 1 is perfect."
        )
    return tuple(lines)
