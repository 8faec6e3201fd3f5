"""Whether the model's confidence is honest, in words."""

from surefoot.engine.findings import Findings
from surefoot.report.assessment.calibration import (
    MATERIAL,
    SEVERE,
    SLIGHT,
    CalibrationVerdict,
    is_blind_to_mistakes,
)
from surefoot.report.assessment.fitness import ENOUGH_GROUPS, Fitness
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.words.wording import Point, Tone, points, quoted, sentences

_LABEL = "Is its confidence honest?"


def calibration_clause(calibration: CalibrationVerdict) -> str:
    """Give the end of the headline, which follows a clause about the model's answers."""
    if calibration.is_off:
        return f"but it is {_fault(calibration)}"
    return {
        "well_calibrated": "and its confidence is honest",
        "roughly_calibrated": "and its confidence is roughly honest",
        "too_few_images": "but there are too few images to tell whether its confidence is honest",
        "no_answers": "so its confidence cannot be judged",
    }[calibration.state]


def _fault(calibration: CalibrationVerdict) -> str:
    error = calibration.error
    degree = "slightly " if error.value < SLIGHT else "badly " if error.low >= SEVERE else ""
    kind = "miscalibrated in both directions" if calibration.state == "miscalibrated_both_ways" else calibration.state
    return f"{degree}{kind}" + (" where it finds foreground" if calibration.on_foreground else "")


def calibration_point(findings: Findings, calibration: CalibrationVerdict, fitness: Fitness) -> Point:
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
            text += " Those averages hide that it is too sure of some answers and too unsure of others."
    elif calibration.state == "too_few_images":
        lead, text = "Too few images to tell.", sentences(text, _how_many(findings, calibration))
    elif fitness.never_found or fitness.state in ("no_better_than_commonest", "weak_class"):
        missed = fitness.never_found or fitness.classes[:1]
        lead = "Yes, but that does not make it fit for use."
        text += f" Those averages hide its mistakes on {quoted([result.name for result in missed], 3)}."
    elif calibration.state == "well_calibrated":
        lead, tone = "Yes, it is well calibrated.", "good"
    else:
        lead = "Yes, roughly."
    if is_blind_to_mistakes(findings):
        tone = "bad"
        text += " Its confidence does not tell right answers from wrong ones, so no threshold on it keeps mistakes out."
    return Point(_LABEL, text, tone=tone, lead=lead, evidence=_evidence(findings, calibration))


def _how_many(findings: Findings, calibration: CalibrationVerdict) -> str:
    if calibration.images_needed is None:
        return f"Test it on at least {ENOUGH_GROUPS} independent images or groups."
    images = findings.images.get("test", 0)
    alike = ", in groups of the same size," if findings.groups < images else ""
    return (
        f"With only {images:,} test images, a fault could go unseen. "
        f"About {calibration.images_needed:,} images{alike} would show one of {MATERIAL * 100:.0f} points."
    )


def _evidence(findings: Findings, calibration: CalibrationVerdict) -> tuple[str, ...]:
    lines = [
        f"Its calibration error is {SHARE.quote(findings.estimate('ece'))}. That compares confidence with accuracy at "
        "each level of confidence, so it can be larger than the gap between the two averages. "
        f"On this many {findings.profile.units}, a perfectly calibrated model would score about "
        f"{SHARE.show(calibration.error_if_calibrated)} by chance."
    ]
    if (separation := findings.estimate("auroc")).defined:
        lines.append(
            f"Its confidence separates right answers from wrong ones with a score of {NUMBER.quote(separation)}, "
            "where 0.5 is chance and 1 is perfect."
        )
    return tuple(lines)
