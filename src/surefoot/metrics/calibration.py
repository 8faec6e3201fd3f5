"""Calibration in equal-width bins (Naeini et al. 2015; Guo et al. 2017; class-wise: Kull et al. 2019)."""

import math
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor

from surefoot.core.metric import (
    Estimate,
    Evaluation,
    Metric,
    MetricInfo,
    Outcomes,
    Resampling,
    condensed,
    few_places_above,
)
from surefoot.metrics.intervals import proportion, resample, summed_gaps
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import chance_calibration_error, effective_sample_size, zero_count_bound

# A probability of 0.9 that went through log and exp in float32 must not slip over the edge at 0.9.
_EDGE_SLACK = 1 - 4e-7


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    """Return each confidence's bin. Bins are of equal width and closed on the right, and 0 joins the first."""
    return (confidence * (bins * _EDGE_SLACK)).int().long()  # on a CPU, two steps are quicker than one


def bin_edges(bins: int, like: Tensor) -> Tensor:
    """Return the edges between the bins of `bin_of`, on the device of `like`."""
    return torch.arange(1, bins, dtype=like.dtype, device=like.device).div_(bins * _EDGE_SLACK)


def calibration_error(
    gaps: Tensor, counts: Tensor, confidences: Tensor, resampling: Resampling, exact: float | None = None
) -> Estimate:
    """Compute an expected calibration error and its interval, from three tables of shape (blocks, bins).

    Args:
        gaps: The number of right answers, less the sum of the confidences.
        counts: The number of answers.
        confidences: The sum of the confidences.
        resampling: The bootstrap over those blocks.
        exact: The value to report, if the tables only approximate it.
    """
    answers, count, confidence = counts.sum(1), counts.sum(0), confidences.sum(0)
    sample_size = effective_sample_size(answers, resampling, (gaps + confidences).sum(1).round())
    variances = confidence * (1 - confidence / count) * sample_size / count.sum()
    drawn = resampling.weights @ torch.column_stack([gaps, answers])
    weighted = drawn[:, :-1] / drawn[:, -1:]
    by_chance = chance_calibration_error(variances, 1 / sample_size)
    return summed_gaps(weighted, resampling, by_chance, zero_count_bound(sample_size).item(), exact)


class Binned(Metric):
    """The base of accumulators that count answers by confidence bin, separately for each block or each class."""

    def bin(self, rows: Tensor, row_count: int, outcomes: Outcomes) -> None:
        """Count the outcomes. `rows` gives each one's row of the table, such as its block or its predicted class."""
        shape = (row_count, self.layout.bins, 2)  # wrong and right
        cells = bin_of(outcomes.confidence, self.layout.bins).add_(rows, alpha=self.layout.bins)
        cells = outcomes.correct.long().add_(cells, alpha=2)
        self.add("count", shape, cells, outcomes.weights)
        self.add("confidence", shape, cells, outcomes.weighted(outcomes.confidence))

    def binned(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the answers, the right answers and the summed confidence, each as (rows, bins)."""
        counts = self.total("count")
        return counts.sum(2), counts[..., 1], self.total("confidence").sum(2)


@reports(
    "calibration",
    MetricInfo("ece", "ECE", "lower", "percent", "Expected calibration error: how far confidence is from accuracy."),
    MetricInfo("mce", "MCE", "lower", "percent", "The widest gap between confidence and accuracy in any bin."),
)
class Calibration(Binned):
    """Computes `ece`, the mean of |accuracy − mean confidence| over bins weighted by size, and `mce`, the largest.

    The detail `reliability` has a column for each bin and five rows: the count, the mean confidence, the accuracy and
    the two ends of its interval. `ece_if_calibrated` is the ECE that a perfectly calibrated model with these
    confidences would have by chance, on average.
    """

    def update(self, outcomes: Outcomes) -> None:
        self.bin(outcomes.blocks, self.layout.blocks, outcomes)

    def values(self, resampling: Resampling) -> dict[str, float]:
        counts, hits, confidences = (table.sum(0) for table in self.binned())
        gaps = (hits - confidences).abs()
        largest = (gaps / counts)[counts > 0]
        return {"ece": (gaps.sum() / counts.sum()).item(), "mce": largest.max().item() if len(largest) else math.nan}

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
        # The largest gap usually lies in a bin with few answers, where the bootstrap shows no spread. So the interval
        # comes from simultaneous Wilson intervals of all the bins.
        tables = self.binned()
        used = tables[0].sum(0) > 0
        if not used.any():
            return Estimate(math.nan)
        counts, hits, confidences = (table[:, used] for table in tables)
        simultaneous = NormalDist().inv_cdf(1 - 0.025 / counts.shape[1])
        gap, low, high = proportion(hits, counts, resampling, simultaneous) - confidences.sum(0) / counts.sum(0)
        nearest, farthest = low.maximum(-high).clamp(min=0), high.maximum(-low)
        # An empty bin may have any gap. Only those above 0.5 count, since two classes cannot fill the others.
        edges = torch.arange(1, len(used) + 1) / len(used)
        unseen = edges.where(~used & (edges > 0.5), 0).max().item()
        return Estimate(gap.abs().max().item(), nearest.max().item(), max(farthest.max().item(), unseen))


@reports(
    "calibration",
    MetricInfo("classwise_ece", "class-wise ECE", "lower", "fine", "The ECE of each class's probability, averaged."),
)
class ClasswiseCalibration(Metric):
    """Computes `classwise_ece`: the ECE of each class's probability over all answers, averaged over classes."""

    needs: ClassVar[tuple[str, ...]] = ("probs", "truth")

    @property
    def _blocks(self) -> int:
        # Blocks are joined when classes are many, to bound the table.
        return min(self.layout.blocks, max(20, (1 << 15) // (self.layout.classes * self.layout.bins)))

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self._blocks, self.layout.classes, self.layout.bins

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.probs is not None and outcomes.truth is not None
        probs, truth, blocks = outcomes.probs(), outcomes.truth, condensed(outcomes.blocks)
        self.add_probabilities(probs, blocks, outcomes.weights)
        self.add_members(probs.T.gather(0, truth[None])[0], truth, blocks, outcomes.weights)

    def add_probabilities(self, probs: Tensor, blocks: Tensor, weights: Tensor | None = None) -> None:
        """Add (answers, classes) probabilities. `blocks` has an entry for each answer, or one for them all."""
        blocks = blocks % self._blocks
        # Nearly all probabilities lie in the first bin, so only the larger ones are binned. The first bin's sum is the
        # total less theirs.
        self._add_mass(probs, blocks)
        self._add_large(probs, blocks)
        self.add("count", (self._blocks,), blocks.expand(len(probs)), weights)

    def add_members(self, probs: Tensor, classes: Tensor, blocks: Tensor, weights: Tensor | None = None) -> None:
        """Add true members of these classes, each with the probability that it was given for its class."""
        rows, bins = classes + blocks % self._blocks * self.layout.classes, self.layout.bins
        self.add("hits", self._shape, bin_of(probs, bins).add_(rows, alpha=bins), weights)

    def add_binned(self, blocks: Tensor, probs: Tensor, members: Tensor) -> None:
        """Add (rows, classes, bins) sums of the probabilities, and counts of the true members, with a block a row."""
        tables = {"mass": probs.sum(2), "large": probs, "hits": members, "count": members.sum((1, 2))}
        self.add_rows(blocks % self._blocks, self._blocks, **tables)

    def _add_mass(self, probs: Tensor, blocks: Tensor) -> None:
        added = probs.T.sum(1)[None] if len(blocks) == 1 else probs
        mass = probs.new_zeros(self._shape[:2]).index_add_(0, blocks, added).flatten()
        self.add("mass", self._shape[:2], torch.arange(len(mass), device=mass.device), mass)

    def _add_large(self, probs: Tensor, blocks: Tensor) -> None:
        _, classes, bins = self._shape
        by_class = probs.T.is_contiguous()  # true for pixels; either layout is read without a copy
        table = probs.T if by_class else probs
        flat, width = table.flatten(), max(1, table.shape[1])
        # A GPU bins them all, since picking out the large ones would force it to synchronise.
        places = few_places_above(flat, 1 / bins) if flat.is_cpu else torch.arange(len(flat), device=flat.device)
        large = flat.index_select(0, places)
        rows = places.div(width, rounding_mode="trunc")
        if len(blocks) > 1:
            blocks = blocks[places % width if by_class else rows]
        labels = rows if by_class else places.sub(rows, alpha=width)
        cells = bin_of(large, bins).add_(labels.add_(blocks, alpha=classes), alpha=bins)
        if not flat.is_cpu:  # atomic adds to one cell are slow, so the small ones add 0 to scattered cells
            cells, large = cells.where(large > 1 / bins, places % math.prod(self._shape)), large * (large > 1 / bins)
        self.add("large", self._shape, cells, large)

    def _expected(self) -> Tensor:
        """Return the (blocks, classes, bins) sums of the probabilities."""
        expected = self.total("large").clone()
        expected[..., 0] += self.total("mass") - expected.sum(2)
        return expected

    def values(self, resampling: Resampling) -> dict[str, float]:
        gaps = (self.total("hits") - self._expected()).sum(0)
        return {"classwise_ece": (gaps.abs().sum() / self.total("count").sum() / self.layout.classes).item()}

    def compute(self, resampling: Resampling) -> Evaluation:
        if not self.total("count").any():
            return Evaluation({"classwise_ece": Estimate(math.nan)})
        joined = resample(self._blocks, resampling.groups, draws=min(200, len(resampling.weights) - 1))
        weights = joined.weights / (joined.weights @ self.total("count"))[:, None] / self.layout.classes
        expected = self._expected()
        gaps = (self.total("hits") - expected).flatten(1)
        _, classes, bins = self._shape
        count, sample_size = self.total("count").sum(), effective_sample_size(self.total("count"), resampling)
        # Each probability is taken to lie in the middle of its bin, or at 0 in the first.
        complements = (1 - (torch.arange(bins) + 0.5) / bins).index_fill(0, torch.tensor(0), 1)
        by_chance = chance_calibration_error(
            expected.sum(0) * complements * sample_size / count, 1 / (sample_size * classes)
        )
        margin = 2 * zero_count_bound(sample_size).item() / classes  # a mistake opens a gap in two classes
        return Evaluation({"classwise_ece": summed_gaps(weights @ gaps[:, gaps.any(0)], joined, by_chance, margin)})
