"""Measures how well confidence, or a score, separates familiar inputs from out-of-distribution ones."""

import torch
from torch import Tensor

from surefoot.core.metric import Evaluation, MetricInfo, Resampling
from surefoot.metrics import curves
from surefoot.metrics.intervals import at_a_quantile, in_unit_range, recentred
from surefoot.metrics.ranking import Ranked, Ranking
from surefoot.metrics.registry import describe

describe(
    "ood",
    MetricInfo(
        "ood_auroc", "OoD AUROC", "higher", "decimal", "How often a familiar input is surer than an unfamiliar one."
    ),
    MetricInfo("ood_aupr_in", "AUPR in", "higher", "decimal", "The average precision of picking familiar inputs."),
    MetricInfo("ood_aupr_out", "AUPR out", "higher", "decimal", "The average precision of picking unfamiliar inputs."),
    MetricInfo("ood_fpr95", "FPR95", "lower", "percent", "Unfamiliar inputs accepted when 95% of familiar ones are."),
)


def _aupr_out(familiar: Tensor, unfamiliar: Tensor) -> Tensor:
    return curves.average_precision(unfamiliar.flip(-1), familiar.flip(-1))


OOD_AREAS = {
    "ood_auroc": curves.auroc,
    "ood_aupr_in": curves.average_precision,
    "ood_aupr_out": _aupr_out,
    "ood_fpr95": curves.false_positive_rate,
}


def separation(
    inside: Evaluation, inside_draws: Resampling, outside: Evaluation, outside_draws: Resampling
) -> Evaluation:
    """Compute the `ood_` metrics from the ranks of two sets. Familiar inputs are the positives.

    Each set has its own bootstrap. The detail `curve` counts the familiar and the unfamiliar inputs that are accepted
    as the threshold falls.
    """
    own = {name: estimate for name, estimate in outside.metrics.items() if name not in Ranking.metrics}
    if "ranks" not in inside.details or "ranks" not in outside.details:
        return Evaluation(own)
    offset = inside_draws.weights.shape[1]
    sides = Ranked.of(inside.details), Ranked.of(outside.details)
    ranked = _joined(*sides, offset)
    rows = min(len(inside_draws.weights), len(outside_draws.weights))
    weights = torch.cat([inside_draws.weights[:rows], outside_draws.weights[:rows]], dim=1)
    both = Resampling(weights, min(inside_draws.groups, outside_draws.groups))
    _, familiar, unfamiliar = ranked.levels
    coarse = [each.double() for each in ranked.resampled(both, 1024)]
    known, unknown = (
        each.effective_sizes(draws).answers for each, draws in zip(sides, (inside_draws, outside_draws), strict=True)
    )
    metrics = {
        name: in_unit_range(recentred(area(familiar, unfamiliar), area(*coarse)), both, known.minimum(unknown))
        for name, area in OOD_AREAS.items()
    }

    def false_positive_rate(lost: float) -> Tensor:
        return curves.false_positive_rate(familiar, unfamiliar, 1 - lost) if lost >= 0 else torch.ones(())

    metrics["ood_fpr95"] = at_a_quantile(false_positive_rate, 0.05, known, metrics["ood_fpr95"])
    return Evaluation(metrics | own, {"curve": curves.running_totals(familiar, unfamiliar)})


def _joined(inside: Ranked, outside: Ranked, block_offset: int) -> Ranked:
    fine = _pooled(inside.fine, outside.fine, block_offset)
    return Ranked(
        fine, fine if inside.blocked is inside.fine else _pooled(inside.blocked, outside.blocked, block_offset)
    )


def _pooled(inside: Tensor, outside: Tensor, block_offset: int) -> Tensor:
    pooled = torch.cat([inside, outside], dim=1)
    pooled[1] = torch.arange(pooled.shape[1]) < inside.shape[1]
    pooled[3, inside.shape[1] :] += block_offset
    return pooled
