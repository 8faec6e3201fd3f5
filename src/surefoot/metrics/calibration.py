"""Calibration in equal-width bins (Naeini et al. 2015; Guo et al. 2017; class-wise: Kull et al. 2019)."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from surefoot.core.tally import Estimate, Evaluation, Outcomes, Resampling, Tally, condensed, places_above
from surefoot.metrics.intervals import proportion, resample, summed_gaps

# A probability of 0.9 that went through log and exp in float32 must not slip over the edge at 0.9.
_EDGE_SLACK = 1 - 4e-7


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    """Equal bins, closed on the right; 0 joins the first."""
    return (confidence * (bins * _EDGE_SLACK)).long()


class Binned(Tally):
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
        weights = resampling.weights
        gaps = weights @ (hits - confidences) / (weights @ counts.sum(1))[:, None]
        count = counts.sum(0)
        confidence = confidences.sum(0) / count
        spread = (count * confidence * (1 - confidence)).clamp(min=0).sqrt().nansum() / count.sum()
        details = {
            "reliability": torch.cat([torch.stack([count, confidence]), proportion(hits, counts, resampling)]),
            "ece_if_calibrated": spread * math.sqrt(2 / math.pi),
        }
        return Evaluation({"ece": summed_gaps(gaps, resampling), "mce": self._largest_gap(resampling)}, details)

    def _largest_gap(self, resampling: Resampling) -> Estimate:
        # The largest gap usually lies in a bin of a few answers, where resampling shows no spread at all.
        used = self.binned()[0].sum(0) > 0
        if not used.any():
            return Estimate(math.nan)
        counts, hits, confidences = (table[:, used] for table in self.binned())
        simultaneous = NormalDist().inv_cdf(1 - 0.025 / counts.shape[1])
        gap, low, high = proportion(hits, counts, resampling, simultaneous) - confidences.sum(0) / counts.sum(0)
        nearest, farthest = low.maximum(-high).clamp(min=0), high.maximum(-low)
        return Estimate(gap.abs().max().item(), nearest.max().item(), farthest.max().item())


class ClasswiseCalibration(Tally):
    """`classwise_ece`: the mean over classes of the ECE of that class's probability, over all answers."""

    metrics = ("classwise_ece",)

    @property
    def _blocks(self) -> int:
        # Blocks are joined when classes are many, to bound the table.
        return min(self.layout.blocks, max(20, (1 << 15) // (self.layout.classes * self.layout.bins)))

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.probs is not None and outcomes.truth is not None
        probs = outcomes.probs().T
        truth = outcomes.truth
        blocks = condensed(outcomes.blocks) % self._blocks
        classes, bins = self.layout.classes, self.layout.bins
        shape, firsts = (self._blocks, classes, bins), blocks * classes
        # Nearly all probabilities lie in the first bin. It gets what the few others leave of their total.
        if len(blocks) == 1:
            self.add("mass", shape[:2], firsts + torch.arange(classes, device=blocks.device), probs.sum(1))
        else:
            mass = probs.new_zeros(shape[:2]).index_add_(0, blocks, probs.T).flatten()
            self.add("mass", shape[:2], torch.arange(len(mass), device=mass.device), mass)
        by_class = probs.is_contiguous()  # as pixels are; an image's classes lie together, and are not copied apart
        flat = (probs if by_class else probs.T).flatten()
        # An accelerator bins them all, since it would have to be waited for to learn how many are large.
        places = places_above(flat, 1 / bins) if flat.is_cpu else torch.arange(len(flat), device=flat.device)
        large = flat.index_select(0, places)
        width = max(1, len(truth)) if by_class else classes
        rows = places.div(width, rounding_mode="trunc")
        cells = rows if by_class else places - rows * width
        cells += firsts if len(blocks) == 1 else firsts[places - rows * width if by_class else rows]
        cells = bin_of(large, bins).add_(cells, alpha=bins)
        if not flat.is_cpu:  # threads that add to one cell take turns, so small ones add 0 all over the table
            cells, large = cells.where(large > 1 / bins, places % math.prod(shape)), large * (large > 1 / bins)
        self.add("large", shape, cells, large)
        hits = bin_of(probs.gather(0, truth[None])[0], bins).add_(truth + firsts, alpha=bins)
        self.add("hits", shape, hits, outcomes.weights)
        self.add("count", (self._blocks,), blocks.expand(len(truth)), outcomes.weights)

    def compute(self, resampling: Resampling) -> Evaluation:
        if not self.total("count").any():
            return Evaluation({"classwise_ece": Estimate(math.nan)})
        joined = resample(self._blocks, resampling.groups, draws=min(200, len(resampling.weights) - 1))
        weights = joined.weights / (joined.weights @ self.total("count"))[:, None] / self.layout.classes
        gaps = self.total("hits") - self.total("large")
        gaps[..., 0] -= self.total("mass") - self.total("large").sum(2)
        gaps = gaps.flatten(1)
        return Evaluation({"classwise_ece": summed_gaps(weights @ gaps[:, gaps.any(0)], joined)})
