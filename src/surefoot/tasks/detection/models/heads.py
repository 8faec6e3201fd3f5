"""What a wrapped detector returns. Every tensor has a fixed shape, so that several passes can be stacked.

Box coordinates here are shares of the image's width and height.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.tasks.detection.boxes import from_centres

CENTRE_SCALE, SIZE_SCALE = 10, 5  # what SSD multiplies its offsets by


class Anchored(NamedTuple):
    """SSD's heads (Liu et al. 2016). Class 0 is the background."""

    logits: Tensor  # (N, anchors, classes)
    offsets: Tensor
    anchors: Tensor  # (N, anchors, 4) centres and sizes, the same for every image

    def decoded(self) -> tuple[Tensor, Tensor]:
        """Return each anchor's corners and class probabilities.

        The work is done with the anchors on the last axis, which is many times quicker on a CPU.
        """
        centres, sizes = self.anchors[(0,) * (self.anchors.dim() - 2)].T.contiguous().chunk(2)
        moves, growth = self.offsets.mT.contiguous().chunk(2, -2)
        middles = torch.addcmul(centres, moves, sizes / CENTRE_SCALE)
        halves = (growth / SIZE_SCALE).clamp_(max=4.135).exp_().mul_(sizes / 2)
        probs = self.logits.mT.softmax(-2).mT if self.logits.shape[-1] < 16 else self.logits.softmax(-1)
        return torch.cat([middles - halves, middles + halves], dim=-2).clamp_(0, 1).mT, probs


class Queries(NamedTuple):
    """DETR's heads. Each query names one class, or no object with its last logit. They need no NMS."""

    logits: Tensor  # (N, queries, classes + 1)
    boxes: Tensor  # centres and sizes

    def decoded(self) -> tuple[Tensor, Tensor]:
        return from_centres(self.boxes), self.logits.softmax(-1)[..., :-1]


class SigmoidQueries(NamedTuple):
    """The heads of DETR's successors, where a query scores each class by itself."""

    logits: Tensor
    boxes: Tensor

    def decoded(self) -> tuple[Tensor, Tensor]:
        return from_centres(self.boxes), self.logits.sigmoid()


class Cells(NamedTuple):
    """YOLO's heads, with an anchor at each cell of a grid. An anchor names only its likeliest class."""

    logits: Tensor  # (N, anchors, classes)
    boxes: Tensor  # centres and sizes

    def decoded(self) -> tuple[Tensor, Tensor]:
        return from_centres(self.boxes), self.logits.sigmoid()


class EndToEndCells(Cells):
    """The heads of YOLOv10 and YOLO26 that were trained to give one box an object."""


class FinishedBoxes(NamedTuple):
    """The boxes of a detector whose heads cannot be reached. Rows of padding have the score -1."""

    corners: Tensor  # (N, boxes, 4)
    labels: Tensor
    scores: Tensor


Heads = Anchored | Queries | SigmoidQueries | Cells


class Selection(NamedTuple):
    """How boxes are picked from one kind of heads."""

    anchored: bool = False  # a row means the same place in every pass and member, so that rows can be averaged
    one_class: bool = False  # a row gives a box only for its likeliest class
    suppressed: bool = False  # NMS follows
    clipped: bool = False  # the boxes that are kept are then cut off at the image's edges


SELECTIONS: dict[type, Selection] = {
    Anchored: Selection(anchored=True, suppressed=True),
    Queries: Selection(one_class=True),
    SigmoidQueries: Selection(),
    Cells: Selection(anchored=True, one_class=True, suppressed=True, clipped=True),
    EndToEndCells: Selection(anchored=True, clipped=True),
}
