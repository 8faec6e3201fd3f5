"""Metrics that need the answers in order of confidence."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Metric, Outcomes, Resampling
from surefoot.metrics import curves
from surefoot.metrics.calibration import calibration_error
from surefoot.metrics.intervals import in_unit_range, recentred
from surefoot.metrics.unseen import independent_trials

AREAS = {"auroc": curves.auroc, "aupr": curves.average_precision, "aurc": curves.aurc, "augrc": curves.augrc}
_TOP_WEIGHT = 1.5  # in `aupr` and `aurc`, an unseen mistake among the most confident answers counts more than once


def weighted_alike(*sides: Tensor) -> Tensor:
    """Each level's mass when all the sides weigh the same, so that a rare one gets its share of the bands."""
    return reduce(torch.add, (side / side.sum().clamp(min=1) for side in sides))


class EffectiveSizes(NamedTuple):
    """How many independent trials a set's answers are worth."""

    positives: Tensor
    negatives: Tensor
    answers: Tensor
    outcomes: Tensor  # as evidence of how often an answer is positive, which few negatives show poorly


@dataclass(frozen=True)
class Ranked:
    """Answers in two resolutions: `fine` gives values, and `blocked` their spread.

    Both have the rows (rank, is positive, count, block), with a column for each answer or histogram cell.
    """

    fine: Tensor
    blocked: Tensor

    @classmethod
    def of(cls, details: Mapping[str, Tensor], name: str = "ranks") -> "Ranked":
        """Undoes `stored`. A detector may find nothing at all in a set."""
        fine = details.get(name, torch.zeros(4, 0)).double()
        return cls(fine, details.get(f"{name}_by_block", fine))

    def stored(self, name: str = "ranks") -> dict[str, Tensor]:
        """A column for each answer grows with the set, so it is kept once, in the precision that it came in."""
        if self.blocked is self.fine:
            return {name: self.fine.float()}
        return {name: self.fine, f"{name}_by_block": self.blocked}

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        distinct, level = (-self.fine[0]).unique(return_inverse=True)
        return distinct, level

    @cached_property
    def levels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct ranks, highest first, with the number of positives and of negatives at each."""
        (_, positive, counts, _), (distinct, level) = self.fine, self._sorted
        table = counts.new_zeros(2 * len(distinct)).scatter_add_(0, level + positive.long() * len(distinct), counts)
        negatives, positives = table.view(2, -1)
        return -distinct, positives, negatives

    def bands(self, count: int, mass: Tensor) -> Tensor:
        """Each level's band, of `count` bands of equal mass. Ties stay together."""
        return ((mass.cumsum(0) - mass / 2) * count / mass.sum()).long().clamp_(max=count - 1)

    def by_block(self, bands: Tensor, values: Tensor, blocks: int, answers: Tensor | None = None) -> Tensor:
        """(blocks, bands) sums of values, one for each column of `blocked` or of other answers in its form."""
        level, block = self._blocked_places if answers is None else self._places(answers)
        width = int(bands[-1]) + 1
        return values.new_zeros(blocks * width).scatter_add_(0, block * width + bands[level], values).view(-1, width)

    @cached_property
    def _blocked_places(self) -> tuple[Tensor, Tensor]:
        return (self._sorted[1], self.fine[3].long()) if self.blocked is self.fine else self._places(self.blocked)

    def _places(self, answers: Tensor) -> tuple[Tensor, Tensor]:
        """The level and the block of each."""
        ranks, distinct = answers[0], self.levels[0]
        return torch.searchsorted(-distinct, -ranks).clamp_(max=len(distinct) - 1), answers[3].long()

    def trials(self, resampling: Resampling) -> EffectiveSizes:
        _, positive, counts, block = self.blocked
        blocks = resampling.weights.shape[1]
        hits, totals = (block.long().bincount(each, blocks).double() for each in (counts * positive, counts))
        sizes = [independent_trials(each, resampling) for each in (hits, totals - hits, totals)]
        return EffectiveSizes(sizes[0], sizes[1], sizes[2], independent_trials(totals, resampling, hits))

    def resampled(self, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(1 + draws, bands) positives and negatives."""
        _, positives, negatives = self.levels
        bands = self.bands(count, weighted_alike(positives, negatives))
        _, positive, counts, _ = self.blocked
        hits, misses = (self.by_block(bands, counts * side, weights.shape[1]) for side in (positive, 1 - positive))
        return weights @ hits, weights @ misses


class Ranking(Metric):
    """How well a method's score, or else its confidence, sorts right answers from wrong ones; and `adaptive_ece`.

    Details: `curve`, the right and the wrong answers accepted as the threshold falls; the stored `ranks`; and,
    beside a score, `ranks_of_confidence`.
    """

    metrics = (*AREAS, "adaptive_ece")

    @abstractmethod
    def note(self, order: str, values: Tensor, outcomes: Outcomes) -> None: ...

    @abstractmethod
    def ranked(self, order: str = "rank") -> Ranked: ...

    def update(self, outcomes: Outcomes) -> None:
        self.note("rank", outcomes.rank, outcomes)
        if outcomes.score is not None:
            self.note("score", outcomes.score, outcomes)

    def compute(self, resampling: Resampling) -> Evaluation:
        by_confidence = self.ranked()
        is_scored = any(name.startswith("score") for name in (*self.sums, *self.kept))
        ranked = self.ranked("score") if is_scored else by_confidence
        if ranked.fine.shape[1] == 0:
            return Evaluation()
        _, right, wrong = ranked.levels
        coarse = ranked.resampled(resampling.weights, 64)
        positives, negatives, _, answers = ranked.trials(resampling)
        trials = {
            "auroc": positives.minimum(negatives),
            "aupr": positives.minimum(answers) / _TOP_WEIGHT,
            "aurc": answers / _TOP_WEIGHT,
        }
        metrics = {
            name: in_unit_range(recentred(area(right, wrong), area(*coarse)), resampling, trials.get(name, answers))
            for name, area in AREAS.items()
        }
        metrics["adaptive_ece"] = self._adaptive_ece(by_confidence, resampling)
        details = {"curve": curves.running_totals(right, wrong), **ranked.stored()}
        return Evaluation(metrics, details | (by_confidence.stored("ranks_of_confidence") if is_scored else {}))

    def _adaptive_ece(self, ranked: Ranked, resampling: Resampling) -> Estimate:
        ranks, right, wrong = ranked.levels
        sizes = right + wrong
        bands = ranked.bands(self.layout.bins, sizes)
        exact = bands.bincount(right - sizes * ranks.sigmoid()).abs().sum() / sizes.sum()
        rank, correct, counts, _ = ranked.blocked
        gaps, totals, confidences = (
            ranked.by_block(bands, counts * values, self.layout.blocks)
            for values in (correct - rank.sigmoid(), 1, rank.sigmoid())
        )
        return calibration_error(gaps, totals, confidences, resampling, exact.item())


class ExactRanking(Ranking):
    """Keeps three numbers an answer: for images and boxes."""

    def note(self, order: str, values: Tensor, outcomes: Outcomes) -> None:
        self.keep(**{order: values, f"{order} correct": outcomes.correct, f"{order} block": outcomes.blocks})

    def ranked(self, order: str = "rank") -> Ranked:
        rank, correct, block = (self.column(name).double() for name in (order, f"{order} correct", f"{order} block"))
        answers = torch.stack([rank, correct, torch.ones_like(rank), block])
        return Ranked(answers, answers)


class HistogramRanking(Ranking):
    """Counts answers in fixed bins of log-odds, so that memory is flat: for pixels.

    Bins are equal in x / (8 + |x|), which is finest around even odds and never runs out.
    """

    _FINE_BITS, _COARSE_BITS, _KNEE = 17, 8, 8.0

    def note(self, order: str, values: Tensor, outcomes: Outcomes) -> None:
        half = 1 << (self._FINE_BITS - 1)
        squashed = values / values.abs().add_(self._KNEE)
        cells = squashed.mul_(half).add_(half).clamp_(max=2 * half - 1).long().add_(outcomes.correct, alpha=2 * half)
        self.add(f"{order} fine", (1, 2, 2 * half), cells, outcomes.weights)
        coarse = (cells >> (self._FINE_BITS - self._COARSE_BITS)).add_(outcomes.blocks, alpha=2 << self._COARSE_BITS)
        self.add(f"{order} coarse", (self.layout.blocks, 2, 1 << self._COARSE_BITS), coarse, outcomes.weights)

    def ranked(self, order: str = "rank") -> Ranked:
        return Ranked(self._cells(self.total(f"{order} fine")), self._cells(self.total(f"{order} coarse")))

    def _cells(self, table: Tensor) -> Tensor:
        block, correct, index = table.nonzero().double().T
        squashed = (index + 0.5) * 2 / table.shape[2] - 1
        return torch.stack([self._KNEE * squashed / (1 - squashed.abs()), correct, table[table > 0], block])
