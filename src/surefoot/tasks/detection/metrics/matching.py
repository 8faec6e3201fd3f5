"""Matches detections to objects by COCO's rules and by VOC's, for all the images of a batch at once.

Matching starts from the pairs that overlap. How those are found is all that differs between boxes and other shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot.tasks.detection.boxes import CROWD, ORDINARY, Array, Found, Objects, overlap
from surefoot.tasks.detection.shapes import Masks
from surefoot.tasks.detection.warping import nearest_possible

COCO_IOUS = np.linspace(0.5, 0.95, 10)
VOC_IOUS = (0.5, 0.75)
FALSE, HIT, IGNORED = 0, 1, 2  # a box's status
NEAR = 0.1  # under this IoU, a detection has nothing to do with an object
_MOST_CELLS = 1 << 20  # of one image's table of overlaps that are computed at a time
_MOST_PAIRS = 1 << 16  # overlaps are computed for this many pairs at a time


class Pairs(NamedTuple):
    """Pairs of a detection and an object, each by its row in the batch, with their IoUs."""

    box: Array
    object: Array
    iou: Array

    def take(self, which: Array) -> "Pairs":
        return Pairs(*(column[which] for column in self))

    def among(self, boxes: Array, objects: Array) -> "Pairs":
        """Keep the pairs of the boxes and objects of some whole images, which two masks mark, and number them anew."""
        kept = self.take(boxes[self.box])
        return kept._replace(box=boxes.cumsum()[kept.box] - 1, object=objects.cumsum()[kept.object] - 1)

    def best(self, count: int, of_objects: bool = False) -> tuple[Array, Array]:
        """For each of `count` boxes, return its highest IoU and that pair's object, or 0 and -1. Or the reverse."""
        own, other = (self.object, self.box) if of_objects else (self.box, self.object)
        iou, partner = np.zeros(count), np.full(count, -1)
        np.maximum.at(iou, own, self.iou)
        highest = np.flatnonzero(self.iou == iou[own])[::-1]  # of equals, the first is written last
        partner[own[highest]] = other[highest]
        return iou, partner


@dataclass(frozen=True)
class Matches:
    """The result of matching. Each array has a column for each box of the batch, in the order given."""

    coco: Array  # (IoU thresholds, boxes) statuses, with no cap on the boxes
    voc: Array
    partner: Array  # the object that a hit at IoU 0.5 found, counted through the batch; else -1
    iou: Array  # the IoU with that object, or 0
    place: Array  # its place by score among the boxes of its class in its image
    groups: Array  # a number for its class in its image
    pairs: Pairs  # those that could match: of one class, and with an IoU of at least 0.5

    def among(self, boxes: Array, objects: Array) -> "Matches":
        """Keep the boxes and objects of some whole images, which two masks mark, and number them anew."""
        numbers = np.append(objects.cumsum() - 1, -1)  # the last stands for no partner
        columns = {name: column[..., boxes] for name, column in vars(self).items() if name != "pairs"}
        return Matches(**columns | {"partner": numbers[columns["partner"]]}, pairs=self.pairs.among(boxes, objects))

    def coco_among(self, kinds: Array) -> Array:
        """Return what `coco` would be if the objects were of these kinds, which make some ordinary ones difficult.

        Only the groups in which a box has a choice of objects can be matched differently.
        """
        pairs, statuses = self.pairs, self.coco.copy()
        on_ignored = pairs.box[kinds[pairs.object] != ORDINARY]
        statuses[:, on_ignored] = (statuses[:, on_ignored] != FALSE) * np.int8(IGNORED)
        has_choice = np.bincount(pairs.box)[pairs.box] > 1
        again = pairs.take(np.isin(self.groups[pairs.box], self.groups[pairs.box[has_choice]]))
        boxes, renumbered = np.unique(again.box, return_inverse=True)
        statuses[:, boxes] = _coco(again._replace(box=renumbered), self.groups[boxes], self.place[boxes], kinds)[0]
        return statuses


def stacked(images: Sequence[Found] | Sequence[Objects]) -> tuple[torch.Tensor, Array]:
    """Concatenate the tables of all the images, and return the image of each row too."""
    owners = np.repeat(np.arange(len(images)), [image.table.shape[0] for image in images])
    return torch.cat([image.table for image in images]), owners


def near_pairs(found: Sequence[Any], truth: Sequence[Any], sizes: Array, crowds: Sequence[Array]) -> Pairs:
    """List the pairs of a detection and an object of any class whose IoU is at least `NEAR`.

    The IoU of masks is slow to measure, so an upper bound on it stands in its place.

    Args:
        found: The shapes of each image's detections.
        truth: The shapes of each image's objects, of the same kind.
        sizes: The number of each image's detections.
        crowds: Whether each of an image's objects is a crowd.
    """
    parts, first_box, first_object = [Pairs(np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0))], 0, 0
    for own, objects, size, crowd in zip(found, truth, sizes.tolist(), crowds, strict=True):
        step = max(1, _MOST_CELLS // max(1, len(crowd)))
        for start in range(0, size if len(crowd) else 0, step):
            some = own if size <= step else own.take(np.arange(start, min(start + step, size)))
            ious = some.highest_overlap(objects, crowd) if isinstance(some, Masks) else some.overlap(objects, crowd)
            rows, columns = (ious >= NEAR).nonzero()
            parts.append(Pairs(rows + (first_box + start), columns + first_object, ious[rows, columns]))
        first_box, first_object = first_box + size, first_object + len(crowd)
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def match(
    boxes: Array,
    box_images: Array,
    objects: Array,
    object_images: Array,
    sides: Array | None = None,
    near: Pairs | None = None,
) -> Matches:
    """Match each detection to the objects of its image and class.

    Args:
        boxes: The detections' `stacked` tables.
        box_images: The image of each.
        objects: The objects' `stacked` tables.
        object_images: The image of each.
        sides: For warped objects, their `Objects.sides`.
        near: The pairs of masks or oriented boxes that may match. Without them, the upright boxes are compared.
    """
    # A group is one class in one image. Only a box and an object of the same group can match.
    span = int(max(boxes[:, 4].max(initial=0), objects[:, 4].max(initial=0))) + 1
    groups = box_images * span + boxes[:, 4].astype(int)
    object_groups = object_images * span + objects[:, 4].astype(int)
    # Complex numbers sort by their real part, then the other: one quick pass over nearly sorted keys.
    order = np.argsort(groups - 1j * boxes[:, 5], kind="stable")
    place = np.empty(len(boxes), dtype=int)
    place[order] = _places(groups[order])
    if near is None:
        pairs = _overlapping(boxes, groups, objects, object_groups, sides)
    else:
        pairs = near.take((near.iou >= 0.5) & (groups[near.box] == object_groups[near.object]))
    kinds = objects[:, 5].astype(int)
    coco, partner, iou = _coco(pairs, groups, place, kinds)
    return Matches(coco, _voc(pairs, place, kinds), partner, iou, place, groups, pairs)


def _starts(keys: Array) -> Array:
    """Find where each run of equal keys starts. No key may be negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def _places(keys: Array) -> Array:
    """Number the keys within each run of equal keys, from 0."""
    starts = _starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def _overlapping(boxes: Array, groups: Array, objects: Array, object_groups: Array, sides: Array | None) -> Pairs:
    """List the pairs of a box and an object of the same group whose IoU is at least 0.5."""
    order = np.argsort(object_groups, kind="stable")
    first, last = (np.searchsorted(object_groups[order], groups, side) for side in ("left", "right"))
    active = np.flatnonzero(last > first)
    parts = []
    for some in np.split(active, _starts(np.cumsum((last - first)[active]) // _MOST_PAIRS)[1:]):
        box = np.repeat(some, last[some] - first[some])
        other = order[first[box] + _places(box)]
        own, rows = boxes.take(box, axis=0), objects.take(other, axis=0)
        if sides is not None:
            close = overlap(own, rows, crowd=True) > 0.25  # no other pair can reach 0.5, so they are spared the work
            fitted = np.flatnonzero(close & (rows[:, 5] != CROWD))
            rows[fitted, :4] = nearest_possible(own[fitted, :4], rows[fitted, :4], sides[other[fitted]])
        pairs = Pairs(box, other, overlap(own, rows, rows[:, 5] == CROWD))
        parts.append(pairs.take(pairs.iou >= 0.5))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _coco(pairs: Pairs, groups: Array, place: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """Let each box in turn take the best free object, preferring ordinary ones. All groups take their turns at once."""
    contenders = np.unique(pairs.box)
    contenders = contenders[np.lexsort((place[contenders], groups[contenders]))]
    turn = np.zeros(len(place), dtype=int)
    turn[contenders] = _places(groups[contenders])
    pairs = pairs.take(
        np.lexsort((-pairs.object, -pairs.iou, kinds[pairs.object] != ORDINARY, pairs.box, turn[pairs.box]))
    )
    statuses = np.zeros((len(COCO_IOUS), len(place)), dtype=np.int8)
    taken = np.zeros((len(kinds), len(COCO_IOUS)), dtype=bool)
    partner, iou = np.full(len(place), -1), np.zeros(len(place))
    for indices in np.split(np.arange(len(pairs.box)), _starts(turn[pairs.box]))[1:]:
        now = pairs.take(indices)
        free = (now.iou[:, None] >= COCO_IOUS) & ~taken[now.object]
        first = np.minimum.reduceat(np.where(free, np.arange(len(free))[:, None], len(free)), _starts(now.box))
        contender, level = np.nonzero(first < len(free))
        chosen = now.take(first[contender, level])
        kind = kinds[chosen.object]
        taken[chosen.object, level] = kind != CROWD
        statuses[level, chosen.box] = np.where(kind == ORDINARY, HIT, IGNORED)
        hits = chosen.take((level == 0) & (kind == ORDINARY))
        partner[hits.box], iou[hits.box] = hits.object, hits.iou
    return statuses, partner, iou


def _voc(pairs: Pairs, place: Array, kinds: Array) -> Array:
    """Each box tries only the object that it overlaps most, and is false if a better box got there first."""
    pairs = pairs.take(np.lexsort((pairs.object, -pairs.iou, kinds[pairs.object] == CROWD, pairs.box)))
    pairs = pairs.take(_starts(pairs.box))
    pairs = pairs.take(np.lexsort((place[pairs.box], pairs.object)))
    statuses = np.zeros((len(VOC_IOUS), len(place)), dtype=np.int8)
    for row, least in zip(statuses, VOC_IOUS, strict=True):
        close = pairs.take(pairs.iou >= least)
        row[close.box[_starts(close.object)]] = HIT
        row[close.box[kinds[close.object] != ORDINARY]] = IGNORED
    return statuses
