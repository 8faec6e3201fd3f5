"""Counts an image's pixels by class and confidence bin once, for all the accumulators that need those counts."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from surefoot.core.metric import Layout, Outcomes, sums_by_cell
from surefoot.metrics.calibration import Calibration, bin_of
from surefoot.metrics.per_class import PerClass


class PixelCounts(NamedTuple):
    """The counts of one piece of an image."""

    pixels: Tensor  # (predicted class, bin, wrong or right)
    confidence: Tensor  # the sum of those pixels' confidences
    true: Tensor  # the number of each class's pixels in the mask

    @property
    def found(self) -> Tensor:
        """The number of each class's pixels that are predicted rightly."""
        return self.pixels[..., 1].sum(1)


@dataclass(frozen=True)
class Piece:
    """Describes the run of one image's pixels that some outcomes come from. It is their `extras["piece"]`."""

    foreground: Tensor  # (classes,) booleans: all but the background class
    position: Tensor  # the position of its image, as a single entry
    block: Tensor
    last: bool  # whether it is the last piece of its image
    agreement: Tensor | None  # the Dice between the passes or members on its image
    counts: dict[Layout, PixelCounts] = field(default_factory=dict)


def counted(outcomes: Outcomes, layout: Layout) -> tuple[Piece, PixelCounts]:
    """Return the piece that these outcomes come from, and its counts, which are computed on the first call."""
    piece, classes, bins = outcomes.extras["piece"], layout.classes, layout.bins
    if layout not in piece.counts:
        assert outcomes.truth is not None
        cells = bin_of(outcomes.confidence, bins).add_(outcomes.predicted, alpha=bins)
        cells = outcomes.correct.long().add_(cells, alpha=2)
        pixels, confidence = (
            sums_by_cell(cells, classes * bins * 2, outcomes.weighted(each)).view(classes, bins, 2).double()
            for each in (None, outcomes.confidence)
        )
        true = sums_by_cell(outcomes.truth, classes, outcomes.weights).double()
        piece.counts[layout] = PixelCounts(pixels, confidence, true)
    return piece, piece.counts[layout]


class PixelCalibration(Calibration):
    """A `Calibration` that reads the shared counts."""

    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        self.add_to_block(piece.block, count=counts.pixels.sum(0), confidence=counts.confidence.sum(0))


class PixelsByClass(PerClass):
    """A `PerClass` that reads the shared counts."""

    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        self.add_to_block(piece.block, support=counts.true, found=counts.found)
        for name, table in (("count", counts.pixels), ("confidence", counts.confidence)):
            self.sums[name] = table + self.sums.get(name, 0)
