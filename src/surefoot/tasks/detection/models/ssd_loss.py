"""The loss with which an SSD is trained (Liu et al. 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.tasks.detection.boxes import ORDINARY, Objects, from_centres, padded
from surefoot.tasks.detection.models.heads import CENTRE_SCALE, SIZE_SCALE, Anchored

_NEGATIVES = 3  # how many of the hardest background anchors count, for each positive anchor
_MOST_PAIRS = 1 << 24  # how many (object, anchor) overlaps are in memory at a time


def multibox_loss(heads: Anchored, targets: Sequence[Objects], labels: Tensor) -> Tensor:
    """Return SSD's loss with hard negative mining. `labels` holds the network's label for each class."""
    anchors, labels = heads.anchors[0].float(), to_device(labels, heads.logits.device)
    table, frames = padded(targets, anchors.device)
    table[..., :4] /= frames
    parts = table.split(max(1, _MOST_PAIRS // (table.shape[1] * len(anchors))))
    wanted, offsets = map(torch.cat, zip(*(_assign(part, anchors, labels) for part in parts), strict=True))
    positive = wanted > 0
    losses = functional.cross_entropy(heads.logits.float().mT, wanted, reduction="none")
    hardness = losses.detach().masked_fill(positive, -1).argsort(1, descending=True).argsort(1)
    chosen = positive | (hardness < _NEGATIVES * positive.sum(1, keepdim=True).clamp(min=1))
    errors = (heads.offsets.float() - offsets).where(positive[..., None], 0)
    misplaced = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum")
    return (losses.where(chosen, 0).sum() + misplaced) / positive.sum().clamp(min=1)


def _assign(table: Tensor, anchors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each anchor's target label and offsets, from an object that it overlaps by half or fits best."""
    from torchvision.ops import box_iou

    sides = table[..., 2:4] - table[..., :2]
    learnable = (table[..., 5] == ORDINARY) & (sides.amin(-1) > 0.004)  # a stray click is no object
    overlaps = box_iou(table[..., :4], from_centres(anchors)).masked_fill_(~learnable[..., None], -1)
    best, nearest = overlaps.max(1)
    object_numbers = torch.arange(table.shape[1], device=table.device).where(learnable, -1)
    best_for = torch.full_like(nearest, -1).scatter_reduce_(1, overlaps.argmax(2), object_numbers, "amax")
    own = table.gather(1, best_for.where(best_for >= 0, nearest)[..., None].expand(-1, -1, 6))
    positive = (best_for >= 0) | (best >= 0.5)
    (near, far), (centres, sizes) = own[..., :4].chunk(2, -1), anchors.chunk(2, 1)
    offsets = [((near + far) / 2 - centres) / sizes * CENTRE_SCALE, ((far - near) / sizes).log() * SIZE_SCALE]
    return labels[own[..., 4].long() * positive] * positive, torch.cat(offsets, dim=-1)
