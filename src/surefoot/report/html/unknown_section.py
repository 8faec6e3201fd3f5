"""The report's section on unknown inputs: a block for each set."""

from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.core.exhibits import Gallery
from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.report import variants
from surefoot.report.abstention import UnknownClass, class_rows
from surefoot.report.comparisons import by_ood_auroc
from surefoot.report.html import figures, grids, unknown_charts
from surefoot.report.html.charts import Chart
from surefoot.report.html.entries import Entry
from surefoot.report.words.unknowns import flagging

_HEADLINE = ("ood_auroc", "ood_fpr95", "fp_per_image", "rar", "rer", "rar_at_rer", "corridor")
_MOST_CLASSES = 10

ClassShares = tuple[UnknownClass, list[Estimate]]  # the first method's row, and the share that each shown one accepts


@dataclass(frozen=True)
class MethodCharts:
    entry: Entry
    words: str
    charts: list[Chart]


@dataclass(frozen=True)
class Block:
    name: str
    entries: list[Entry]  # the best at telling unknowns first
    columns: list[grids.Column]
    others: list[grids.Column]
    shown: list[MethodCharts]  # the baseline, the best in one pass, and the best gate
    more: list[MethodCharts]
    roc: list[Chart]
    classes: list[ClassShares]
    gallery: Gallery | None


def blocks(findings: Findings, entries: Sequence[Entry]) -> list[Block]:
    return [block for name in findings.ood if (block := _block(findings, entries, name)).columns]


def _block(findings: Findings, entries: Sequence[Entry], name: str) -> Block:
    where = Condition(name)
    ranked = sorted(
        entries, key=lambda entry: -found.value if (found := entry.estimate("ood_auroc", where)).defined else 0
    )
    best_first = list(by_ood_auroc(findings))
    gated = [each for each in best_first if variants.is_gated(each)]
    leading = {entries[0].label, *best_first[:1], *gated[:1]}
    charted = [
        MethodCharts(entry, flagging(findings, name, entry.label), unknown_charts.charts(entry, name))
        for entry in entries
        if not entry.sidelined and entry.detail("levels", where) is not None
    ]
    shown = [each for each in charted if each.entry.label in leading]
    return Block(
        name,
        ranked,
        grids.columns(ranked, _HEADLINE, where),
        grids.columns(ranked, (each for each in grids.measured(ranked, where) if each not in _HEADLINE), where),
        shown,
        [each for each in charted if each.entry.label not in leading],
        figures.ood_curves(entries, name),
        _classes(findings, name, [each.entry.label for each in shown])[:_MOST_CLASSES],
        findings.fooled.get(name),
    )


def _classes(findings: Findings, name: str, methods: list[str]) -> list[ClassShares]:
    if not methods:
        return []
    by_method = [{row.name: row for row in class_rows(findings, method, name)} for method in methods]
    side_by_side = ([rows[kind] for rows in by_method] for kind in by_method[0])
    return [(rows[0], [Estimate(row.accepted, row.low, row.high) for row in rows]) for rows in side_by_side]
