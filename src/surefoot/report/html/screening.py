"""Gathers the section on the positive class: its figures, its four charts and its operating points."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, MetricInfo
from surefoot.engine.findings import Findings
from surefoot.metrics.screening import POINT_FIGURES
from surefoot.report.assessment.screening import ScreeningResult, screening_result
from surefoot.report.glossary import metric
from surefoot.report.html.charts import XY, Axis, Chart, Role, Series
from surefoot.report.html.figures import FEW
from surefoot.report.words.screening import cost_rule

_COLUMNS = (*POINT_FIGURES, "class_auroc", "class_aupr", "positive_ece", "cost")
_MODEL, _GUARD = Role("curve0", "your model"), Role("curve1", "the guard")

Drawn = Sequence[tuple[Role, Evaluation]]


@dataclass(frozen=True)
class ScreeningSection:
    """What the template shows."""

    result: ScreeningResult
    rule: str  # how costs set the guard's thresholds, if they do
    columns: list[MetricInfo]
    rows: list[tuple[Role, list[Estimate]]]
    decisions: list[tuple[str, list[Estimate]]]  # of the positives and of the others: the guard's "no", "refer", "yes"
    charts: list[Chart]


def screening_section(findings: Findings) -> ScreeningSection | None:
    if (result := screening_result(findings)) is None:
        return None
    drawn = [(role, each) for role, each in ((_MODEL, result.model), (_GUARD, result.guard)) if "ppv" in each.metrics]
    names = [name for name in _COLUMNS if all(name in each.metrics for _, each in drawn)]
    decisions = []
    if (shares := result.guard.details.get("screening_shares")) is not None:
        negatives, positives = ([Estimate(*each) for each in side] for side in shares.permute(1, 2, 0).tolist())
        decisions = [(f"“{result.name}”", positives), ("The others", negatives)]
    curved = [(role, each) for role, each in drawn if "positive_curve" in each.details]
    return ScreeningSection(
        result,
        cost_rule(result),
        list(map(metric, names)),
        [(role, [each.metrics[name] for name in names]) for role, each in drawn],
        decisions,
        [chart(result, curved) for chart in (_roc, _precision, _reliability, _net_benefit)] if curved else [],
    )


def _unit(label: str) -> Axis:
    return Axis.over(label, (0, 1), percent=True)


def _points(xs: Tensor, ys: Tensor) -> list[XY]:
    return list(zip(xs.tolist(), ys.tolist(), strict=True))


def _rates(evaluation: Evaluation) -> Tensor:
    """Return the true and the false positive rates as the threshold falls, from where nothing is flagged yet."""
    totals = evaluation.details["positive_curve"]
    return torch.cat([totals[:, :1] * 1e-9, totals], dim=1) / totals[:, -1:]


def _roc(result: ScreeningResult, drawn: Drawn) -> Chart:
    figures = result.model.metrics
    found, alarms = _rates(result.model)
    own = 1 - figures["specificity"].value, figures["sensitivity"].value
    read = [
        (each.level, each.figures["sensitivity"]) for each in result.operating_points if each.fixed == "specificity"
    ]
    spans = [(1 - level, each.low, each.high) for level, each in read]
    series = [Series(_MODEL, line=_points(alarms, found), dots=[own], whiskers=spans)]
    if "screening_shares" in result.guard.details:
        # A guard has two thresholds: where its "yes" begins, and where its "no" ends.
        (false_no, _, false_yes), (missed, _, true_yes) = result.guard.details["screening_shares"][0].tolist()
        series.append(Series(_GUARD, dots=[(false_yes, true_yes), (1 - false_no, 1 - missed)]))
    note = f"area {metric('class_auroc').show(figures['class_auroc'].value)}"
    return Chart(f"ROC of “{result.name}”", _unit("1 − specificity"), _unit("Sensitivity"), series, note, diagonal=True)


def _precision(result: ScreeningResult, drawn: Drawn) -> Chart:
    figures, prevalence = result.model.metrics, result.prevalence
    found, alarms = _rates(result.model)
    precision = prevalence * found / (prevalence * found + (1 - prevalence) * alarms)
    series = [
        Series(_MODEL, line=_points(found, precision), dots=[(figures["sensitivity"].value, figures["ppv"].value)]),
        Series(Role("reference", "guessing"), line=[(0, prevalence), (1, prevalence)]),
    ]
    note = f"area {metric('class_aupr').show(figures['class_aupr'].value)}"
    return Chart("Precision and recall", _unit("Sensitivity (recall)"), _unit("PPV (precision)"), series, note)


def _reliability(result: ScreeningResult, drawn: Drawn) -> Chart:
    series = []
    for role, evaluation in drawn:
        bins = evaluation.details["positive_reliability"]
        solid, faint = bins[1:, bins[0] >= FEW], bins[1:, bins[0] < FEW]
        points, spans = _points(solid[0], solid[1]), [(x, low, high) for x, _, low, high in solid.T.tolist()]
        series.append(Series(role, line=points, dots=points, faint_dots=_points(faint[0], faint[1]), whiskers=spans))
    x, y = _unit(f"Stated chance of “{result.name}”"), _unit(f"Really “{result.name}”")
    return Chart("Calibration", x, y, series, "the diagonal is honest", diagonal=True)


def _net_benefit(result: ScreeningResult, drawn: Drawn) -> Chart:
    prevalence, series = result.prevalence, []
    for role, evaluation in drawn:
        thresholds, values, lows, highs = evaluation.details["net_benefit"]
        band = list(zip(thresholds.tolist(), lows.tolist(), highs.tolist(), strict=True))
        series.append(Series(role, line=_points(thresholds, values), band=band))
    y = Axis.over("Net benefit", (-prevalence / 5, prevalence), percent=True)
    # Acting on every image breaks even at the prevalence, and is drawn until it leaves the chart.
    until = torch.linspace(0, (prevalence - y.low) / (1 - y.low), 20)
    series += [
        Series(Role("reference", "act on all"), line=_points(until, (prevalence - until) / (1 - until))),
        Series(Role("curve2", "act on none", prominent=False), line=[(0, 0), (1, 0)]),
    ]
    upright = result.terms.costs.break_even if result.terms.costs else None
    return Chart("Decision curve", _unit("Chance from which you act"), y, series, "higher is better", upright=upright)
