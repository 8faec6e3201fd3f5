"""The charts of a report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.findings import CLEAN, Condition, Sweep
from surefoot.report.glossary import BY_ORDER, metric
from surefoot.report.html.charts import Axis, Chart, Series
from surefoot.report.html.entries import Entry
from surefoot.report.words.shifts import is_graded

FEW = 20  # answers in a bin, below which its accuracy is mostly luck


def _unit(label: str) -> Axis:
    return Axis.over(label, (0, 1), percent=True)


def reliability(entries: Sequence[Entry]) -> list[tuple[Chart, Chart]]:
    """For each entry its reliability diagram, and the histogram of confidence that goes under it."""
    tables = [(entry, entry.detail("reliability")) for entry in entries]
    histograms = [(entry, table[0] / table[0].sum()) for entry, table in tables if table is not None and table[0].any()]
    tallest = Axis.over("Answers", (0, *(float(shares.max()) for _, shares in histograms)), percent=True)
    height = replace(tallest, ticks=(tallest.ticks[0], tallest.ticks[-1]))
    panels = []
    for entry, shares in histograms:
        diagram, width = overlaid_reliability([entry]), 1 / len(shares)
        bars = [((at + 0.06) * width, (at + 0.94) * width, share) for at, share in enumerate(shares.tolist()) if share]
        histogram = Chart("Confidence histogram", diagram.x, height, [Series(entry, bars=bars)])
        note = f"ECE {metric('ece').quote(entry.estimate('ece'))}"
        bare = replace(diagram.x, label="", ticks=())
        panels.append((replace(diagram, title=entry.label, note=note, x=bare), histogram))
    return panels


def overlaid_reliability(entries: Sequence[Entry]) -> Chart:
    series = []
    for entry in entries:
        if (table := entry.detail("reliability")) is None:
            continue
        bins, enough = table.T.tolist(), min(FEW, float(table[0].max()))
        solid = [(confidence, accuracy) for count, confidence, accuracy, *_ in bins if count >= enough]
        faint = [(confidence, accuracy) for count, confidence, accuracy, *_ in bins if count < enough]
        spans = [(confidence, low, high) for count, confidence, _, low, high in bins if count >= enough]
        series.append(Series(entry, line=solid, dots=solid, faint_dots=faint, whiskers=spans))
    remarks = ((0.24, 0.88, "underconfident"), (0.78, 0.07, "overconfident"))
    return Chart("Reliability", _unit("Confidence"), _unit("Accuracy"), series, diagonal=True, remarks=remarks)


def against_strength(entries: Sequence[Entry], sweep: Sweep, names: Iterable[str]) -> list[Chart]:
    """A chart for each metric that was measured under this shift. A score has a line only where it differs."""
    conditions = [CLEAN, *sweep.conditions]
    label = sweep.unit[:1].upper() + sweep.unit[1:]
    if is_graded(sweep):
        x = Axis.over(label, (0, *sweep.strengths))
    else:
        x = Axis("", -0.25, 1.25, ((0, "clean"), (1, "shifted")))
    drawn = {name: [entry for entry in entries if name in BY_ORDER or not entry.rescored] for name in names}
    lines = {name: [one for entry in drawn[name] if (one := _along(entry, name, conditions))] for name in drawn}
    charts = []
    for name, series in lines.items():
        # These two are read against each other, so they share a scale.
        twins = ("accuracy", "confidence")
        scaled = [one for twin in twins for one in lines.get(twin, ())] if name in twins else series
        row = metric(name)
        values = [y for one in scaled for _, *ys in (*one.line, *one.band) for y in ys]
        y = Axis.over("", [0, *values] if row.better == "lower" else values, percent=row.form == "percent")
        charts.append(Chart(row.title, x, y, series, note=row.better and f"{row.better} is better"))
    return [chart for chart in charts if chart.series]


def _along(entry: Entry, name: str, conditions: Sequence[Condition]) -> Series | None:
    found = [(where.strength, estimate) for where in conditions if (estimate := entry.estimate(name, where)).defined]
    points = [(strength, estimate.value) for strength, estimate in found]
    band = [(strength, estimate.low, estimate.high) for strength, estimate in found]
    return Series(entry, line=points, dots=points if len(points) < 8 else (), band=band) if len(found) > 1 else None


def ranking_curves(entries: Sequence[Entry]) -> list[Chart]:
    """ROC, precision-recall and risk-coverage, where they exist: a set may be all right or all wrong."""
    roc, precision, risk = (_curves(entries, CLEAN, plot) for plot in (_rates, _precision_by_recall, _risk_by_coverage))

    def fitted(label: str, series: Sequence[Series], end: float) -> Axis:
        # The first few answers swing widely, and would squeeze the rest of the curve flat.
        return Axis.over(label, [end, *(y for one in series for x, y in one.line if x > 0.05)], percent=True)

    kept, coverage = _unit("Right answers accepted"), _unit("Answers accepted")
    error, right = fitted("Error among accepted", risk, 0), fitted("Right among accepted", precision, 1)
    charts = (
        Chart("Risk and coverage", coverage, error, risk, "lower is better"),
        Chart("ROC", _unit("Wrong answers accepted"), kept, roc, "higher is better", diagonal=True),
        Chart("Precision and recall", kept, right, precision, "higher is better"),
    )
    return [chart for chart in charts if chart.series]


def ood_curves(entries: Sequence[Entry], name: str) -> list[Chart]:
    series = _curves(entries, Condition(name), _rates)
    x, y = _unit("Unfamiliar inputs accepted"), _unit("Familiar inputs accepted")
    return [Chart("ROC", x, y, series, "higher is better", diagonal=True)] if series else []


def _rates(positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    return negatives / negatives[-1], positives / positives[-1]


def _precision_by_recall(right: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    return right / right[-1], right / (right + wrong)


def _risk_by_coverage(right: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    accepted = right + wrong
    return accepted / accepted[-1], wrong / accepted


def _curves(
    entries: Sequence[Entry], condition: Condition, plot: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> list[Series]:
    series = []
    for entry in entries:
        if (totals := entry.detail("curve", condition)) is None:
            continue
        # Just above the highest threshold nothing is accepted yet, at the error rate of the first answers.
        xs, ys = plot(*torch.cat([totals[:, :1] * 1e-9, totals], dim=1))
        if (xs + ys).isfinite().all():
            series.append(Series(entry, line=list(zip(xs.tolist(), ys.tolist(), strict=True))))
    return series
