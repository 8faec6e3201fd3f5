"""Holds a batch's boxes with their matches, which are found once and shared by all calibrators of a detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.detection.boxes import GONE, ORDINARY, Array, Found
from surefoot.tasks.detection.metrics.matching import HIT, IGNORED, Matches, match, stacked


@dataclass(frozen=True)
class MatchedBoxes:
    """A batch's boxes, one a row. Corners and their standard deviations are in pixels of the annotated image."""

    images: Tensor  # the position of each box's image in the batch
    table: Tensor  # corners, class and raw score
    spread: Tensor | None  # the standard deviation of each corner over the passes
    probs: Tensor | None
    logits: Tensor | None
    matches: Matches
    object_images: Tensor
    objects: Tensor
    cap: int  # the most boxes of one class in one image that COCO's AP counts

    @classmethod
    def of(
        cls, found: Sequence[Found], truth: tuple[Tensor, Array] | None, cap: int, sides: Tensor | None = None
    ) -> "MatchedBoxes":
        """Match boxes to objects. `truth` comes from `stacked`, and `sides` is given if the objects were warped."""
        boxes, images = stacked(found)
        objects, object_images = truth or (boxes[:0], images[:0])
        present = objects[:, 5] != GONE
        objects, object_images = objects[present].double(), object_images[present.numpy()]
        spread, probs, logits = (
            _joined([getattr(each, name) for each in found]) for name in ("spread", "probs", "logits")
        )
        moved = None if sides is None else sides[present].numpy()
        matches, tensor = match(boxes.numpy(), images, objects.numpy(), object_images, moved), torch.from_numpy
        return cls(tensor(images), boxes, spread, probs, logits, matches, tensor(object_images), objects, cap)

    @cached_property
    def labels(self) -> Tensor:
        return self.table[:, 4].long()

    @cached_property
    def scores(self) -> Tensor:
        return self.table[:, 5].contiguous()

    @property
    def status(self) -> Tensor:
        """Whether each box is a hit, false or ignored, at IoU 0.5."""
        return torch.from_numpy(self.matches.coco[0])

    @property
    def iou(self) -> Tensor:
        return torch.from_numpy(self.matches.iou)

    def counted(self, threshold: float) -> Tensor:
        """Return the rows whose score is at least the threshold, and that are not ignored."""
        return (self.at_least(threshold) & (self.status != IGNORED)).nonzero()[:, 0]

    def at_least(self, threshold: float) -> Tensor:
        return self.scores >= with_slack(threshold)

    @cached_property
    def for_ap(self) -> dict[str, Tensor]:
        """The columns that exact AP keeps until the end of the set. One copy serves all the calibrators.

        `statuses` is (boxes, IoU thresholds): first by COCO's rules, which ignore boxes over the cap, then by VOC's.
        """
        coco = np.where(self.matches.place < self.cap, self.matches.coco, np.int8(IGNORED))
        statuses = torch.from_numpy(np.ascontiguousarray(np.concatenate([coco, self.matches.voc]).T))
        return {"score": self.scores, "label": self.labels.int(), "statuses": statuses}

    @cached_property
    def for_thresholds(self) -> dict[str, Tensor]:
        """The further columns that are kept for choosing score thresholds."""
        return {"status": self.status.clone(), "iou": self.iou}

    def missed(self, threshold: float) -> Tensor:
        """Mark the ordinary objects that no counted box found."""
        partners = torch.from_numpy(self.matches.partner)[self.counted(threshold)]
        return (self.objects[:, 5] == ORDINARY) & ~torch.isin(torch.arange(len(self.objects)), partners)

    def described(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Tabulate some boxes for the report.

        The columns are the score, image, class, whether it is a hit, IoU, four corners, their four standard deviations,
        and the likeliest other class with its probability.
        """
        unknown = self.table.new_full((len(rows), 4), torch.nan)
        rival = unknown[:, :2]
        if self.probs is not None and self.probs.shape[1] > 1:
            rival = torch.column_stack(self.probs[rows].scatter(1, self.labels[rows, None], -1).max(1)[::-1])
        known = [self.scores[rows], positions[self.images[rows]], self.labels[rows], self.status[rows] == HIT]
        spread = unknown if self.spread is None else self.spread[rows]
        return torch.column_stack([*known, self.iou[rows], self.table[rows, :4], spread, rival])


def with_slack(threshold: float) -> float:
    """Lower a threshold slightly, so that an equal score still meets it after being rounded to float32."""
    return threshold * (1 - 1e-7)


def _joined(columns: Sequence[Tensor | None]) -> Tensor | None:
    present = [column for column in columns if column is not None]
    return torch.cat(present) if present else None
