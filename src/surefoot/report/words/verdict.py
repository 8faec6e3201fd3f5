"""What a run comes to, in plain words."""

from dataclasses import dataclass
from pathlib import Path

from surefoot.engine.findings import Findings
from surefoot.report.words import diagnosis
from surefoot.report.words.guard import guard_point
from surefoot.report.words.promises import promise_point
from surefoot.report.words.recommendation import advice_clause, advice_points
from surefoot.report.words.shifts import best_under_shift, under_shift
from surefoot.report.words.unknowns import best_for_unknowns, on_unknowns
from surefoot.report.words.wording import Point, counted

_ENOUGH_GROUPS = 30


@dataclass(frozen=True)
class Verdict:
    headline: str
    points: tuple[Point, ...]

    def __str__(self) -> str:
        return "\n".join([self.headline, *map(str, self.points)])


def verdict(findings: Findings, folder: Path | None = None) -> Verdict:
    fault = diagnosis.mislabelled(findings) or diagnosis.near_chance(findings)
    calibration = diagnosis.calibration(findings)
    if fault:
        clauses = [fault.clause, "check how it was loaded before anything else"]
    else:
        clauses = [calibration.clause, advice_clause(findings)]
    points = (
        fault.point if fault else None,
        _assumed_preprocessing(findings),
        *(Point("Warning", warning, tone="bad") for warning in findings.warnings),
        calibration.point,
        None if fault else diagnosis.blind_to_mistakes(findings),
        under_shift(findings),
        on_unknowns(findings),
        *advice_points(findings),
        best_under_shift(findings),
        best_for_unknowns(findings),
        *_deployment(findings),
        _few_groups(findings),
    )
    baseline = findings.baseline
    subject = "The model" if baseline == "vanilla" else f"With {baseline}, the model"
    return Verdict(f"{subject} {'; '.join(filter(None, clauses))}.", tuple(filter(None, points)))


def _assumed_preprocessing(findings: Findings) -> Point | None:
    if not findings.assumed:
        return None
    steps = f"{findings.seen.caption.partition(': ')[0].rstrip('.')}. " if findings.seen else ""
    return Point(
        "Assumed", f"{steps}If your weights were trained otherwise, give --size, --mean, --std and --interpolation."
    )


def _deployment(findings: Findings) -> list[Point]:
    if (guard := findings.guard) is None:
        return []
    return [guard_point(findings, guard), *(promise_point(findings, guard, each) for each in guard.promises)]


def _few_groups(findings: Findings) -> Point | None:
    if findings.groups >= _ENOUGH_GROUPS:
        return None
    units = counted(findings.groups, "image" if findings.groups == findings.images.get("test") else "independent group")
    effect = "intervals are rough" if findings.groups > 1 else "there are no intervals, and no difference is measurable"
    return Point("Little data", f"The test set has only {units}, under {_ENOUGH_GROUPS}: {effect}.", tone="bad")
