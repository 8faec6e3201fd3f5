"""One method against one unknown set: the corridor, who is flagged, and the histograms of its score."""

import math

import torch
from torch import Tensor

from surefoot.engine.findings import CLEAN, Condition
from surefoot.metrics.abstention import accepted, cuts_at
from surefoot.metrics.curves import running_totals
from surefoot.report.abstention import GRID
from surefoot.report.glossary import metric
from surefoot.report.html.charts import XY, Axis, Chart, Role, Series
from surefoot.report.html.entries import Entry
from surefoot.report.words.wording import percent

_ROLES = Role("right", "right"), Role("wrong", "wrong"), Role("unknown", "unknown")
_BINS, _TAIL = 30, 0.01
_TICKS = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.999999)


def charts(entry: Entry, name: str) -> list[Chart]:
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


def _corridor(entry: Entry, name: str) -> Chart:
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
    """The share of a kind's answers at or above each cut."""
    return accepted(kind, cuts)[0] / kind[1].sum()


def _flagged(kinds: dict[Role, Tensor], cuts: Tensor, threshold: float, is_matched: bool) -> Chart:
    series = [
        Series(role, line=list(zip(GRID, (1 - _reaching(kind, cuts)).tolist(), strict=True)))
        for role, kind in kinds.items()
    ]
    x = Axis.over("Threshold, matched to confidence" if is_matched else "Threshold", (0, 1))
    return Chart("Who is flagged", x, Axis.over("Marked uncertain", (0, 1), percent=True), series, upright=threshold)


def _histograms(kinds: dict[Role, Tensor], cut: float, is_matched: bool) -> Chart:
    """The outer bins take in the tails."""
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
    """Linear in log-odds, which spreads out the answers that crowd near 100%."""
    low, high = min(max(low, -10), 0) - 0.2, max(min(high, 20), 2.2) + 0.2
    ticks: list[tuple[float, str]] = []
    for chance in _TICKS:
        place = math.log(chance / (1 - chance))
        if low <= place <= high and (not ticks or place - ticks[-1][0] > (high - low) / 6):
            ticks.append((place, percent(chance)))
    return Axis("Confidence", low, high, tuple(ticks))
