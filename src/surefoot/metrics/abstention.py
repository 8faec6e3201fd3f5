"""Selective prediction: what remains when a model answers only above a threshold (Schwaiger et al. 2021).

An answer is certain or uncertain, and true or false, which gives the four counts CT, CF, UT and UF. An answer on an
unknown input is always false. The pure set is the test set alone, and a mix adds the inputs of an unknown set to it.
Everything is computed from the ranks that a `Ranking` stored, so other settings need no new pass over the images.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.metric import Estimate, Evaluation, MetricInfo, Resampling
from surefoot.metrics import curves
from surefoot.metrics.intervals import at_a_quantile, combined, in_unit_range, proportion, recentred
from surefoot.metrics.ranking import Ranked, weighted_alike
from surefoot.metrics.registry import describe

COUNTS = ("ct", "cf", "ut", "uf")
_BANDS = 256
_ROUNDING = 1e-5  # allows for float32's error in a log-odds, so that a confidence of 0.9 meets a threshold of 0.9
_CERTAINTY = 36.0  # the log-odds at which a double rounds to 1

Details = Mapping[str, Tensor]
Thresholds = float | Sequence[float] | Tensor

describe(
    "abstention",
    MetricInfo("ct", "CT", "higher", "count", "Certain and true: right answers that the threshold accepts."),
    MetricInfo("cf", "CF", "lower", "count", "Certain and false: mistakes and unknowns that the threshold accepts."),
    MetricInfo("ut", "UT", "lower", "count", "Uncertain and true: right answers that the threshold turns away."),
    MetricInfo("uf", "UF", "", "count", "Uncertain and false: mistakes and unknowns that the threshold turns away."),
    MetricInfo("flagged_right", "right, flagged", "lower", "percent", "The share of right answers marked uncertain."),
    MetricInfo("flagged_wrong", "wrong, flagged", "higher", "percent", "The share of wrong answers marked uncertain."),
    MetricInfo("rar", "RAR", "higher", "percent", "Remaining accuracy: the share of inputs accepted and right."),
    MetricInfo("rer", "RER", "lower", "percent", "Remaining error: the share of inputs accepted and wrong."),
    MetricInfo(
        "rar_at_rer", "best RAR", "higher", "percent", "The highest RAR of any threshold whose RER is tolerated."
    ),
)
describe(
    "mix",
    MetricInfo("flagged_ood", "unknown, flagged", "higher", "percent", "The share of unknowns marked uncertain."),
    MetricInfo("corridor", "corridor", "lower", "decimal", "The area between the pure and the mixed RAR-RER curves."),
    MetricInfo("wrong_ood_auroc", "wrong-OoD AUROC", "", "decimal", "How often a mistake is surer than an unknown."),
)


@dataclass(frozen=True)
class Terms:
    """The settings under which abstention is measured."""

    threshold: float = 0.9  # the confidence from which an answer is certain
    ood_share: float = 0.15  # the share of unknown inputs in a mix
    max_rer: float = 0.02  # the highest remaining error rate that `rar_at_rer` allows


def accepted(levels: Tensor, cuts: Tensor) -> Tensor:
    """Count the right and the wrong answers whose rank is at least each cut. The result is (2, cuts)."""
    totals = torch.nn.functional.pad(levels[1:].cumsum(1), (1, 0))
    return totals[:, torch.searchsorted(-levels[0], -cuts, right=True)]


def cuts_at(pure: Details, thresholds: Thresholds) -> Tensor:
    """Convert thresholds on confidence to cuts, which are the lowest ranks that they accept.

    A score that is not a log-odds is cut where it accepts as many clean answers as confidence does at the threshold.
    """
    thresholds = torch.as_tensor(thresholds, dtype=torch.float64).reshape(-1)
    if not ((thresholds >= 0) & (thresholds <= 1)).all():
        raise InputError("A threshold is a probability. Give one from 0 to 1, such as 0.9.")
    cuts = thresholds.logit().clamp(max=_CERTAINTY) - _ROUNDING
    if "levels_of_confidence" not in pure:
        return cuts
    wanted, levels = accepted(pure["levels_of_confidence"], cuts).sum(0), pure["levels"]
    matched = levels[0, torch.searchsorted(levels[1:].sum(0).cumsum(0), wanted)]
    return matched.where(wanted > 0, math.inf).where(thresholds > 0, -math.inf)


def counts_at(thresholds: Thresholds, pure: Details, unknown: Details | None = None) -> dict[str, Tensor]:
    """Compute the four counts, `rar` and `rer` at each threshold, on the pure set or on its mix with `unknown`."""
    cuts = cuts_at(pure, thresholds)
    (ct, cf), (right, wrong) = accepted(pure["levels"], cuts), pure["levels"][1:].sum(1)
    if unknown is not None:
        cf = cf + unknown["weight"] * accepted(unknown["levels"], cuts)[1]
        wrong = wrong + unknown["weight"] * unknown["levels"][2].sum()
    total = right + wrong
    return {"ct": ct, "cf": cf, "ut": right - ct, "uf": wrong - cf, "rar": ct / total, "rer": cf / total}


def on_pure_set(clean: Evaluation, draws: Resampling, terms: Terms, is_log_odds: bool = True) -> Evaluation:
    """Compute the abstention metrics of the clean test set. `is_log_odds` describes the method's score, if it has one.

    The detail `levels` has three rows: the distinct ranks from the highest down, and the numbers of right and of wrong
    answers at each. If the score is not a log-odds, `levels_of_confidence` gives the same for confidence.
    """
    if "ranks" not in clean.details:
        return Evaluation()
    ranked = Ranked.of(clean.details)
    details = {"levels": torch.stack(ranked.levels)}
    if not is_log_odds and "ranks_of_confidence" in clean.details:
        details["levels_of_confidence"] = torch.stack(Ranked.of(clean.details, "ranks_of_confidence").levels)
    cells = _Cells.of(ranked, cuts_at(details, terms.threshold), draws)
    metrics = _counts([(cells, 1.0)])
    resolutions = ranked.levels[1:], ranked.resampled(draws, _BANDS)
    exact, coarse = (curves.rar_at_rer(*each, terms.max_rer) for each in resolutions)
    sample_size = ranked.effective_sizes(draws).outcomes
    best = in_unit_range(recentred(exact, coarse), draws, sample_size)
    metrics["rar_at_rer"] = at_a_quantile(
        partial(curves.rar_at_rer, *ranked.levels[1:]), terms.max_rer, sample_size, best
    )
    metrics |= {"flagged_right": cells.share([2], [0, 2]), "flagged_wrong": cells.share([3], [1, 3])}
    return Evaluation(metrics, details)


def on_mix(
    clean: Evaluation,
    draws: Resampling,
    unknown: Evaluation,
    unknown_draws: Resampling,
    terms: Terms,
    images: tuple[int, int] | None = None,
) -> Evaluation:
    """Compute the abstention metrics of the test set mixed with an unknown set.

    `clean` must include the details of `on_pure_set`. The unknowns make up `terms.ood_share` of the answers, or of the
    images if `images` gives the two sets' sizes. The details are the unknown answers' `levels`, the `weight` of each,
    and `cut`, the lowest rank that the threshold accepts.
    """
    if "levels" not in clean.details:
        return Evaluation()
    inside, outside = Ranked.of(clean.details), Ranked.of(unknown.details)
    familiar, foreign = images or [each.fine[2].sum().item() for each in (inside, outside)]
    weight = terms.ood_share / (1 - terms.ood_share) * familiar / max(foreign, 1)
    cut = cuts_at(clean.details, terms.threshold)
    cells = _Cells.of(inside, cut, draws)
    unknown_cells = _Cells.of(outside, cut, unknown_draws)
    metrics = _counts([(cells, 1.0), (unknown_cells, weight)]) | {"flagged_ood": unknown_cells.share([3], [1, 3])}

    rows = min(len(draws.weights), len(unknown_draws.weights))
    both = Resampling(draws.weights[:rows], min(draws.groups, unknown_draws.groups))
    exact, coarse = _mixed(inside, outside, weight, both.weights, unknown_draws.weights[:rows])

    def figures(right: Tensor, wrong: Tensor, foreign: Tensor) -> dict[str, Tensor]:
        return {
            "rar_at_rer": curves.rar_at_rer(right, wrong + foreign, terms.max_rer),
            "corridor": curves.corridor(right, wrong, foreign),
            "wrong_ood_auroc": curves.auroc(wrong, foreign),
        }

    spread = figures(*coarse)
    known, unknowns = inside.effective_sizes(draws), outside.effective_sizes(unknown_draws).answers
    mixed = torch.minimum(known.outcomes / (1 - terms.ood_share), unknowns / terms.ood_share)
    for name, value in figures(*exact).items():
        sample_size = known.negatives.minimum(unknowns) if name == "wrong_ood_auroc" else mixed
        metrics[name] = in_unit_range(recentred(value, spread[name]), both, sample_size)
    best = partial(curves.rar_at_rer, exact[0], exact[1] + exact[2])
    metrics["rar_at_rer"] = at_a_quantile(best, terms.max_rer, mixed, metrics["rar_at_rer"])
    details = {"levels": torch.stack(outside.levels), "weight": torch.tensor(weight, dtype=torch.float64)}
    return Evaluation(metrics, details | {"cut": cut})


def _mixed(
    inside: Ranked, outside: Ranked, weight: float, inner: Tensor, outer: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Count the right, the wrong and the weighted unknown answers: by level, and by band under each bootstrap draw."""
    pooled = Ranked(torch.cat([inside.fine, outside.fine], dim=1), inside.blocked)
    ranks, right, _ = pooled.levels
    wrong, foreign = (
        torch.zeros_like(right).index_copy_(0, torch.searchsorted(-ranks, -each.levels[0]), each.levels[2])
        for each in (inside, outside)
    )
    bands = pooled.bands(_BANDS, weighted_alike(right, wrong, foreign))

    def resampled(side: Ranked, correct: int, weights: Tensor) -> Tensor:
        answers = side.blocked[2] * (side.blocked[1] == correct)
        return weights @ pooled.by_block(bands, answers, weights.shape[1], side.blocked)

    coarse = [resampled(inside, 1, inner), resampled(inside, 0, inner), weight * resampled(outside, 0, outer)]
    return [right, wrong, weight * foreign], coarse


@dataclass(frozen=True)
class _Cells:
    """One set's CT, CF, UT and UF at the threshold."""

    exact: Tensor
    by_block: Tensor
    draws: Resampling

    @classmethod
    def of(cls, ranked: Ranked, cut: Tensor, draws: Resampling) -> "_Cells":
        blocks = draws.weights.shape[1]

        def table(answers: Tensor) -> Tensor:
            rank, correct, counts, block = answers
            cells = 4 * block.long() + 2 * (rank < cut) + (correct == 0)
            return counts.new_zeros(4 * blocks).scatter_add_(0, cells, counts).view(-1, 4)

        return cls(table(ranked.fine).sum(0), table(ranked.blocked), draws)

    def share(self, part: list[int], whole: list[int]) -> Estimate:
        """Estimate some cells' share of others. Pixels have coarser ranks by block, which give only the width."""
        value = (self.exact[part].sum() / self.exact[whole].sum()).item()
        if math.isnan(value) or self.draws.groups < 2:
            return Estimate(value)
        hits, totals = self.by_block[:, part].sum(1), self.by_block[:, whole].sum(1)
        coarse, low, high = proportion(hits, totals, self.draws).tolist()
        return Estimate(value, max(0.0, value - (coarse - low)), min(1.0, value + (high - coarse)))


def _counts(sets: list[tuple[_Cells, float]]) -> dict[str, Estimate]:
    """Estimate the four counts, `rar` and `rer` of weighted sets, of which the first is the test set."""
    sized = [(cells, weight * cells.exact.sum().item()) for cells, weight in sets if cells.exact.sum() > 0]
    total, metrics = sum(size for _, size in sized), {}
    for index, name in enumerate(COUNTS):
        possible = sized if name in ("cf", "uf") else sized[:1]  # an unknown is never true, so it adds no spread
        count = combined([(size, cells.share([index], [0, 1, 2, 3])) for cells, size in possible])
        exact = sum(weight * cells.exact[index].item() for cells, weight in sets)
        metrics[name] = Estimate(exact, min(count.low, exact), max(count.high, exact))
    return metrics | {rate: combined([(1 / total, metrics[name])]) for rate, name in (("rar", "ct"), ("rer", "cf"))}
