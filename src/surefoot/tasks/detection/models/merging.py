"""Merging the passes of one or more detectors into one list of boxes for each image.

Anchored heads are averaged anchor by anchor before NMS. Other detectors' finished boxes are clustered by overlap.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from hotcoco.primitives import bbox_iou
from torch import Tensor

from surefoot.core.devices import constant, to_cpu
from surefoot.core.errors import InputError
from surefoot.core.pipeline import Raw
from surefoot.tasks.detection.boxes import Array, Found, overlap
from surefoot.tasks.detection.models.heads import SELECTIONS, FinishedBoxes, Selection
from surefoot.tasks.detection.models.instances import At, Corners, FinishedInstances, Prototypes, RawShapes, ShapedHeads
from surefoot.tasks.detection.models.oriented_nms import oriented_nms
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.shapes import OrientedBoxes, joined

_CANDIDATES = 20  # NMS is given so many candidates for each box wanted
_WINDOW, _BLOCK = 512, 64  # it looks at so many of them at a time, and settles so many in one step
_CLASS_SPACING = 16  # in sides of the image
_MASK_PASSES = 5  # masks are averaged over the first so many passes or members, whose prototypes are all held


class Shortlist(NamedTuple):
    """Decoded heads, with their best (anchor or query, label) pairs. Each tensor is (passes, N, ...)."""

    scores: Tensor  # in falling order, and -1 where there are too few
    cells: Tensor  # each score's position in the flattened probabilities
    corners: Tensor
    probs: Tensor
    logits: Tensor
    spread: Tensor | None  # each corner's standard deviation between passes
    shapes: RawShapes | None
    selection: Selection


@dataclass(frozen=True)
class Merger:
    """Merges passes in two steps: `shortlists` runs on the device without waiting for it, and `boxes` on the CPU."""

    numbers: tuple[int, ...]  # the class of each of the network's labels, or -1
    options: DetectionOptions

    @cached_property
    def labels(self) -> list[int]:
        """The network's label for each class. If two labels share a class, the first is an unused category heading."""
        last = {number: label for label, number in enumerate(self.numbers) if number >= 0}
        return [last[number] for number in sorted(last)]

    def shortlists(self, passes: Iterable[Raw]) -> list[Raw]:
        """Reduce the passes to their best candidates, in tensors of fixed shapes."""
        rest = iter(passes)
        first, merge = next(rest), self.options.merge
        chunks, selection = chain([first], rest), SELECTIONS.get(type(_parts(first)[0]))
        if selection is None:
            if merge != "heads":
                return list(chunks)
            raise InputError("This detector gives only finished boxes, so it has no heads. Set task.merge = clusters.")
        if merge == "heads" or (merge == "auto" and selection.anchored):
            return [self._shortlist(selection, *_averaged(chunks))]
        each = (self._shortlist(selection, *_decoded(chunk)) for chunk in chunks)
        if selection.anchored:  # the anchors of all the passes are too many to hold
            return [found for shortlist in each for found in self._each_pass(to_cpu(shortlist))]
        return list(each)

    def boxes(self, shortlists: Iterable[Raw]) -> list[Found]:
        """Return each image's boxes, clustered over the passes if there are still several."""
        by_pass = [found for chunk in shortlists for found in self._each_pass(chunk)]
        if len(by_pass) == 1:
            return by_pass[0]
        return [clustered(lists, self.options.cluster_iou, self.options.votes) for lists in zip(*by_pass, strict=True)]

    def _shortlist(
        self,
        selection: Selection,
        corners: Tensor,
        probs: Tensor,
        logits: Tensor,
        spread: Tensor | None,
        shapes: RawShapes | None,
    ) -> Shortlist:
        unwanted, count = constant(self.numbers, probs) < 0, len(self.numbers)
        most = self.options.most_boxes * (_CANDIDATES if selection.suppressed else 1)
        if selection.one_class:
            scores, labels = probs.max(-1)
            scores, rows = scores.masked_fill(unwanted[labels], -1).topk(min(most, scores.shape[2]))
            cells = rows * count + labels.gather(2, rows)
        else:
            scores, cells = probs.masked_fill(unwanted, -1).flatten(2).topk(min(most, probs.shape[2] * count))
        return Shortlist(scores, cells, corners, probs, logits, spread, shapes, selection)

    def _each_pass(self, chunk: Raw) -> list[list[Found]]:
        if isinstance(chunk, list):  # finished already, as saved boxes are
            return [chunk]
        chunk, shapes = chunk if isinstance(chunk, FinishedInstances) else (chunk, None)
        read = partial(self._finished, shapes=shapes) if isinstance(chunk, FinishedBoxes) else self._selected
        passes, images, _ = chunk.scores.shape
        return [[read(chunk, (one, image)) for image in range(images)] for one in range(passes)]

    def _selected(self, shortlist: Shortlist, at: At) -> Found:
        """Return the boxes of one image in one pass, after the score floor and any NMS."""
        scores, cells, corners, probs, logits = (each[at] for each in shortlist[:5])
        cells = cells[~(scores < self.options.floor)]  # NaN passes, and is reported
        numbers, rows, labels = torch.tensor(self.numbers), cells // len(self.numbers), cells % len(self.numbers)
        table = torch.column_stack([corners[rows], numbers[labels], scores[: len(cells)]]).double()
        points = shortlist.shapes.points[at][rows].double() if isinstance(shortlist.shapes, Corners) else None
        if points is not None:
            table[:, :4] = torch.cat([points.amin(1), points.amax(1)], 1)
        if shortlist.selection.suppressed:
            if points is None:
                kept = nms(_apart_by_class(table[:, :4], labels), self.options.nms or 0.5, self.options.most_boxes)
            else:
                kept = oriented_nms(points, labels, self.options.nms or 0.5, self.options.most_boxes)
            table, rows = table[kept], rows[kept]
        if shortlist.selection.clipped and points is None:
            table[:, :4].clamp_(0, 1)
        spread = None if shortlist.spread is None else shortlist.spread[at][rows].double()
        probs, logits = (each[rows][:, self.labels] for each in (probs, logits))
        return Found(table, spread, probs, logits, shortlist.shapes and shortlist.shapes.shapes(at, rows, table[:, :4]))

    def _finished(self, boxes: FinishedBoxes, at: At, shapes: RawShapes | None) -> Found:
        """Return the boxes of one image in one pass, after the score floor, with their labels turned into classes."""
        rows = (boxes.scores[at] >= self.options.floor).nonzero()[:, 0]
        table = torch.column_stack([each[at][rows] for each in boxes]).double()
        if len(strays := table[(table[:, 4] < 0) | (table[:, 4] >= len(self.numbers)), 4]):
            raise InputError(
                f"The detector gave the label {strays[0]:g}, but has {len(self.numbers)} class names. "
                "Pass --classes with a name for each label, from label 0 on."
            )
        table[:, 4] = table.new_tensor(self.numbers)[table[:, 4].long()]
        table, rows = table[table[:, 4] >= 0], rows[table[:, 4] >= 0]
        return Found(table, shapes=shapes.shapes(at, rows, table[:, :4]) if shapes else None)


def _parts(chunk: Raw) -> tuple[Raw, Corners | Prototypes | None]:
    return chunk if isinstance(chunk, ShapedHeads) else (chunk, None)


def _decoded(chunk: Raw) -> tuple[Tensor, Tensor, Tensor, None, RawShapes | None]:
    """Return what `_averaged` does, but for each pass by itself."""
    heads, shapes = _parts(chunk)
    corners, probs = heads.decoded()
    return corners, probs, heads.logits, None, shapes


def nms(corners: Tensor, least_overlap: float, most: int) -> Tensor:
    """Return the positions of the first `most` boxes that greedy NMS keeps. The boxes are in order of falling score.

    torchvision has this too, but takes over a second to import, and cannot stop once it has enough boxes.
    """
    boxes, kept = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1).numpy(), np.zeros(0, dtype=int)

    def beats(rows: Array, others: Array) -> Array:
        return bbox_iou(boxes[rows], boxes[others], np.zeros(len(others), dtype=bool)) > least_overlap

    for start in range(0, len(boxes), _WINDOW):
        rest, new = np.arange(start, min(start + _WINDOW, len(boxes))), kept
        while len(kept) < most and len(rest := rest[~beats(new, rest).any(0)]):
            block, rest = rest[:_BLOCK], rest[_BLOCK:]
            within, alive = np.triu(beats(block, block), 1), np.ones(len(block), dtype=bool)
            # Only a box that is kept suppresses others, so this is repeated until nothing changes (Zheng et al. 2021).
            while ((unbeaten := ~within[alive].any(0)) != alive).any():
                alive[:] = unbeaten
            kept = np.append(kept, new := block[alive])
    return torch.from_numpy(kept[:most])


def _apart_by_class(corners: Tensor, labels: Tensor) -> Tensor:
    """Move each class's boxes away from the others', so that one NMS serves all classes. A box may leave the image."""
    return corners + _CLASS_SPACING * labels[..., None]


def _averaged(chunks: Iterable[Raw]) -> tuple[Tensor, Tensor, Tensor, Tensor | None, RawShapes | None]:
    """Return each anchor's mean corners, probabilities and logits, its corners' stds (Vlasák 2022), and its shape."""
    count, origin, sums = 0, None, [torch.zeros(())] * 4
    shapes: Any = None
    for heads, more in map(_parts, chunks):
        corners, probs = heads.decoded()
        origin = corners[0] if origin is None else origin  # offsets from one pass keep a small variance exact
        moved = corners - origin
        parts = probs, heads.logits, moved, moved.square()
        sums = [part.sum(0, keepdim=True).add_(total) for total, part in zip(sums, parts, strict=True)]
        for one in range(len(corners)) if more else ():
            shapes = _with_pass(shapes, more, one, count + one)
        count += len(corners)
    assert origin is not None
    probs, logits, moved, squares = (total.div_(count) for total in sums)
    spread = (squares - moved.square()).clamp_(min=0).sqrt_() if count > 1 else None
    return origin + moved, probs, logits, spread, shapes


def _with_pass(mean: Any, chunk: Any, one: int, count: int) -> Corners | Prototypes:
    """Return the mean shapes of `count` passes and one more, which is at position `one` in a chunk."""
    new = type(chunk)(*(each[one : one + 1] for each in chunk))
    if mean is None:
        return new
    if isinstance(new, Corners):  # a box turned by a right angle, with its sides swapped, is the same box
        turns = torch.stack([new.points.roll(steps, -2) for steps in range(4)])
        nearest = (turns - mean.points).square().sum((-2, -1), keepdim=True).min(0, keepdim=True).indices
        return Corners(mean.points.lerp(turns.take_along_dim(nearest, 0)[0], 1 / (count + 1)))
    if count >= _MASK_PASSES:
        return mean
    # With both sets of prototypes, a mask's logit is the sum of the two, which has the sign of their mean.
    return Prototypes(torch.cat([mean.weights, new.weights], -1), torch.cat([mean.planes, new.planes], 2), mean.region)


def clustered(passes: Sequence[Found], least_iou: float, votes: int) -> Found:
    """Merge boxes of one class that overlap, at most one from each pass, into one box (Miller et al. 2018).

    Its score is the mean over all passes, where a pass that missed it counts as 0. A box that fewer than `votes` passes
    found is dropped, and the `spread` of one that a single pass found is NaN. A mask or an oriented box is that of
    the pass with the highest score.
    """
    table = torch.cat([found.table for found in passes])
    voters = np.repeat(np.arange(len(passes)), [len(found.table) for found in passes])
    corners = table[:, :4].numpy()
    labels = table[:, 4].numpy()
    groups, shapes = np.full(len(table), -1), joined([found.shapes for found in passes])
    for leader in table[:, 5].argsort(descending=True, stable=True).tolist():
        if groups[leader] < 0:
            free = np.flatnonzero((groups < 0) & (labels == labels[leader]) & (voters != voters[leader]))
            ious = overlap(corners[free], corners[leader])
            if isinstance(shapes, OrientedBoxes) and len(free := free[ious > 0]):  # neighbours' upright boxes overlap
                ious = shapes.take(free).overlap(shapes.take(np.array([leader])), np.zeros(1, dtype=bool))[:, 0]
            near = free[np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= least_iou)]]
            groups[leader] = groups[near[np.unique(voters[near], return_index=True)[1]]] = leader
    leaders, group, sizes = torch.from_numpy(groups).unique(return_inverse=True, return_counts=True)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, group, values)

    means = summed(table[:, :4]) / sizes[:, None]
    spread = (summed((table[:, :4] - means[group]).square()) / sizes[:, None]).sqrt()
    spread[sizes == 1] = torch.nan
    merged = torch.column_stack([means, table[leaders, 4], summed(table[:, 5:]) / len(passes)])
    kept = sizes >= min(votes, len(passes))

    def averaged(name: str, count: Tensor | int) -> Tensor | None:
        columns = [getattr(found, name) for found in passes]
        return None if columns[0] is None else (summed(torch.cat(columns)) / count)[kept]

    by_class = averaged("probs", len(passes)), averaged("logits", sizes[:, None])
    return Found(merged[kept], spread[kept], *by_class, shapes and shapes.take(leaders[kept].numpy()))
