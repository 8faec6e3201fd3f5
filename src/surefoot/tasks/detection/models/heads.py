"""What a detector's network returns. Every tensor has a fixed shape, so passes can be stacked and replayed.

Corners are shares of the image here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import sent
from surefoot.tasks.detection.boxes import ORDINARY, Objects, from_centres, padded

_CENTRE_SCALE, _SIZE_SCALE = 10, 5  # of SSD's offsets
_NEGATIVES = 3  # the hardest background anchors that are learned from, for each positive one
_MOST_PAIRS = 1 << 24  # of objects and anchors, whose overlaps are held at a time


class Anchored(NamedTuple):
    """SSD's heads (Liu et al. 2016). Class 0 is the background."""

    logits: Tensor  # (N, anchors, classes)
    offsets: Tensor
    anchors: Tensor  # (N, anchors, 4) centres and sizes, the same for every image

    def decoded(self) -> tuple[Tensor, Tensor]:
        """Each anchor's corners and class probabilities. A CPU is many times quicker with the long axis last."""
        centres, sizes = self.anchors[(0,) * (self.anchors.dim() - 2)].T.contiguous().chunk(2)
        moves, growth = self.offsets.mT.contiguous().chunk(2, -2)
        middles = torch.addcmul(centres, moves, sizes / _CENTRE_SCALE)
        halves = (growth / _SIZE_SCALE).clamp_(max=4.135).exp_().mul_(sizes / 2)
        probs = self.logits.mT.softmax(-2).mT if self.logits.shape[-1] < 16 else self.logits.softmax(-1)
        return torch.cat([middles - halves, middles + halves], dim=-2).clamp_(0, 1).mT, probs

    def loss(self, targets: Sequence[Objects], labels: Tensor) -> Tensor:
        """The multibox loss. `labels` is the network's number for each class."""
        anchors, labels = self.anchors[0].float(), sent(labels, self.logits.device)
        table, frames = padded(targets, anchors.device)
        table[..., :4] /= frames
        parts = table.split(max(1, _MOST_PAIRS // (table.shape[1] * len(anchors))))
        wanted, offsets = map(torch.cat, zip(*(_assign(part, anchors, labels) for part in parts), strict=True))
        positive = wanted > 0
        surprise = functional.cross_entropy(self.logits.float().mT, wanted, reduction="none")
        hardness = surprise.detach().masked_fill(positive, -1).argsort(1, descending=True).argsort(1)
        chosen = positive | (hardness < _NEGATIVES * positive.sum(1, keepdim=True).clamp(min=1))
        errors = (self.offsets.float() - offsets).where(positive[..., None], 0)
        misplaced = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum")
        return (surprise.where(chosen, 0).sum() + misplaced) / positive.sum().clamp(min=1)


def _assign(table: Tensor, anchors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's label and offsets: those of an object that it overlaps by half, or whose best anchor it is."""
    from torchvision.ops import box_iou

    sides = table[..., 2:4] - table[..., :2]
    learnable = (table[..., 5] == ORDINARY) & (sides.amin(-1) > 0.004)  # a stray click is no object
    overlaps = box_iou(table[..., :4], from_centres(anchors)).masked_fill_(~learnable[..., None], -1)
    best, nearest = overlaps.max(1)
    claimants = torch.arange(table.shape[1], device=table.device).where(learnable, -1)
    claimed = torch.full_like(nearest, -1).scatter_reduce_(1, overlaps.argmax(2), claimants, "amax")
    own = table.gather(1, claimed.where(claimed >= 0, nearest)[..., None].expand(-1, -1, 6))
    positive = (claimed >= 0) | (best >= 0.5)
    (near, far), (centres, sizes) = own[..., :4].chunk(2, -1), anchors.chunk(2, 1)
    offsets = [((near + far) / 2 - centres) / sizes * _CENTRE_SCALE, ((far - near) / sizes).log() * _SIZE_SCALE]
    return labels[own[..., 4].long() * positive] * positive, torch.cat(offsets, dim=-1)


class Queries(NamedTuple):
    """DETR's heads: each query names one class, or with its last logit none. They need no NMS."""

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


class Listed(NamedTuple):
    """Finished boxes from a model that is a black box, padded with scores of -1."""

    corners: Tensor  # (N, boxes, 4)
    labels: Tensor
    scores: Tensor


Heads = Anchored | Queries | SigmoidQueries
