"""From the passes of one or more detectors to one list of boxes an image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.pipeline import Raw
from surefoot.tasks.detection.boxes import Found, overlap
from surefoot.tasks.detection.heads import Anchored, Heads, Listed, Queries
from surefoot.tasks.detection.options import DetectionOptions

_CANDIDATES = 20  # that go into NMS, for each box that may come out


@dataclass(frozen=True)
class Merger:
    numbers: tuple[int, ...]  # the class of each of the network's labels, or -1
    options: DetectionOptions

    def __call__(self, passes: Iterable[Raw]) -> list[Found]:
        rest = iter(passes)
        first, merge = next(rest), self.options.merge
        if merge == "heads" and not isinstance(first, Heads):
            raise InputError("This detector gives only finished boxes, so it has no heads. Set task.merge = clusters.")
        if merge == "heads" or (merge == "auto" and isinstance(first, Anchored)):
            return self._averaged(type(first), chain([first], rest))
        sightings = [found for chunk in chain([first], rest) for found in self._each_pass(chunk)]
        if len(sightings) == 1:
            return sightings[0]
        return [
            clustered(lists, self.options.cluster_iou, self.options.votes) for lists in zip(*sightings, strict=True)
        ]

    def _averaged(self, kind: type, chunks: Iterable[Heads]) -> list[Found]:
        """Each anchor's mean probabilities and corners, before NMS (Vlasák 2022). Only running sums are held."""
        count, origin, sums = 0, None, [torch.zeros(())] * 4
        for chunk in chunks:
            corners, probs = chunk.decoded()
            origin = corners[0] if origin is None else origin  # offsets from one pass keep a small variance exact
            moved = corners - origin
            parts = probs, chunk.logits, moved, moved.square()
            sums = [total + part.sum(0) for total, part in zip(sums, parts, strict=True)]
            count += len(corners)
        assert origin is not None
        probs, logits, moved, squares = (total / count for total in sums)
        spreads = (squares - moved.square()).clamp_(min=0).sqrt_() if count > 1 else [None] * len(probs)
        return [self._selected(kind, *image) for image in zip(origin + moved, probs, logits, spreads, strict=True)]

    def _each_pass(self, chunk: Raw) -> list[list[Found]]:
        if isinstance(chunk, list):  # saved boxes
            return [chunk]
        if isinstance(chunk, Listed):
            return [[self._listed(*image) for image in zip(*one, strict=True)] for one in zip(*chunk, strict=True)]
        passes = zip(*chunk.decoded(), chunk.logits, strict=True)
        return [[self._selected(type(chunk), *image) for image in zip(*one, strict=True)] for one in passes]

    def _selected(
        self, kind: type, corners: Tensor, probs: Tensor, logits: Tensor, spread: Tensor | None = None
    ) -> Found:
        """One image's boxes, from the corners, probabilities and logits of its anchors or queries."""
        numbers, most = torch.tensor(self.numbers, device=probs.device), self.options.most_boxes
        wanted = ~(probs < self.options.floor) & (numbers >= 0)  # NaN passes, and is reported
        if kind is Queries:
            wanted &= torch.arange(len(numbers), device=probs.device) == probs.argmax(1, keepdim=True)
        rows, labels = wanted.nonzero(as_tuple=True)
        scores, best = probs[rows, labels].topk(min(len(rows), most * (_CANDIDATES if kind is Anchored else 1)))
        rows, labels = rows[best], labels[best]
        if kind is Anchored:
            from torchvision.ops import batched_nms

            kept = batched_nms(corners[rows], scores, labels, self.options.nms or 0.5)[:most]
            rows, labels, scores = rows[kept], labels[kept], scores[kept]
        table = torch.column_stack([corners[rows], numbers[labels], scores]).cpu().double()
        by_class = (each[rows, : len(numbers)][:, numbers >= 0].cpu() for each in (probs, logits))
        return Found(table, None if spread is None else spread[rows].cpu().double(), *by_class)

    def _listed(self, corners: Tensor, labels: Tensor, scores: Tensor) -> Found:
        table = torch.column_stack([corners, labels, scores])[scores >= self.options.floor].cpu().double()
        if len(strays := table[(table[:, 4] < 0) | (table[:, 4] >= len(self.numbers)), 4]):
            raise InputError(
                f"The detector gave the label {strays[0]:g}, but has {len(self.numbers)} class names. "
                "Pass --classes with a name for each label, from label 0 on."
            )
        table[:, 4] = table.new_tensor(self.numbers)[table[:, 4].long()]
        return Found(table[table[:, 4] >= 0])


def clustered(passes: Sequence[Found], least_iou: float, votes: int) -> Found:
    """Boxes of one class that overlap, at most one from each pass, become one box (Miller et al. 2018).

    Its score is the mean over all the passes, those that missed it counting 0. A box seen once has no spread.
    """
    table = torch.cat([found.table for found in passes])
    voters = np.repeat(np.arange(len(passes)), [len(found.table) for found in passes])
    corners = table[:, :4].numpy()
    labels = table[:, 4].numpy()
    groups = np.full(len(table), -1)
    for leader in table[:, 5].argsort(descending=True, stable=True).tolist():
        if groups[leader] < 0:
            free = np.flatnonzero((groups < 0) & (labels == labels[leader]) & (voters != voters[leader]))
            ious = overlap(corners[free], corners[leader])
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

    return Found(merged[kept], spread[kept], averaged("probs", len(passes)), averaged("logits", sizes[:, None]))
