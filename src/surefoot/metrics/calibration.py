"""Calibration in equal-width bins (Naeini et al. 2015; Guo et al. 2017; class-wise: Kull et al. 2019)."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Metric, Outcomes, Resampling, condensed, places_above
from surefoot.metrics.intervals import proportion, resample, summed_gaps
from surefoot.metrics.unseen import gaps_if_calibrated, independent_trials, unseen_share

# A probability of 0.9 that went through log and exp in float32 must not slip over the edge at 0.9.
_EDGE_SLACK = 1 - 4e-7


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    """Equal bins, closed on the right; 0 joins the first."""
    return (confidence * (bins * _EDGE_SLACK)).long()


def calibration_error(
    gaps: Tensor, counts: Tensor, confidences: Tensor, resampling: Resampling, exact: float | None = None
) -> Estimate:
    """An expected calibration error with its interval, from three tables of (blocks, bins).

    Args:
        gaps: The hits less the summed confidence.
        counts: The answers.
        confidences: Their summed confidence.
        resampling: Of those blocks.
        exact: The value, if the tables only approximate it.
    """
    answers, count, confidence = counts.sum(1), counts.sum(0), confidences.sum(0)
    trials = independent_trials(answers, resampling, (gaps + confidences).sum(1).round())
    variances = confidence * (1 - confidence / count) * trials / count.sum()
    weighted = resampling.weights @ gaps / (resampling.weights @ answers)[:, None]
    by_chance = gaps_if_calibrated(variances, 1 / trials)
    return summed_gaps(weighted, resampling, by_chance, unseen_share(trials).item(), exact)


class Binned(Metric):
    """Counts, hits and summed confidence in each bin of each row of a table."""

    def bin(self, rows: Tensor, row_count: int, outcomes: Outcomes) -> None:
        shape = (row_count, self.layout.bins, 2)  # wrong and right
        cells = bin_of(outcomes.confidence, self.layout.bins).add_(rows, alpha=self.layout.bins)
        cells = outcomes.correct.long().add_(cells, alpha=2)
        self.add("count", shape, cells, outcomes.weights)
        self.add("confidence", shape, cells, outcomes.weighed(outcomes.confidence))

    def binned(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.total("count").sum(2), self.total("count")[..., 1], self.total("confidence").sum(2)


class Calibration(Binned):
    """`ece`: the mean over bins, weighted by their size, of |accuracy − mean confidence|. `mce`: the largest.

    Details: `reliability`, rows of (count, mean confidence, accuracy, its low, its high) with a column a bin; and
    `ece_if_calibrated`, what a perfectly calibrated model with these confidences would score by chance.
    """

    metrics = ("ece", "mce")

    def update(self, outcomes: Outcomes) -> None:
        self.bin(outcomes.blocks, self.layout.blocks, outcomes)

    def compute(self, resampling: Resampling) -> Evaluation:
        counts, hits, confidences = self.binned()
        ece = calibration_error(hits - confidences, counts, confidences, resampling)
        count = counts.sum(0)
        confidence = confidences.sum(0) / count
        spread = (count * confidence * (1 - confidence)).clamp(min=0).sqrt().nansum() / count.sum()
        details = {
            "reliability": torch.cat([torch.stack([count, confidence]), proportion(hits, counts, resampling)]),
            "ece_if_calibrated": spread * math.sqrt(2 / math.pi),
        }
        return Evaluation({"ece": ece, "mce": self._largest_gap(resampling)}, details)

    def _largest_gap(self, resampling: Resampling) -> Estimate:
        # The largest gap usually lies in a bin of a few answers, where resampling shows no spread at all.
        tables = self.binned()
        used = tables[0].sum(0) > 0
        if not used.any():
            return Estimate(math.nan)
        counts, hits, confidences = (table[:, used] for table in tables)
        simultaneous = NormalDist().inv_cdf(1 - 0.025 / counts.shape[1])
        gap, low, high = proportion(hits, counts, resampling, simultaneous) - confidences.sum(0) / counts.sum(0)
        nearest, farthest = low.maximum(-high).clamp(min=0), high.maximum(-low)
        # A bin that this sample left empty may have any gap. Even a classifier of two classes reaches those over 0.5.
        edges = torch.arange(1, len(used) + 1) / len(used)
        unseen = edges.where(~used & (edges > 0.5), 0).max().item()
        return Estimate(gap.abs().max().item(), nearest.max().item(), max(farthest.max().item(), unseen))


class ClasswiseCalibration(Metric):
    """`classwise_ece`: the mean over classes of the ECE of that class's probability, over all answers."""

    metrics = ("classwise_ece",)

    @property
    def _blocks(self) -> int:
        # Blocks are joined when classes are many, to bound the table.
        return min(self.layout.blocks, max(20, (1 << 15) // (self.layout.classes * self.layout.bins)))

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self._blocks, self.layout.classes, self.layout.bins

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.probs is not None and outcomes.truth is not None
        probs, truth, bins = outcomes.probs(), outcomes.truth, self.layout.bins
        blocks = condensed(outcomes.blocks) % self._blocks
        # Nearly all probabilities lie in the first bin. It gets what the few large ones leave of their total.
        self._add_mass(probs, blocks)
        self._add_large(probs, blocks)
        rows = truth + blocks * self.layout.classes
        hits = bin_of(probs.T.gather(0, truth[None])[0], bins).add_(rows, alpha=bins)
        self.add("hits", self._shape, hits, outcomes.weights)
        self.add("count", (self._blocks,), blocks.expand(len(truth)), outcomes.weights)

    def _add_mass(self, probs: Tensor, blocks: Tensor) -> None:
        added = probs.T.sum(1)[None] if len(blocks) == 1 else probs
        mass = probs.new_zeros(self._shape[:2]).index_add_(0, blocks, added).flatten()
        self.add("mass", self._shape[:2], torch.arange(len(mass), device=mass.device), mass)

    def _add_large(self, probs: Tensor, blocks: Tensor) -> None:
        _, classes, bins = self._shape
        by_class = probs.T.is_contiguous()  # as pixels are. Either way they are read as they lie, without a copy.
        table = probs.T if by_class else probs
        flat, width = table.flatten(), max(1, table.shape[1])
        # An accelerator bins them all, since it would have to be waited for to learn how many are large.
        places = places_above(flat, 1 / bins) if flat.is_cpu else torch.arange(len(flat), device=flat.device)
        large = flat.index_select(0, places)
        rows = places.div(width, rounding_mode="trunc")
        if len(blocks) > 1:
            blocks = blocks[places % width if by_class else rows]
        labels = rows if by_class else places.sub(rows, alpha=width)
        cells = bin_of(large, bins).add_(labels.add_(blocks, alpha=classes), alpha=bins)
        if not flat.is_cpu:  # threads that add to one cell take turns, so small ones add 0 all over the table
            cells, large = cells.where(large > 1 / bins, places % math.prod(self._shape)), large * (large > 1 / bins)
        self.add("large", self._shape, cells, large)

    def compute(self, resampling: Resampling) -> Evaluation:
        if not self.total("count").any():
            return Evaluation({"classwise_ece": Estimate(math.nan)})
        joined = resample(self._blocks, resampling.groups, draws=min(200, len(resampling.weights) - 1))
        weights = joined.weights / (joined.weights @ self.total("count"))[:, None] / self.layout.classes
        expected = self.total("large").clone()
        expected[..., 0] += self.total("mass") - expected.sum(2)
        gaps = (self.total("hits") - expected).flatten(1)
        _, classes, bins = self._shape
        count, trials = self.total("count").sum(), independent_trials(self.total("count"), resampling)
        # Each probability is taken to lie in the middle of its bin, or at 0 in the first.
        complements = (1 - (torch.arange(bins) + 0.5) / bins).index_fill(0, torch.tensor(0), 1)
        by_chance = gaps_if_calibrated(expected.sum(0) * complements * trials / count, 1 / (trials * classes))
        room = 2 * unseen_share(trials).item() / classes  # a mistake opens a gap in two classes
        return Evaluation({"classwise_ece": summed_gaps(weights @ gaps[:, gaps.any(0)], joined, by_chance, room)})
