"""What a run found about its positive class, if it has one."""

import math
from dataclasses import dataclass

from surefoot.core.exhibits import Table, cell
from surefoot.core.metric import Estimate, Evaluation
from surefoot.core.screening import Screening
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD
from surefoot.metrics.screening import LEVELS, POINT_FIGURES

_WORTH_SAVING = 0.05  # a share of the cost of having no model


@dataclass(frozen=True)
class OperatingPoint:
    """What the model does at the threshold that gives it a certain specificity, or a certain sensitivity."""

    fixed: str  # the name of that figure
    level: float
    threshold: float  # the least probability of the positive class that is flagged
    figures: dict[str, Estimate]


@dataclass(frozen=True)
class ScreeningResult:
    """The evaluations of the model and of its guard on the clean test images, with the terms that they are for."""

    terms: Screening
    name: str  # of the positive class
    model: Evaluation
    guard: Evaluation
    has_promise: bool

    @property
    def test_prevalence(self) -> float:
        negatives, positives = self.model.details["screening_counts"].sum(1).tolist()
        return positives / (negatives + positives)

    @property
    def prevalence(self) -> float:
        """The share of positives that the figures are for."""
        return self.terms.prevalence or self.test_prevalence

    @property
    def guard_saves(self) -> bool:
        """Whether the guard costs less than treating all images alike does. The run must have costs."""
        assert self.terms.costs is not None
        cost = self.guard.metrics.get("cost", Estimate(math.nan)).value
        return cost < (1 - _WORTH_SAVING) * self.terms.costs.without_a_model(self.prevalence)

    @property
    def operating_points(self) -> list[OperatingPoint]:
        if (table := self.model.details.get("operating_points")) is None:
            return []
        return [
            OperatingPoint(
                fixed,
                level,
                row[0].sigmoid().item(),
                {name: Estimate(*each) for name, each in zip(POINT_FIGURES, row[1:].view(-1, 3).tolist(), strict=True)},
            )
            for fixed, rows in zip(("specificity", "sensitivity"), table, strict=True)
            for level, row in zip(LEVELS, rows, strict=True)
        ]


def screening_result(findings: Findings) -> ScreeningResult | None:
    """The result is None if the run has no positive class."""
    if (terms := findings.profile.screening) is None:
        return None
    model, guard = (findings.evaluations.get((name, CLEAN), Evaluation()) for name in (findings.baseline, GUARD))
    return ScreeningResult(
        terms, findings.classes[terms.positive], model, guard, bool(findings.guard and findings.guard.promises)
    )


def with_costs(findings: Findings) -> ScreeningResult | None:
    """The same, but None unless the user's costs set the guard's thresholds."""
    result = screening_result(findings)
    return result if result and result.terms.costs else None


def tables(findings: Findings) -> list[Table]:
    """Give the table for operating_points.csv, or none."""
    if (result := screening_result(findings)) is None or not (points := result.operating_points):
        return []
    columns = ("fixed", "level", "threshold", *(name + end for name in POINT_FIGURES for end in ("", "_low", "_high")))
    rows = tuple(
        (
            point.fixed,
            point.level,
            point.threshold,
            *(cell(end) for each in point.figures.values() for end in (each.value, each.low, each.high)),
        )
        for point in points
    )
    return [Table("operating_points", "Operating points", "", columns, rows)]
