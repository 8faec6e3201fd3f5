"""The figures of each slice: as rows of slices.csv, as tables of the page, and as data for verdict.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from surefoot.core.exhibits import Table, cell
from surefoot.core.metric import Estimate, MetricInfo
from surefoot.engine.findings import CLEAN, Findings, Slice
from surefoot.engine.slice_recording import slice_estimates
from surefoot.guard.info import GUARD
from surefoot.report.glossary import in_order, metric

COLUMNS = ("by", "slice", "count", "method", "metric", "value", "low", "high")

_MOST_ROWS = 20  # of one column, on the page


def estimates(findings: Findings, number: int, method: str | None = None) -> dict[str, Estimate]:
    """Give a method's figures in the slice at this position of `findings.slices`. By default, the baseline's."""
    evaluation = findings.evaluations.get((method or findings.baseline, CLEAN))
    return slice_estimates(evaluation, number) if evaluation else {}


def slice_rows(findings: Findings) -> Iterator[tuple[str | int | float | None, ...]]:
    """Give a row of `COLUMNS` for each slice, method and metric. An undefined figure is None."""
    for number, each in enumerate(findings.slices):
        for method in (*(info.name for info in findings.methods), GUARD):
            found = estimates(findings, number, method)
            for name in in_order(set(found)):
                figures = found[name].value, found[name].low, found[name].high
                yield each.by, each.name, each.count, method, name, *map(cell, figures)


def tables(findings: Findings) -> Iterator[Table]:
    """Give slices.csv if the run has `by` columns, and weak_slices.csv if it found any."""
    if findings.slices:
        yield Table("slices", "", "", COLUMNS, tuple(slice_rows(findings)))
    if members := tuple((each.by, each.name, image) for each in findings.weak_slices for image in each.ids):
        yield Table("weak_slices", "", "", ("by", "slice", "id"), members)


@dataclass(frozen=True)
class ColumnTable:
    """The page's table of one column. Each row is a slice, its error, and an estimate for each of `metrics`."""

    by: str
    metrics: tuple[tuple[str, MetricInfo], ...]  # each with whose it is
    rows: tuple[tuple[Slice, Estimate, tuple[Estimate, ...]], ...]
    hidden: int


def column_tables(findings: Findings) -> Iterator[ColumnTable]:
    """Make a table for each column. Of many slices, it shows those that stand out and then those with most errors."""
    own = ("sensitivity", "specificity") if findings.profile.screening else (findings.profile.quality, "ece")
    wanted = [(findings.baseline, name) for name in own if name != "accuracy"]
    wanted += [(GUARD, "answered"), (GUARD, "answered_error")]
    wanted = [(method, name) for method, name in wanted if findings.estimate(name, method).defined]
    metrics = tuple(("the guard" if method == GUARD else "your model", metric(name)) for method, name in wanted)
    for by, of_column in groupby(enumerate(findings.slices), lambda pair: pair[1].by):
        numbered = list(of_column)
        if len(numbered) > _MOST_ROWS:
            numbered.sort(key=lambda pair: (not pair[1].stands_out, -(cell(pair[1].error[0]) or 0)))
        rows = []
        for number, each in numbered[:_MOST_ROWS]:
            figures = (estimates(findings, number, method).get(name, Estimate(float("nan"))) for method, name in wanted)
            rows.append((each, Estimate(*each.error), tuple(figures)))
        yield ColumnTable(by, metrics, tuple(rows), len(numbered) - len(rows))


def as_json(findings: Findings) -> dict[str, Any]:
    """Give the keys of verdict.json that say where the model fails."""

    def described(each: Slice) -> dict[str, Any]:
        figures = {"error": Estimate(*each.error), "error_elsewhere": each.error_elsewhere}
        return {"by": each.by, "slice": each.name, "count": each.count, "state": each.state} | figures

    noise = findings.label_noise
    return {
        "slices": list(map(described, findings.slices)),
        "weak_slices": list(map(described, findings.weak_slices)),
        "label_errors": noise and {"share": Estimate(*noise.share), "probably_wrong": noise.probably_wrong},
    }
