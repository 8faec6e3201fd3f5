"""The guard's part of a report: its figures, by class and under shift."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from surefoot.core.exhibits import Table, cell
from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.engine.guard_info import GUARD, GuardInfo
from surefoot.report.glossary import metric
from surefoot.report.html import grids
from surefoot.report.html.charts import Axis, Chart, Series
from surefoot.report.html.entries import Entry
from surefoot.report.html.figures import against_strength
from surefoot.report.words import promises

_BY_CLASS = {
    "answered": ("answered", "all"),
    "wrong_of_answered": ("wrong", "answered"),
    "missed": ("wrong", "all"),
    "wrong_when_named": ("misnamed", "named"),
    "set_coverage": ("covered", "all"),
}


@dataclass(frozen=True)
class GuardSection:
    info: GuardInfo
    rules: Sequence[str]
    figures: Sequence[grids.Column]
    unknowns: Sequence[tuple[str, Sequence[grids.Column]]]
    classes: Sequence[Table]
    sweeps: Sequence[tuple[Sweep, Sequence[str], Sequence[Chart]]]


def guard_section(findings: Findings) -> GuardSection | None:
    if (info := findings.guard) is None:
        return None
    entry = Entry("guarded", GUARD, findings, replace(findings.methods[0], name=GUARD), "", "", prominent=True)
    watched = [promise.metric for promise in info.promises if promise.subject]
    names = ["answered", "answered_error", *watched, "set_coverage", "set_size"]
    certified = [promise for promise in info.promises if promise.bound is not None]
    levels = {promise.metric: promise.bound for promise in certified} | {"set_coverage": info.coverage}
    sweeps = []
    for sweep in findings.sweeps:
        charts = [
            _with_level(chart, levels.get(name)) for name in names for chart in against_strength([entry], sweep, [name])
        ]
        sweeps.append((sweep, [promises.bound_under_shift(findings, sweep, promise) for promise in certified], charts))
    unknowns = [(name, grids.columns([entry], ["answered", "unfamiliar"], Condition(name))) for name in findings.ood]
    figures = grids.columns([entry], names)
    return GuardSection(info, list(promises.rules(info)), figures, unknowns, class_tables(findings), sweeps)


def _with_level(chart: Chart, level: float | None) -> Chart:
    if level is None:
        return chart
    entry = replace(chart.series[0].entry, key="level", label="promised", prominent=False)
    line = Series(entry, line=[(chart.x.low, level), (chart.x.high, level)])
    y = Axis.over("", (chart.y.low, chart.y.high, level), percent=True)
    return replace(chart, y=y, series=[*chart.series, line], note=f"dashed: {metric('answered').show(level)}")


def class_tables(findings: Findings) -> list[Table]:
    """One, or none where the guard had nothing to answer."""
    sums = findings.evaluations[GUARD, CLEAN].details if findings.guard else {}
    if "all" not in sums or not sums["all"].any():
        return []
    shares = {name: sums[part] / sums[whole] for name, (part, whole) in _BY_CLASS.items() if part in sums}
    order = shares["missed"].nan_to_num(-1).argsort(descending=True, stable=True)
    figures = torch.stack(list(shares.values()), 1).tolist()
    rows = [(findings.classes[each], *map(cell, figures[each])) for each in order.tolist() if sums["all"][each]]
    explanation = (
        "Of each true class: the share answered, the error among those, and the share accepted but wrong (missed). "
        "Then the error among the accepted answers that name it. A bound on the error holds over all, not by class."
    )
    return [Table("guard_classes", "Class by class", explanation, ("class", *shares), tuple(rows))]
