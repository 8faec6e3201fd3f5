"""Metrics that need the answers in order of confidence.

An answer's rank is the number by which it is ordered: the log-odds of its confidence, or a method's score. A level is a
distinct rank, so it holds tied answers. A band is a run of neighbouring levels, on which the bootstrap is cheap.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.core.metric import (
    Estimate,
    Evaluation,
    Metric,
    MetricInfo,
    Outcomes,
    Resampling,
    places_above,
    sums_by_cell,
)
from surefoot.metrics import curves
from surefoot.metrics.calibration import calibration_error
from surefoot.metrics.intervals import in_unit_range, recentred
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import effective_sample_size

AREAS = {"auroc": curves.auroc, "aupr": curves.average_precision, "aurc": curves.aurc, "augrc": curves.augrc}
_TOP_WEIGHT = 1.5  # `aupr` and `aurc` give extra weight to an unobserved mistake among the surest answers


def weighted_alike(*sides: Tensor) -> Tensor:
    """Sum counts by level after scaling each side to a total of 1, so that a rare side gets its share of bands."""
    return reduce(torch.add, (side / side.sum().clamp(min=1) for side in sides))


class EffectiveSizes(NamedTuple):
    """The effective sample sizes of a set's positives, its negatives and all its answers."""

    positives: Tensor
    negatives: Tensor
    answers: Tensor
    outcomes: Tensor  # for estimating the share of positives, which is less certain where few blocks hold a negative


@dataclass(frozen=True)
class Ranked:
    """Answers with their ranks, at two resolutions: `fine` gives a metric's value, and `blocked` its interval.

    Both have the four rows (rank, is positive, count, block), and a column for each answer or histogram cell. For
    images and boxes they are the same tensor.
    """

    fine: Tensor
    blocked: Tensor

    @classmethod
    def of(cls, details: Mapping[str, Tensor], name: str = "ranks") -> "Ranked":
        """Read what `stored` wrote. The result is empty if a detector found nothing in the set."""
        fine = details.get(name, torch.zeros(4, 0)).double()
        return cls(fine, details.get(f"{name}_by_block", fine))

    def stored(self, name: str = "ranks") -> dict[str, Tensor]:
        """Return details for an `Evaluation`. A table with a column for each answer is stored once, as float32."""
        if self.blocked is self.fine:
            return {name: self.fine.float()}
        return {name: self.fine, f"{name}_by_block": self.blocked}

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        distinct, level = np.unique(-self.fine[0].numpy(), return_inverse=True)  # NumPy sorts several times as quickly
        return torch.from_numpy(distinct), torch.from_numpy(level)

    @cached_property
    def levels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct ranks, highest first, with the number of positives and of negatives at each."""
        (_, positive, counts, _), (distinct, level) = self.fine, self._sorted
        table = counts.new_zeros(2 * len(distinct)).scatter_add_(0, level + positive.long() * len(distinct), counts)
        negatives, positives = table.view(2, -1)
        return -distinct, positives, negatives

    @staticmethod
    def bands(count: int, mass: Tensor) -> Tensor:
        """Assign each level to one of `count` bands of about equal `mass`. Tied answers stay together."""
        return ((mass.cumsum(0) - mass / 2) * count / mass.sum()).long().clamp_(max=count - 1)

    def by_block(self, bands: Tensor, values: Tensor, blocks: int, answers: Tensor | None = None) -> Tensor:
        """Sum values into (blocks, bands). There is one value for each column of `answers`, by default `blocked`."""
        level, block = self._blocked_places if answers is None else self._places(answers)
        width = int(bands[-1]) + 1
        cells = bands.index_select(0, level).add_(block, alpha=width)
        return values.new_zeros(blocks * width).scatter_add_(0, cells, values).view(-1, width)

    @cached_property
    def _blocked_places(self) -> tuple[Tensor, Tensor]:
        return (self._sorted[1], self.fine[3].long()) if self.blocked is self.fine else self._places(self.blocked)

    def _places(self, answers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the level and the block of each column."""
        ranks, distinct = answers[0], self.levels[0]
        return torch.searchsorted(-distinct, -ranks).clamp_(max=len(distinct) - 1), answers[3].long()

    def effective_sizes(self, resampling: Resampling) -> EffectiveSizes:
        _, positive, counts, block = self.blocked
        blocks = resampling.weights.shape[1]
        hits, totals = (block.long().bincount(each, blocks).double() for each in (counts * positive, counts))
        sizes = [effective_sample_size(each, resampling) for each in (hits, totals - hits, totals)]
        return EffectiveSizes(sizes[0], sizes[1], sizes[2], effective_sample_size(totals, resampling, hits))

    def resampled(self, resampling: Resampling, count: int) -> tuple[Tensor, Tensor]:
        """Count positives and negatives in `count` bands under each bootstrap draw, as (1 + draws, bands) floats."""
        _, positives, negatives = self.levels
        bands, weights = self.bands(count, weighted_alike(positives, negatives)), resampling.float_weights
        _, positive, counts, _ = self.blocked
        hits, misses = (self.by_block(bands, counts * side, weights.shape[1]) for side in (positive, 1 - positive))
        return weights @ hits.float(), weights @ misses.float()


@reports(
    "ranking",
    MetricInfo(
        "auroc",
        "right-vs-wrong AUROC",
        "higher",
        "decimal",
        "How often a right answer is surer than a wrong one; 0.5 is chance. It is not the ROC area of a class.",
    ),
    MetricInfo(
        "aupr",
        "right-vs-wrong AUPR",
        "higher",
        "decimal",
        "The average precision of picking right answers by confidence.",
    ),
    MetricInfo("aurc", "AURC", "lower", "fine", "The error among accepted answers, averaged over all coverages."),
    MetricInfo(
        "augrc", "AUGRC", "lower", "fine", "Accepted errors as a share of all answers, averaged over coverages."
    ),
)
@reports(
    "calibration",
    MetricInfo("adaptive_ece", "adaptive ECE", "lower", "percent", "ECE over bins that hold equal numbers of answers."),
)
class Ranking(Metric):
    """Measures how well a method's score, or else its confidence, separates right answers from wrong ones.

    The detail `curve` counts the right and the wrong answers that are accepted as the threshold falls. `ranks` is what
    `Ranked.of` reads. A method with a score also has `ranks_of_confidence`.
    """

    @abstractmethod
    def record(self, order: str, values: Tensor, outcomes: Outcomes) -> None:
        """Add the values by which the outcomes are ordered. `order` is "rank" for confidence, or "score"."""

    @abstractmethod
    def ranked(self, order: str = "rank") -> Ranked:
        """Return all that was recorded for this order."""

    def levels(self, order: str = "rank") -> tuple[Tensor, Tensor, Tensor]:
        """Return `Ranked.levels` for this order, which may be on the device."""
        return self.ranked(order).levels

    @property
    def _is_scored(self) -> bool:
        return any(name.startswith("score") for name in (*self.sums, *self.kept))

    def update(self, outcomes: Outcomes) -> None:
        self.record("rank", outcomes.rank, outcomes)
        if outcomes.score is not None:
            self.record("score", outcomes.score, outcomes)

    def values(self, resampling: Resampling) -> dict[str, float]:
        by_confidence = self.levels()
        _, right, wrong = self.levels("score") if self._is_scored else by_confidence
        if not len(right):
            return {}
        values = [*(area(right, wrong) for area in AREAS.values()), _adaptive_error(*by_confidence, self.layout.bins)]
        return dict(zip((*AREAS, "adaptive_ece"), torch.stack(values).tolist(), strict=True))

    def compute(self, resampling: Resampling) -> Evaluation:
        by_confidence, is_scored = self.ranked(), self._is_scored
        ranked = self.ranked("score") if is_scored else by_confidence
        if ranked.fine.shape[1] == 0:
            return Evaluation()
        _, right, wrong = ranked.levels
        coarse = ranked.resampled(resampling, 64)
        positives, negatives, _, answers = ranked.effective_sizes(resampling)
        sample_size = {
            "auroc": positives.minimum(negatives),
            "aupr": positives.minimum(answers) / _TOP_WEIGHT,
            "aurc": answers / _TOP_WEIGHT,
        }
        metrics = {
            name: in_unit_range(
                recentred(area(right, wrong), area(*coarse)), resampling, sample_size.get(name, answers)
            )
            for name, area in AREAS.items()
        }
        metrics["adaptive_ece"] = self._adaptive_ece(by_confidence, resampling)
        details = {"curve": curves.running_totals(right, wrong), **ranked.stored()}
        return Evaluation(metrics, details | (by_confidence.stored("ranks_of_confidence") if is_scored else {}))

    def _adaptive_ece(self, ranked: Ranked, resampling: Resampling) -> Estimate:
        _, right, wrong = ranked.levels
        bands, exact = ranked.bands(self.layout.bins, right + wrong), _adaptive_error(*ranked.levels, self.layout.bins)
        rank, correct, counts, _ = ranked.blocked
        gaps, totals, confidences = (
            ranked.by_block(bands, counts * values, self.layout.blocks)
            for values in (correct - rank.sigmoid(), 1, rank.sigmoid())
        )
        return calibration_error(gaps, totals, confidences, resampling, exact.item())


def _adaptive_error(ranks: Tensor, right: Tensor, wrong: Tensor, bins: int) -> Tensor:
    sizes = right + wrong
    return sums_by_cell(Ranked.bands(bins, sizes), bins, right - sizes * ranks.sigmoid()).abs().sum() / sizes.sum()


class ExactRanking(Ranking):
    """Keeps each answer's rank, correctness and block. It serves images and boxes."""

    def record(self, order: str, values: Tensor, outcomes: Outcomes) -> None:
        self.keep(**{order: values, f"{order} correct": outcomes.correct, f"{order} block": outcomes.blocks})

    def ranked(self, order: str = "rank") -> Ranked:
        rank, correct, block = (self.column(name).double() for name in (order, f"{order} correct", f"{order} block"))
        answers = torch.stack([rank, correct, torch.ones_like(rank), block])
        return Ranked(answers, answers)


class HistogramRanking(Ranking):
    """Counts answers in fixed bins of log-odds, so that memory does not grow. It serves pixels.

    The bins are of equal width in x / (8 + |x|), which covers all log-odds and is finest around 0.
    """

    _FINE_BITS, _COARSE_BITS, _KNEE = 17, 8, 8.0

    def record(self, order: str, values: Tensor, outcomes: Outcomes) -> None:
        self.count(order, *self.cells_of(values, outcomes), outcomes.weights)

    @classmethod
    def cells_of(cls, values: Tensor, outcomes: Outcomes) -> tuple[Tensor, Tensor]:
        """Return each answer's cell in the fine table, and in the coarse one of each block. Both are flat."""
        half = 1 << (cls._FINE_BITS - 1)
        cells = values.new_full((), half).addcdiv(values, values.abs().add_(cls._KNEE), value=half)
        cells = cells.clamp_(max=2 * half - 1).int().add_(outcomes.correct, alpha=2 * half)
        coarse = (cells >> (cls._FINE_BITS - cls._COARSE_BITS)).add_(outcomes.blocks.int(), alpha=2 << cls._COARSE_BITS)
        return cells.long().flatten(), coarse.long().flatten()

    def count(self, order: str, fine: Tensor, coarse: Tensor, weights: Tensor | None) -> None:
        """Add answers to the cells that `cells_of` gave."""
        self.add(f"{order} fine", (1, 2, 1 << self._FINE_BITS), fine, weights)
        self.add(f"{order} coarse", (self.layout.blocks, 2, 1 << self._COARSE_BITS), coarse, weights)

    def ranked(self, order: str = "rank") -> Ranked:
        return Ranked(self._cells(self.total(f"{order} fine")), self._cells(self.total(f"{order} coarse")))

    def levels(self, order: str = "rank") -> tuple[Tensor, Tensor, Tensor]:
        wrong, right = self.sums[f"{order} fine"][0]
        used = (wrong + right).nonzero()[:, 0].flip(0)
        return self._ranks(used.double(), len(right)), right.index_select(0, used), wrong.index_select(0, used)

    def _cells(self, table: Tensor) -> Tensor:
        places = places_above(table.flatten(), 0)
        rows, width = places // table.shape[2], table.shape[2]
        ranks = self._ranks(places.sub(rows, alpha=width).double(), width)
        return torch.stack([ranks, rows & 1, table.flatten().index_select(0, places), rows >> 1])

    def _ranks(self, cells: Tensor, width: int) -> Tensor:
        """Return the log-odds in the middle of each of these cells."""
        squashed = (cells + 0.5) * (2 / width) - 1
        return self._KNEE * squashed / (1 - squashed.abs())


class FromRanks(Metric):
    """The base of metrics that depend only on each answer's confidence and correctness.

    They read what the `Ranking` of their `MetricSet` has kept, so they cost no memory and no time for each batch.
    """

    ranking: Ranking

    @abstractmethod
    def from_ranks(self, ranked: Ranked, resampling: Resampling) -> Evaluation:
        """Compute the metrics from at least one answer. A rank is the log-odds of the confidence."""

    @property
    def has_data(self) -> bool:
        return self.ranking.has_data

    def update(self, outcomes: Outcomes) -> None:
        """Do nothing, since the `Ranking` is given the same outcomes."""

    def compute(self, resampling: Resampling) -> Evaluation:
        ranked = self.ranking.ranked()
        return self.from_ranks(ranked, resampling) if ranked.fine.shape[1] else Evaluation()
