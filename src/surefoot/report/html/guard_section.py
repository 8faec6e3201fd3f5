"""The guard's part of a report: its figures, by class and under shift."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from surefoot.core.exhibits import Table
from surefoot.engine.findings import Condition, Findings, Sweep
from surefoot.guard.info import GUARD, GuardInfo
from surefoot.report import guard_classes
from surefoot.report.glossary import SHARE
from surefoot.report.html import grids
from surefoot.report.html.charts import Axis, Chart, Series
from surefoot.report.html.entries import Entry
from surefoot.report.html.figures import against_strength
from surefoot.report.words.guard import rules
from surefoot.report.words.promises import bound_under_shift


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
    names = ["images_answered", "answered_dice", "answered", "answered_error", *watched, "set_coverage", "set_size"]
    certified = [promise for promise in info.promises if promise.bound is not None]
    levels = {promise.metric: promise.bound for promise in certified} | {"set_coverage": info.coverage}
    sweeps = []
    for sweep in findings.sweeps:
        charts = [
            _with_level(chart, levels.get(name)) for name in names for chart in against_strength([entry], sweep, [name])
        ]
        sweeps.append((sweep, [bound_under_shift(findings, sweep, promise) for promise in certified], charts))
    unknowns = [(name, grids.columns([entry], ["answered", "unfamiliar"], Condition(name))) for name in findings.ood]
    figures = grids.columns([entry], names)
    said = list(rules(info))
    if (least := entry.estimate("min_expected_dice")).defined:
        whole = f"An image is accepted as a whole where its expected Dice is at least {least.value:.2g}."
        said.insert(0, f"{whole} Below, and in the share answered and its error, an answer is one of its {info.units}.")
    return GuardSection(info, said, figures, unknowns, guard_classes.tables(findings), sweeps)


def _with_level(chart: Chart, level: float | None) -> Chart:
    if level is None:
        return chart
    entry = replace(chart.series[0].entry, key="level", label="promised", prominent=False)
    line = Series(entry, line=[(chart.x.low, level), (chart.x.high, level)])
    y = Axis.over("", (chart.y.low, chart.y.high, level), percent=True)
    return replace(chart, y=y, series=[*chart.series, line], note=f"dashed: {SHARE.show(level)}")
