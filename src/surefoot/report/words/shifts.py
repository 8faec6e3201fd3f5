"""What the verdict says of shifted images: where the model breaks, and which method stays honest."""

import math

from surefoot.calibration.shift_aware import ShiftAware
from surefoot.core.exhibits import plain_name
from surefoot.engine.findings import Findings, Sweep
from surefoot.metrics.paired import difference
from surefoot.report.assessment.calibration import SLIGHT
from surefoot.report.assessment.shifts import Break, breaking_point
from surefoot.report.comparisons import mean_over, measurable
from surefoot.report.glossary import SHARE
from surefoot.report.words.wording import Point, capital, listed, plain


def is_graded(sweep: Sweep) -> bool:
    """A folder of shifted images has no strength to speak of, and is filed under 1."""
    return sweep.strengths != (1,)


def at_strength(sweep: Sweep, strength: float) -> str:
    """Such as: rotation of 15 degrees, or noise at strength 0.1."""
    if not is_graded(sweep):
        return sweep.shift
    return (
        f"{sweep.shift} of {strength:g} degrees"
        if sweep.unit == "degrees"
        else f"{sweep.shift} at strength {strength:g}"
    )


def break_sentence(found: Break) -> str:
    """All the harm that one shift does."""
    harms = [
        f"{row.phrase} {'falls' if after < before else 'rises'} from {row.show(before)} to {row.show(after)}"
        for row, (before, after) in zip(map(plain, found.harmed), found.harmed.values(), strict=True)
    ]
    return f"Under {at_strength(found.sweep, found.strength)}, its {listed(harms)}."


def break_summary(breaks: list[Break]) -> str:
    """The first harm that each shift does, in a sentence for each metric."""
    by_metric: dict[str, list[Break]] = {}
    for found in breaks:
        by_metric.setdefault(next(iter(found.harmed)), []).append(found)
    said = []
    for name, group in by_metric.items():
        row, (before, after) = plain(name), group[0].harmed[name]
        ends = [f"to {row.show(each.harmed[name][1])} under {at_strength(each.sweep, each.strength)}" for each in group]
        said.append(
            f"Its {row.phrase} {'falls' if after < before else 'rises'} from {row.show(before)} {listed(ends)}."
        )
    return " ".join(said)


def under_shift(findings: Findings) -> tuple[list[Break], str]:
    """Where the model breaks, and a sentence about the shifts that it withstands."""
    breaks = [breaking_point(findings, sweep) for sweep in findings.sweeps]
    held = [sweep.shift for sweep, found in zip(findings.sweeps, breaks, strict=True) if not found]
    holds = f"There was no clear harm from {listed(held, 'or')} at the strengths tried." if held else ""
    return [found for found in breaks if found], holds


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
    own, usual = (SHARE.show(means[name].value) for name in (best, baseline))
    evidence = ["That is the mean over the shifts and strengths tried."]
    if ShiftAware.name in best.split("+"):
        evidence.append("It was measured only on families of shift that it was not fitted on.")
    text = (
        f"{capital(plain_name(best))} stays the most honest: its calibration error on shifted images is {own}, "
        f"against {usual} for {plain_name(baseline)}."
    )
    return Point("If images change", text, evidence=tuple(evidence))
