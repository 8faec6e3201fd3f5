"""Gathers what the templates show in the sections on the classes, the guard and unknown inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from surefoot.core.exhibits import Gallery, Table
from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings, Sweep
from surefoot.guard.info import GUARD, GuardInfo
from surefoot.report import comparisons, guard_classes
from surefoot.report.abstention import UnknownClass, class_rows
from surefoot.report.assessment.classes import ClassResult, member_units
from surefoot.report.assessment.fitness import Fitness
from surefoot.report.comparisons import by_ood_auroc
from surefoot.report.glossary import SHARE
from surefoot.report.html import figures, grids
from surefoot.report.html.charts import Axis, Chart, Series
from surefoot.report.html.entries import ListedMethod
from surefoot.report.words.guard import bound_under_shift, effects, measured_on, rules
from surefoot.report.words.robustness import flagging
from surefoot.report.words.thresholds import ThresholdTable, threshold_table
from surefoot.report.words.verdict import Verdict
from surefoot.report.words.wording import Point

_MOST_ROWS = 20
_HEADLINE = ("ood_auroc", "ood_fpr95", "fp_per_image", "rar", "rer", "rar_at_rer", "corridor")
_MOST_CLASSES = 10

ClassShares = tuple[UnknownClass, list[Estimate]]  # the first method's row, and the share that each shown one accepts


@dataclass(frozen=True)
class ClassRow:
    result: ClassResult
    answered: float  # by the guard
    wrong_of_answered: float


@dataclass(frozen=True)
class ClassSection:
    """The table of classes that follows the verdict."""

    units: str
    rows: list[ClassRow]  # the lowest recall first
    hidden: int  # further classes, which are only in the CSV file
    marks: dict[str, str]  # the words that stand beside a class's name in every table
    remark: str  # why the guard's columns may differ from the model's


def class_section(findings: Findings, fitness: Fitness) -> ClassSection:
    guarded = {row["class"]: row for table in guard_classes.tables(findings) for row in table.records()}

    def row(result: ClassResult) -> ClassRow:
        cells = (guarded.get(result.name, {}).get(column) for column in ("answered", "wrong_of_answered"))
        return ClassRow(result, *(math.nan if cell is None else cell for cell in cells))

    remark = measured_on(findings, findings.guard) if findings.guard else ""
    marks = {each.name: "almost never found" if each.recall.value else "never found" for each in fitness.never_found}
    shown = [each for place, each in enumerate(fitness.classes) if place < _MOST_ROWS or each.name in marks]
    return ClassSection(member_units(findings), list(map(row, shown)), len(fitness.classes) - len(shown), marks, remark)


@dataclass(frozen=True)
class GuardSection:
    """The guard's rules and figures, by class and under shift."""

    info: GuardInfo
    rules: Sequence[str]
    effects: Sequence[Point]  # what it gains and costs, if the verdict does not say
    thresholds: ThresholdTable | None  # if the verdict does not show them
    figures: Sequence[grids.Column]
    unknowns: Sequence[tuple[str, Sequence[grids.Column]]]
    classes: Sequence[Table]
    sweeps: Sequence[tuple[Sweep, Sequence[str], Sequence[Chart]]]


def guard_section(findings: Findings, verdict: Verdict) -> GuardSection | None:
    if (info := findings.guard) is None:
        return None
    entry = ListedMethod("guarded", GUARD, findings, replace(findings.methods[0], name=GUARD), "", "", prominent=True)
    limited = [promise.metric for promise in info.promises if promise.subject]
    whole = ["images_answered", "image_error", "answered_dice"]
    names = [
        *whole,
        "answered",
        "answered_error",
        "images_referred",
        "missed",
        *limited,
        "set_coverage",
        "set_size",
        "margin_coverage",
    ]
    certified = [promise for promise in info.promises if promise.bound is not None]
    levels = {promise.metric: promise.bound for promise in certified} | dict.fromkeys(
        ("set_coverage", "margin_coverage"), info.coverage
    )
    sweeps = []
    for sweep in findings.sweeps:
        charts = [
            _with_level(chart, levels.get(name))
            for name in names
            for chart in figures.against_strength([entry], sweep, [name])
        ]
        sweeps.append((sweep, [bound_under_shift(findings, sweep, promise) for promise in certified], charts))
    stopped = ["images_answered", "images_unfamiliar", "answered", "unfamiliar"]
    unknowns = [(name, grids.columns([entry], stopped, Condition(name))) for name in findings.ood]
    columns = grids.columns([entry], names)
    told, table = [], None
    options, action = verdict.assessment.thresholds, verdict.assessment.action
    is_used = action is not None and action.kind == "use_guard"
    # A model that only ever gives the commonest answer has a low error at any threshold, which would mislead.
    if options and (is_used or not verdict.assessment.fitness.is_useless):
        told = [] if is_used else effects(findings, info, options)
        table = None if verdict.thresholds else threshold_table(findings, options)
    by_class = guard_classes.tables(findings)
    return GuardSection(info, list(rules(findings, info)), told, table, columns, unknowns, by_class, sweeps)


def _with_level(chart: Chart, level: float | None) -> Chart:
    """Add a dashed line at the level that was promised."""
    if level is None:
        return chart
    entry = replace(chart.series[0].entry, key="level", label="promised", prominent=False)
    line = Series(entry, line=[(chart.x.low, level), (chart.x.high, level)])
    y = Axis.over("", (chart.y.low, chart.y.high, level), percent=True)
    return replace(chart, y=y, series=[*chart.series, line], note=f"dashed: {SHARE.show(level)}")


@dataclass(frozen=True)
class MethodCharts:
    entry: ListedMethod
    words: str
    charts: list[Chart]


@dataclass(frozen=True)
class UnknownSection:
    """How every method does against one unknown set."""

    name: str
    entries: list[ListedMethod]  # the best at telling unknowns first
    columns: list[grids.Column]
    others: list[grids.Column]
    shown: list[MethodCharts]  # the baseline, the best in one pass, and the best gate
    more: list[MethodCharts]
    roc: list[Chart]
    classes: list[ClassShares]
    gallery: Gallery | None


def unknown_sections(findings: Findings, entries: Sequence[ListedMethod]) -> list[UnknownSection]:
    return [block for name in findings.ood if (block := _unknown_section(findings, entries, name)).columns]


def _unknown_section(findings: Findings, entries: Sequence[ListedMethod], name: str) -> UnknownSection:
    where = Condition(name)
    ranked = sorted(
        entries, key=lambda entry: -found.value if (found := entry.estimate("ood_auroc", where)).defined else 0
    )
    best_first = list(by_ood_auroc(findings))
    gated = [each for each in best_first if comparisons.is_gated(each)]
    leading = {entries[0].label, *best_first[:1], *gated[:1]}
    charted = [
        MethodCharts(entry, flagging(findings, name, entry.label), figures.unknown_set_charts(entry, name))
        for entry in entries
        if not entry.sidelined and entry.detail("levels", where) is not None
    ]
    shown = [each for each in charted if each.entry.label in leading]
    return UnknownSection(
        name,
        ranked,
        grids.columns(ranked, _HEADLINE, where),
        grids.columns(ranked, (each for each in grids.measured(ranked, where) if each not in _HEADLINE), where),
        shown,
        [each for each in charted if each.entry.label not in leading],
        figures.ood_curves(entries, name),
        _unknown_classes(findings, name, [each.entry.label for each in shown])[:_MOST_CLASSES],
        findings.fooled.get(name),
    )


def _unknown_classes(findings: Findings, name: str, methods: list[str]) -> list[ClassShares]:
    if not methods:
        return []
    by_method = [{row.name: row for row in class_rows(findings, method, name)} for method in methods]
    side_by_side = ([rows[kind] for rows in by_method] for kind in by_method[0])
    return [(rows[0], [Estimate(row.accepted, row.low, row.high) for row in rows]) for rows in side_by_side]
