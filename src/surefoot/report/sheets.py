"""Writes findings as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from surefoot.core.exhibits import Table
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.guard.info import GUARD
from surefoot.report import abstention, guard_classes, slices
from surefoot.report.assessment import screening
from surefoot.report.glossary import in_order

_COLUMNS = ("method", "dataset", "shift", "strength", "metric", "value", "low", "high")


def csv_files(findings: Findings) -> dict[str, str]:
    """Give the text of every CSV file of a run, by the file's name."""
    tables = (
        *findings.tables,
        *abstention.tables(findings),
        *guard_classes.tables(findings),
        *slices.tables(findings),
        *screening.tables(findings),
    )
    return {"metrics.csv": metrics_csv(findings)} | {f"{table.name}.csv": table_csv(table) for table in tables}


def metric_rows(findings: Findings) -> list[dict[str, Any]]:
    """Give a row for each method, condition (clean, shifted or unknown) and metric. An undefined figure is None."""

    def place(condition: Condition) -> tuple[bool, bool, Condition]:
        return condition.dataset != CLEAN.dataset, condition != CLEAN, condition

    rows = []
    for method in [*(each.name for each in findings.methods), GUARD]:
        for condition in sorted((where for name, where in findings.evaluations if name == method), key=place):
            metrics = findings.evaluations[method, condition].metrics
            for name in in_order(set(metrics)):
                estimate = metrics[name]
                figures = [None if math.isnan(x) else x for x in (estimate.value, estimate.low, estimate.high)]
                rows.append(dict(zip(_COLUMNS, (method, *condition, name, *figures), strict=True)))
    return rows


def metrics_csv(findings: Findings) -> str:
    return _csv([_COLUMNS, *(list(row.values()) for row in metric_rows(findings))])


def table_csv(table: Table) -> str:
    return _csv([table.columns, *table.rows])


def _csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([csv_cell(value) for value in row] for row in rows)
    return text.getvalue()


def csv_cell(value: str | float | None) -> str | float | None:
    """Format a value for a CSV file that a spreadsheet can safely open."""
    if isinstance(value, str):
        # A spreadsheet would run such text as a formula, and would start a new row at a bare carriage return.
        quote = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
        return quote + value.replace("\r", " ")
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:z.10g}"
    return value
