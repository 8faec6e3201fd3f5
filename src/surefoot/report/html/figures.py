"""Turns a run's evaluations into the charts of its report."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.core.exhibits import Plot
from surefoot.engine.findings import CLEAN, Condition, Sweep
from surefoot.metrics.abstention import accepted, cuts_at
from surefoot.metrics.curves import running_totals
from surefoot.report.abstention import GRID
from surefoot.report.glossary import BY_ORDER, metric
from surefoot.report.html.charts import XY, Axis, Chart, Role, Series
from surefoot.report.html.entries import ListedMethod
from surefoot.report.words.robustness import is_graded
from surefoot.report.words.wording import percent

FEW = 20  # The accuracy of a bin with fewer answers is mostly luck.
_CURVE_COLOURS = 6  # report.css has the classes curve0 to curve5
_ROLES = Role("right", "right"), Role("wrong", "wrong"), Role("unknown", "unknown")
_BINS, _TAIL = 30, 0.01
_TICKS = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.999999)


def _unit(label: str) -> Axis:
    return Axis.over(label, (0, 1), percent=True)


def reliability(entries: Sequence[ListedMethod]) -> list[tuple[Chart, Chart]]:
    """Give each method's reliability diagram, and the histogram of confidence that goes under it."""
    tables = [(entry, entry.detail("reliability")) for entry in entries]
    histograms = [(entry, table[0] / table[0].sum()) for entry, table in tables if table is not None and table[0].any()]
    tallest = Axis.over("Answers", (0, *(float(shares.max()) for _, shares in histograms)), percent=True)
    height = replace(tallest, ticks=(tallest.ticks[0], tallest.ticks[-1]))
    panels = []
    for entry, shares in histograms:
        diagram = overlaid_reliability([entry])
        histogram = Chart("Confidence histogram", diagram.x, height, [Series(entry, bars=_bars(shares.tolist()))])
        note = f"ECE {metric('ece').quote(entry.estimate('ece'))}"
        bare = replace(diagram.x, label="", ticks=())
        panels.append((replace(diagram, title=entry.label, note=note, x=bare), histogram))
    return panels


def overlaid_reliability(entries: Sequence[ListedMethod]) -> Chart:
    """Draw the reliability of several methods in one diagram."""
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


def against_strength(entries: Sequence[ListedMethod], sweep: Sweep, names: Iterable[str]) -> list[Chart]:
    """Give a chart for each metric that was measured under this shift. A score has a line only where it differs."""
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
        paired = ("accuracy", "confidence")
        scaled = [one for each in paired for one in lines.get(each, ())] if name in paired else series
        row = metric(name)
        values = [y for one in scaled for _, *ys in (*one.line, *one.band) for y in ys]
        y = Axis.over("", [0, *values] if row.better == "lower" else values, percent=row.form == "percent")
        charts.append(Chart(row.title, x, y, series, note=row.better and f"{row.better} is better"))
    return [chart for chart in charts if chart.series]


def _along(entry: ListedMethod, name: str, conditions: Sequence[Condition]) -> Series | None:
    found = [(where.strength, estimate) for where in conditions if (estimate := entry.estimate(name, where)).defined]
    points = [(strength, estimate.value) for strength, estimate in found]
    band = [(strength, estimate.low, estimate.high) for strength, estimate in found]
    return Series(entry, line=points, dots=points if len(points) < 8 else (), band=band) if len(found) > 1 else None


def ranking_curves(entries: Sequence[ListedMethod]) -> list[Chart]:
    """Give the risk-coverage, ROC and precision-recall charts. Some do not exist if all answers are right, or wrong."""
    roc, precision, risk = (_curves(entries, CLEAN, plot) for plot in (_rates, _precision_by_recall, _risk_by_coverage))

    def fitted(label: str, series: Sequence[Series], end: float) -> Axis:
        # The first few answers swing widely, and would squeeze the rest of the curve flat.
        return Axis.over(label, [end, *(y for one in series for x, y in one.line if x > 0.05)], percent=True)

    kept, coverage = _unit("Right answers accepted"), _unit("Answers accepted")
    error, right = fitted("Error among accepted", risk, 0), fitted("Right among accepted", precision, 1)
    charts = (
        Chart("Risk and coverage", coverage, error, risk, "lower is better"),
        Chart("Right-vs-wrong ROC", _unit("Wrong answers accepted"), kept, roc, "higher is better", diagonal=True),
        Chart("Right-vs-wrong precision", kept, right, precision, "higher is better"),
    )
    return [chart for chart in charts if chart.series]


def ood_curves(entries: Sequence[ListedMethod], name: str) -> list[Chart]:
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
    entries: Sequence[ListedMethod], condition: Condition, plot: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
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


def plot_chart(plot: Plot) -> Chart:
    """Lay out a chart that a task has described."""
    series = [Series(Role("histogram", "", prominent=False), bars=_bars(plot.bars))] if plot.bars else []
    for number, curve in enumerate(plot.curves):
        role = Role("reference" if curve.is_reference else f"curve{number % _CURVE_COLOURS}", curve.label)
        series.append(Series(role, line=curve.points, dots=curve.points if plot.is_reliability else ()))
    heights = [y for curve in plot.curves for _, y in curve.points]
    y = _unit(plot.y_label) if plot.is_reliability else Axis.over(plot.y_label, heights)
    return Chart(plot.y_label, _unit(plot.x_label), y, series, diagonal=plot.is_reliability)


def _bars(heights: Sequence[float]) -> list[tuple[float, float, float]]:
    """Spread bars evenly from 0 to 1, with a narrow gap between them."""
    width = 1 / len(heights)
    return [((at + 0.06) * width, (at + 0.94) * width, height) for at, height in enumerate(heights) if height]


def unknown_set_charts(entry: ListedMethod, name: str) -> list[Chart]:
    """Give three charts of one method against one unknown set: the corridor, who is flagged, and the scores."""
    pure, unknown = entry.evaluation(CLEAN).details, entry.evaluation(Condition(name)).details
    # The three kinds of answer, each as the rows (rank, count).
    kinds = [pure["levels"][[0, 1]], pure["levels"][[0, 2]], unknown["levels"][[0, 2]]]
    present = {role: kind for role, kind in zip(_ROLES, kinds, strict=True) if kind[1].any()}
    is_matched = "levels_of_confidence" in pure
    return [
        _corridor(entry, name),
        _flagged(present, cuts_at(pure, GRID), entry.findings.terms.threshold, is_matched),
        _histograms(present, unknown["cut"].item(), is_matched),
    ]


def _corridor(entry: ListedMethod, name: str) -> Chart:
    """Draw the remaining accuracy against the remaining error, on the test set and on its mix with unknowns."""
    where = Condition(name)
    levels, unknown = entry.evaluation().details["levels"], entry.evaluation(where).details
    cuts = torch.cat([levels[0], unknown["levels"][0]]).unique().flip(0)
    right, wrong = accepted(levels, cuts)
    mixed = torch.stack([right, wrong + unknown["weight"] * accepted(unknown["levels"], cuts)[1]])
    pure, mix = (_remaining(counts) for counts in (levels[1:], mixed.diff(prepend=mixed.new_zeros(2, 1))))
    level = [pure[-1], (mix[-1][0], pure[-1][1])]

    def marked(condition: Condition) -> list[XY]:
        return [(entry.estimate("rer", condition).value, entry.estimate("rar", condition).value)]

    series = [
        Series(Role("corridor", ""), area=[*pure, *level, *reversed(mix)]),
        Series(Role("pure", "pure test set"), line=pure, dots=marked(CLEAN)),
        Series(Role("mixed", "mix"), line=mix, dots=marked(where)),
    ]
    x = Axis.over("Remaining error (RER)", (0, mix[-1][0]), percent=True)
    y = Axis.over("Remaining accuracy (RAR)", (0, pure[-1][1]), percent=True)
    return Chart("Corridor", x, y, series, metric("corridor").quote(entry.estimate("corridor", where)))


def _remaining(counts: Tensor) -> list[XY]:
    rar, rer = (running_totals(counts[0], counts[1]) / counts.sum()).tolist()
    return [(0, 0), *zip(rer, rar, strict=True)]


def _reaching(kind: Tensor, cuts: Tensor) -> Tensor:
    """Give the share of one kind's answers that lie at or above each cut."""
    return accepted(kind, cuts)[0] / kind[1].sum()


def _flagged(kinds: dict[Role, Tensor], cuts: Tensor, threshold: float, is_matched: bool) -> Chart:
    series = [
        Series(role, line=list(zip(GRID, (1 - _reaching(kind, cuts)).tolist(), strict=True)))
        for role, kind in kinds.items()
    ]
    x = Axis.over("Threshold, matched to confidence" if is_matched else "Threshold", (0, 1))
    return Chart("Who is flagged", x, Axis.over("Marked uncertain", (0, 1), percent=True), series, upright=threshold)


def _histograms(kinds: dict[Role, Tensor], cut: float, is_matched: bool) -> Chart:
    """Draw a histogram of the scores for each kind of answer. The outer bins include the tails."""
    ends = [
        kind[0, torch.searchsorted(kind[1].cumsum(0), kind[1].sum() * share)].item()
        for kind in kinds.values()
        for share in (_TAIL, 1 - _TAIL)
    ]
    x = Axis.over("Score", ends) if is_matched else _odds_axis(min(*ends, cut), max(*ends, cut))
    edges = torch.linspace(x.low, x.high, _BINS + 1, dtype=torch.float64)
    series, tallest = [], 0.0
    for role, kind in kinds.items():
        shares = (-_reaching(kind, edges[1:-1]).diff(prepend=edges.new_ones(1), append=edges.new_zeros(1))).tolist()
        steps = [(edges[at + side].item(), share) for at, share in enumerate(shares) for side in (0, 1)]
        series.append(Series(role, line=steps, area=[(x.low, 0), *steps, (x.high, 0)]))
        tallest = max(tallest, *shares)
    y = Axis.over("Share of each kind", (0, tallest), percent=True)
    return Chart("Scores", x, y, series, upright=cut if x.low <= cut <= x.high else None)


def _odds_axis(low: float, high: float) -> Axis:
    """Make an axis that is linear in log-odds, which spreads out the answers that crowd near 100%."""
    low, high = min(max(low, -10), 0) - 0.2, max(min(high, 20), 2.2) + 0.2
    ticks: list[tuple[float, str]] = []
    for chance in _TICKS:
        place = math.log(chance / (1 - chance))
        if low <= place <= high and (not ticks or place - ticks[-1][0] > (high - low) / 6):
            ticks.append((place, percent(chance)))
    return Axis("Confidence", low, high, tuple(ticks))
