"""Counting a piece of an image's pixels once, for all the tallies that go by class and bin."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from surefoot.core.metric import Layout, Outcomes, sums_by_cell
from surefoot.metrics.calibration import Calibration, bin_of
from surefoot.metrics.per_class import PerClass


class Counts(NamedTuple):
    pixels: Tensor  # (predicted class, bin, wrong or right)
    confidence: Tensor  # of those, summed
    true: Tensor  # each class's pixels

    @property
    def found(self) -> Tensor:
        return self.pixels[..., 1].sum(1)


@dataclass(frozen=True)
class Piece:
    """Each piece of outcomes comes from one image, and has this among its extras."""

    foreground: Tensor  # whether each class is
    position: Tensor  # of its image, as one entry
    block: Tensor
    last: bool  # of its image
    agreement: Tensor | None  # between the passes or members on its image
    counts: dict[Layout, Counts] = field(default_factory=dict)


def counted(outcomes: Outcomes, layout: Layout) -> tuple[Piece, Counts]:
    piece, classes, bins = outcomes.extras["piece"], layout.classes, layout.bins
    if layout not in piece.counts:
        assert outcomes.truth is not None
        cells = bin_of(outcomes.confidence, bins).add_(outcomes.predicted, alpha=bins)
        cells = outcomes.correct.long().add_(cells, alpha=2)
        pixels, confidence = (
            sums_by_cell(cells, classes * bins * 2, outcomes.weighed(each)).view(classes, bins, 2).double()
            for each in (None, outcomes.confidence)
        )
        true = sums_by_cell(outcomes.truth, classes, outcomes.weights).double()
        piece.counts[layout] = Counts(pixels, confidence, true)
    return piece, piece.counts[layout]


class PixelCalibration(Calibration):
    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        self.add_to_block(piece.block, count=counts.pixels.sum(0), confidence=counts.confidence.sum(0))


class PixelsByClass(PerClass):
    def update(self, outcomes: Outcomes) -> None:
        piece, counts = counted(outcomes, self.layout)
        self.add_to_block(piece.block, support=counts.true, found=counts.found)
        for name, table in (("count", counts.pixels), ("confidence", counts.confidence)):
            self.sums[name] = table + self.sums.get(name, 0)
