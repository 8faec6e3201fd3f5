"""Builds abstention.csv, with the counts at other thresholds than the run's, and unknown_classes.csv."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from surefoot.core.exhibits import Table
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.metrics.abstention import Thresholds, counts_at

GRID = (*(step / 100 for step in range(100)), 0.995, 0.999, 0.9999)
_COLUMNS = ("method", "dataset", "threshold", "ct", "cf", "ut", "uf", "rar", "rer")
_CLASS_COLUMNS = ("method", "dataset", "class", "images", "accepted", "low", "high", "taken_for")


class UnknownClass(NamedTuple):
    """How one method treats one class of an unknown set."""

    name: str
    images: int
    accepted: float  # a share, whose 95% interval is `low` to `high`
    low: float
    high: float
    taken_for: str | None


def counts(findings: Findings, method: str, dataset: str, thresholds: Thresholds) -> dict[str, Tensor]:
    """Count the accepted and referred answers on the test set, or on its mix with the named unknown set.

    The result is empty where the method gave no answers.
    """
    pure, unknown = (findings.evaluations.get((method, where)) for where in (CLEAN, Condition(dataset)))
    if pure is None or unknown is None or "levels" not in unknown.details:
        return {}
    return counts_at(thresholds, pure.details, None if unknown is pure else unknown.details)


def class_rows(findings: Findings, method: str, dataset: str) -> list[UnknownClass]:
    """List the classes of an unknown set, starting with the one that the method accepts most often."""
    found = findings.evaluations.get((method, Condition(dataset)))
    if found is None or "by_class" not in found.details:
        return []
    figures = zip(findings.unknown_classes[dataset], found.details["by_class"].tolist(), strict=True)
    # A top-1 file of unknowns may name classes that the test set's file never does.
    names = dict(enumerate(findings.classes))
    rows = [
        UnknownClass(name, int(images), accepted, low, high, names.get(int(taken)))
        for name, (images, accepted, low, high, taken) in figures
    ]
    return sorted(rows, key=lambda row: -row.accepted)


def tables(findings: Findings) -> list[Table]:
    """Give the two tables, leaving out one that has no rows."""

    def at_thresholds(method: str, dataset: str) -> Iterator[tuple[Any, ...]]:
        columns = (column.tolist() for column in counts(findings, method, dataset, GRID).values())
        return ((method, dataset, at, *row) for at, row in zip(GRID, zip(*columns, strict=True), strict=False))

    pairs = [(method.name, dataset) for method in findings.methods for dataset in (CLEAN.dataset, *findings.ood)]
    grid = tuple(row for pair in pairs for row in at_thresholds(*pair))
    classes = tuple((*pair, *row) for pair in pairs for row in class_rows(findings, *pair))
    both = Table("abstention", "", "", _COLUMNS, grid), Table("unknown_classes", "", "", _CLASS_COLUMNS, classes)
    return [table for table in both if table.rows]
