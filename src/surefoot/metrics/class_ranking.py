"""Metrics that count every class equally: balanced accuracy, and how well each class is ranked above the rest."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Layout, Metric, MetricInfo, Outcomes, Resampling
from surefoot.core.odds import all_log_odds, log_odds_of_class
from surefoot.metrics.intervals import in_unit_range, mean_over_classes
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import effective_sample_size

MOST_KEPT_LOGITS = 1 << 22
_GRID = 2.0**15  # log-odds are rounded to its inverse, so that the rounding of a softmax does not break ties


@reports(
    "classes",
    MetricInfo(
        "balanced_accuracy", "balanced accuracy", "higher", "percent", "The share found of each class, averaged."
    ),
)
class BalancedAccuracy(Metric):
    """Computes the mean recall of the classes that the set holds."""

    needs = ("truth",)

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None
        shape = (self.layout.blocks, self.layout.classes)
        cells = outcomes.truth.add(outcomes.blocks, alpha=self.layout.classes)
        self.add("support", shape, cells, outcomes.weights)
        self.add("found", shape, cells, outcomes.weighted(outcomes.correct))

    def compute(self, resampling: Resampling) -> Evaluation:
        present, weights = self.total("support").any(0), resampling.float_weights
        found, support = (self.total(name)[:, present] for name in ("found", "support"))
        recall = found.sum(0) / support.sum(0)
        means = (weights @ found.float()).div_(weights @ support.float()).nanmean(1).double()
        means[0] = recall.mean()
        sizes = effective_sample_size(support, resampling, found)
        return Evaluation({"balanced_accuracy": mean_over_classes(means, resampling, recall, sizes)})


class ClassAreas(NamedTuple):
    """The areas under each class's ROC curve and precision-recall curve.

    The first two fields are the means over classes. A class without positives is left out of both, and one without
    negatives out of `auroc`.
    """

    auroc: Estimate
    aupr: Estimate
    exact: Tensor  # (classes, 2): each class's two areas
    influence: Tensor  # (classes, 2, blocks): what one more copy of a block would add to them
    sample_sizes: Tensor  # (classes,): the effective number of positives or of negatives, whichever is lower
    resampling: Resampling

    @property
    def by_class(self) -> Tensor:
        """(classes, 2, 3): each class's two areas, each with the ends of its interval."""
        rows = zip(_draws(self.exact, self.influence, self.resampling), self.sample_sizes, strict=True)
        found = [[in_unit_range(each, self.resampling, size) for each in areas] for areas, size in rows]
        return torch.tensor([[(each.value, each.low, each.high) for each in areas] for areas in found])


def areas_by_class(
    scores: Tensor, positives: Tensor, blocks: Tensor, resampling: Resampling, prevalence: float | None = None
) -> ClassAreas:
    """Compute each class's AUROC and average precision against the rest, exactly, with intervals.

    The bootstrap draws are linear in each block's influence on an area, as in the test of DeLong et al. (1988). That
    spares ranking the answers again for each draw.

    Args:
        scores: (answers, classes), on the CPU. Higher speaks for the class.
        positives: (answers, classes) booleans: the answer is of the class.
        blocks: (answers,), the bootstrap block of each answer.
        resampling: The bootstrap over those blocks.
        prevalence: The share of positives at which precision is computed. By default it is each class's own.
    """
    classes, block_count = scores.shape[1], resampling.weights.shape[1]
    areas, influence = np.full((classes, 2), math.nan), np.zeros((classes, 2, block_count))
    members, places = np.zeros((classes, block_count)), blocks.long().numpy()
    for number, (column, marks) in enumerate(zip(scores.T.contiguous(), positives.T.contiguous(), strict=True)):
        if (is_positive := marks.numpy()).any():
            counts = _levels(values := column.numpy(), is_positive)
            areas[number], by_level = _areas(counts, prevalence)
            if len(resampling.weights) > 1:  # finding each answer's level takes most of the time
                order, levels = values.argsort(), np.arange(counts.shape[1]).repeat(counts.sum(0).astype(int))
                cells, in_order = levels + is_positive.take(order) * counts.shape[1], places.take(order)
                influence[number] = [np.bincount(in_order, each.take(cells), block_count) for each in by_level]
            members[number] = np.bincount(places[is_positive], minlength=block_count)
    exact, by_block, held = (torch.from_numpy(each) for each in (areas, influence, members))
    others = blocks.long().bincount(minlength=block_count) - held
    sizes = torch.minimum(*(effective_sample_size(side.T, resampling) for side in (held, others)))
    # A class that lies in one block shows no spread of its own, so its distance from the mean stands in for that.
    alone = (held > 0) & ((held > 0).sum(1, keepdim=True) == 1)
    spread = by_block + (exact - exact.nanmean(0))[..., None] * alone[:, None]
    means = _draws(exact.nanmean(0), spread.nanmean(0), resampling)
    auroc, aupr = (mean_over_classes(means[area], resampling, exact[:, area], sizes) for area in range(2))
    return ClassAreas(auroc, aupr, exact, by_block, sizes, resampling)


def _draws(areas: Tensor, influence: Tensor, resampling: Resampling) -> Tensor:
    """Return areas under each row of the bootstrap's weights, along a new last axis."""
    moved = influence @ resampling.weights.T
    return (moved - moved[..., :1]).add_(areas[..., None]).clamp_(0, 1)


def _levels(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Count the negatives and the positives at each level, as (2, levels).

    A level is a score that a positive has, or the gap below, between or above those. The lowest comes first.
    """
    (cuts, positives), in_order = np.unique(scores[is_positive], return_counts=True), np.sort(scores)
    edges = np.stack([np.searchsorted(in_order, cuts), np.searchsorted(in_order, cuts, side="right")], 1)
    counts = np.zeros((2, 2 * len(cuts) + 1))
    counts[1, 1::2] = positives
    counts[0] = np.diff(np.concatenate([[0], edges.ravel(), [len(scores)]])) - counts[1]
    return counts


def _areas(counts: np.ndarray, prevalence: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return one class's two areas, and their derivatives in the weight of an answer in each cell of `counts`."""
    negatives, positives = counts
    alarms, found = counts[:, ::-1].cumsum(1)[:, ::-1]  # at each level or above it
    with np.errstate(divide="ignore", invalid="ignore"):
        outranked_by, outranks = (found - positives / 2) / found[0], 1 - (alarms - negatives / 2) / alarms[0]
        auroc = positives @ outranks / found[0]
        of_auroc = np.stack([(outranked_by - auroc) / alarms[0], (outranks - auroc) / found[0]])
        weight = 1 if prevalence is None else (1 / prevalence - 1) * found[0] / alarms[0]  # of one negative
        flagged = (found + weight * alarms).clip(min=1e-12)
        precision = found / flagged
        aupr, share = positives @ precision / found[0], positives / flagged
        lowers, raises = weight * (share * precision).cumsum(), (share * (1 - precision)).cumsum()
        of_aupr = np.stack([-lowers, precision - aupr + raises]) / found[0]
        if prevalence is not None:  # the mix is fixed, so more of all positives, or of all negatives, changes nothing
            of_aupr -= (of_aupr * counts).sum(1, keepdims=True) / counts.sum(1, keepdims=True)
    return np.array([auroc, aupr]), np.stack([of_auroc, of_aupr]).reshape(2, -1)


def against_the_rest(logits: Tensor, only: int | None = None) -> Tensor:
    """Return the scores by which each class is ranked, as (answers, classes), or those of one class as (answers,)."""
    log_odds = all_log_odds(logits) if only is None else log_odds_of_class(logits, only)
    return log_odds if logits.shape[1] == 2 else (log_odds * _GRID).round_() / _GRID


@reports(
    "classes",
    MetricInfo(
        "class_auroc",
        "class-vs-rest AUROC",
        "higher",
        "decimal",
        "The usual ROC area of a classifier: how often an image of a class scores higher for it than another image "
        "does. It is of the positive class, or else averaged over classes.",
    ),
    MetricInfo(
        "class_aupr",
        "class-vs-rest AUPR",
        "higher",
        "decimal",
        "The average precision of finding the positive class, or else its mean over classes.",
    ),
)
class ClassRanking(Metric):
    """Computes `class_auroc` and `class_aupr`, as means over the classes that the set holds.

    They need every logit. So that memory stays bounded, they are left out beyond `MOST_KEPT_LOGITS`, unless the layout
    says that they were asked for by name.
    """

    needs = ("logits", "truth")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.rows = 0

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.logits is not None and outcomes.truth is not None
        if self._has_room_for(len(outcomes.truth)):
            self.keep(logits=outcomes.logits.clone(), truth=outcomes.truth.clone(), blocks=outcomes.blocks)

    def merge(self, other: Self) -> None:
        if self._has_room_for(other.rows):
            super().merge(other)

    def _has_room_for(self, rows: int) -> bool:
        """Count more rows, and forget all of them once they are too many."""
        self.rows += rows
        has_room = self.layout.by_name or self.rows * self.layout.classes <= MOST_KEPT_LOGITS
        if not has_room:
            self.kept.clear()
        return has_room

    def compute(self, resampling: Resampling) -> Evaluation:
        truth = self.column("truth")
        present = truth.unique()
        scores = against_the_rest(self.column("logits")).T[present].T
        areas = areas_by_class(scores, (present[:, None] == truth).T, self.column("blocks"), resampling)
        return Evaluation({"class_auroc": areas.auroc, "class_aupr": areas.aupr})
