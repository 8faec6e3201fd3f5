"""COCO's mAP with a jackknife interval, for the many variants of it in the breakdowns by error and by size.

Bootstrapping each variant, as the headline mAP is, would take longer than the rest of a run. The jackknife leaves out
each of a few sets of blocks in turn, and one pass over the boxes gives all of its values.
"""

import math

import numpy as np
import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Resampling
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound
from surefoot.tasks.detection.boxes import Array
from surefoot.tasks.detection.metrics.matching import FALSE, HIT, IGNORED
from surefoot.tasks.detection.metrics.precision import COCO_RECALLS, Ranks

_PARTS = 10
# The 97.5% point of Student's t, by the number of parts.
_STUDENT = (math.nan, math.nan, 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


class Jackknife:
    """Computes mAP on all the images, and without each part of them."""

    def __init__(self, ranks: Ranks, resampling: Resampling) -> None:
        self._ranks, self._resampling = ranks, resampling
        self._parts = min(_PARTS, resampling.groups)
        self._order = np.concatenate(ranks.by_class)
        self._part_of = ranks.blocks % self._parts

    def class_ap(self, statuses: Array, objects: Tensor, labels: Array | None = None) -> Array:
        """Return (IoU thresholds, rows, classes) APs: on all the images, without each part, and last a cautious one.

        A class with no object among a row's images has NaN.

        Args:
            statuses: (IoU thresholds, boxes).
            objects: (blocks, classes), the number of objects.
            labels: The class of each box, if it is not the detector's own.
        """
        ranks, order = self._ranks, self._order
        if labels is None:
            labels = ranks.labels
        else:
            keys = labels[ranks.overall].astype(np.min_scalar_type(ranks.classes))
            order = ranks.overall[np.argsort(keys, kind="stable")]
        order = order[(statuses != IGNORED).any(0)[order]]
        labels, parts = labels[order], self._part_of[order]
        counts = _without_each(np.stack([objects[part :: self._parts].sum(0) for part in range(self._parts)]))
        aps = np.stack([_class_ap(level.take(order), labels, parts, counts) for level in statuses])
        return np.where(counts[[*range(len(counts)), 0]] > 0, aps, math.nan)

    def mean_ap(self, aps: Array, objects: Tensor) -> Estimate:
        """Average one threshold's `class_ap` over the classes, with an interval.

        A class whose objects all lie in one part would leave the mean with that part, which the jackknife would take
        for a vast spread in both directions. It keeps its AP instead, and the interval allows for any other.
        """
        lone = aps[0][np.isfinite(aps[0]) & np.isnan(aps).any(0)]
        classes = max(1, int(np.isfinite(aps[0]).sum()))
        margin = Margin(*(float(np.linalg.norm(room)) / classes for room in (lone, 1 - lone)))
        return self._estimate(_mean(np.where(np.isnan(aps), aps[0], aps)), objects, margin)

    def gain(self, aps: Array, before: Array, objects: Tensor) -> Estimate:
        """Return how far the mean of one threshold's `class_ap` lies above that of another's, with an interval."""
        return self._estimate((_mean(aps) - _mean(before)).clip(0), objects, Margin())

    def _estimate(self, values: Array, objects: Tensor, margin: Margin) -> Estimate:
        """Give the rows' values an interval. `objects` is what they were measured on.

        AP flatters a small sample: it takes the best precision to the right of each hit, and counts the hit itself. So
        the interval reaches down from the cautious value, which does neither.
        """
        value, others = float(values[0]), values[1:-1][np.isfinite(values[1:-1])]
        if len(others) < 2 or math.isnan(value):
            return Estimate(value)
        half_width = _STUDENT[len(others)] * math.sqrt((len(others) - 1) * others.var())
        unseen = zero_count_bound(effective_sample_size(objects.sum(1), self._resampling)).item()
        down = math.hypot(half_width, unseen * value, margin.down)
        up = math.hypot(half_width, unseen * (1 - value), margin.up)
        return Estimate(value, max(0.0, min(value, float(values[-1])) - down), min(1.0, value + up))


def _mean(aps: Array) -> Array:
    """Average (rows, classes) APs over the classes that have one."""
    return torch.from_numpy(aps).nanmean(1).numpy()


def _without_each(by_part: Array) -> Array:
    """Turn (parts, ...) counts into their total, followed by the total without each part."""
    total = by_part.sum(0, keepdims=True)
    return np.concatenate([total, total - by_part])


def _class_ap(statuses: Array, labels: Array, parts: Array, objects: Array) -> Array:
    """Return each class's AP for each row of the (1 + parts, classes) objects, and then the cautious AP of the first.

    The boxes are sorted by class and then by falling score. They are counted in slots that each end with a hit, apart
    from a last one for each class.
    """
    hit_rows, false_rows = np.flatnonzero(statuses == HIT), np.flatnonzero(statuses == FALSE)
    sizes, count = np.bincount(labels[hit_rows], minlength=objects.shape[1]) + 1, len(objects) - 1
    owners, starts = np.repeat(np.arange(len(sizes)), sizes), sizes.cumsum() - sizes
    hits_before = np.arange(len(hit_rows) + 1).repeat(
        np.diff(false_rows.searchsorted(hit_rows), prepend=0, append=len(false_rows))
    )

    def running(rows: Array, before: Array) -> Array:
        cells = parts[rows] * len(owners) + before + labels[rows]
        table = _without_each(np.bincount(cells, minlength=count * len(owners)).reshape(count, -1))
        table[:, starts[1:]] -= np.add.reduceat(table, starts, axis=1)[:, :-1]  # each class starts from 0
        return table.cumsum(1, dtype=np.float64)

    hits = running(hit_rows, np.arange(len(hit_rows)))
    boxes = hits + running(false_rows, hits_before)
    # Lowering each class below the one before it keeps the running maximum from crossing between them.
    lowered = hits / np.maximum(boxes, 1) - 2 * owners
    envelope = np.maximum.accumulate(lowered[:, ::-1], axis=1)[:, ::-1] + 2 * owners
    recall = hits / objects.clip(1).repeat(sizes, axis=1)
    nearest = np.rint(recall * (len(COCO_RECALLS) - 1)).astype(int)
    reached = (nearest + (COCO_RECALLS[nearest] <= recall)) * (hits > 0)  # how many of the recalls are behind it
    steps = np.diff(reached, prepend=0)
    steps[:, starts] = reached[:, starts]
    cautious = steps[0] * (hits[0] - 1) / np.maximum(boxes[0] - 1, 1)
    return np.add.reduceat(np.vstack([steps * envelope, cautious]), starts, axis=1) / len(COCO_RECALLS)


def as_rows(estimates: list[Estimate]) -> Tensor:
    """Stack estimates as rows of a value and the two ends of its interval."""
    return torch.tensor([(each.value, each.low, each.high) for each in estimates], dtype=torch.float64)
