"""An image's true objects and detected boxes, and their geometry. Corners are (x1, y1, x2, y2) doubles on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefoot.core.devices import constant, to_device
from surefoot.core.digest import OPTIONAL
from surefoot.tasks.detection.shapes import Array as Array
from surefoot.tasks.detection.shapes import Masks, Shapes, UndrawnMasks

# Finding a difficult object or a crowd earns nothing, and missing one costs nothing.
ORDINARY, DIFFICULT, CROWD = 0, 1, 2
GONE = 3  # out of the frame, or padding: dropping such a row on a GPU would mean waiting for it


@dataclass(frozen=True)
class Objects:
    """The objects that are annotated in one image."""

    table: Tensor  # (objects, 6): corners, class and kind. After a warp, floats on the images' device.
    size: tuple[float, float] = (1, 1)  # the image's (width, height), in the units of the corners
    # (objects, points, 2) as shares of each box; NaN for an object with no outline. The set's digest covers them.
    outlines: Tensor | None = field(default=None, compare=False)
    # Once warped: (objects, 4, points, 3). Each side that the object touches, as points of x, y, and 1 for a point
    # that left the frame and was put back on its edge.
    sides: Tensor | None = field(default=None, compare=False)
    shapes: Shapes | None = field(default=None, metadata=OPTIONAL)  # each object's mask or oriented box
    # The area that COCO states for each object, which decides its size in place of its box's. 0 where it states none.
    areas: tuple[float, ...] = field(default=(), metadata=OPTIONAL)
    folders: Sequence[Path] = field(default=(), compare=False)  # beside saved boxes: where the image may be found

    @property
    def frame(self) -> Tensor:
        """Corners are divided by this to become shares of the image."""
        return torch.tensor(self.size * 2, dtype=torch.float64)

    def renumbered(self, numbers: Tensor) -> Self:
        """Return the objects with each class replaced by its entry in `numbers`."""
        table = self.table.numpy().copy()
        table[:, 4] = numbers.numpy()[table[:, 4].astype(int)]
        return replace(self, table=torch.from_numpy(table))


@dataclass(frozen=True)
class Found:
    """The boxes that a detector found in one image."""

    table: Tensor  # (boxes, 6): corners, class and score
    spread: Tensor | None = None  # the standard deviation of each corner, between passes or members
    probs: Tensor | None = None  # (boxes, classes), where the model has them
    logits: Tensor | None = None  # (boxes, classes), averaged over the passes that found the box
    shapes: Shapes | None = field(default=None, metadata=OPTIONAL)  # each box's mask or oriented box

    def scaled(self, frame: Tensor) -> "Found":
        """The boxes in the units of an image's `frame`, given in shares of it."""
        table = torch.cat([self.table[:, :4] * frame, self.table[:, 4:]], dim=1)
        spread = None if self.spread is None else self.spread * frame
        shapes = self.shapes and self.shapes.scaled(*frame[:2].tolist())
        found = replace(self, table=table, spread=spread, shapes=shapes)
        if isinstance(self.shapes, UndrawnMasks) and self.shapes.drops_empty and isinstance(shapes, Masks):
            return found.take(np.flatnonzero(shapes.areas))
        return found

    def take(self, rows: Array) -> "Found":
        spread, probs, logits = (
            each if each is None else each[rows] for each in (self.spread, self.probs, self.logits)
        )
        return Found(self.table[rows], spread, probs, logits, self.shapes and self.shapes.take(rows))

    def flipped(self, axes: tuple[int, ...]) -> "Found":
        """The boxes mirrored along the width (-1), the height (-2) or both. Corners must be shares of the image."""
        table = self.table.clone()
        for near in (-1 - axis for axis in axes):
            table[:, [near, near + 2]] = 1 - self.table[:, [near + 2, near]]
        return replace(self, table=table, shapes=self.shapes and self.shapes.flipped(axes))


def width_and_height(images: Tensor) -> tuple[int, int]:
    return images.shape[-1], images.shape[-2]


def as_table(rows: Sequence[Sequence[float]] | Array) -> Tensor:
    return torch.from_numpy(np.array(rows, dtype=np.float64).reshape(-1, 6))


def area(corners: Any) -> Any:
    return (corners[..., 2] - corners[..., 0]) * (corners[..., 3] - corners[..., 1])


def overlap(boxes: Array, others: Array, crowd: Array | bool = False) -> Array:
    """Return the IoU of boxes, with broadcasting. For a crowd it is the share of the box inside it, as in COCO."""
    width, height = (
        np.maximum(np.minimum(boxes[..., far], others[..., far]) - np.maximum(boxes[..., near], others[..., near]), 0)
        for near, far in ((0, 2), (1, 3))
    )
    shared, own = width * height, area(boxes)
    return shared / np.maximum(np.where(crowd, own, own + area(others) - shared), 1e-300)


def from_centres(boxes: Tensor) -> Tensor:
    """Convert (centre x, centre y, width, height) to corners."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], dim=-1)


def padded(targets: Sequence[Objects], device: torch.device) -> tuple[Tensor, Tensor]:
    """Stack the objects as (images, objects, 6), padded with GONE rows, and return each image's `frame` too."""
    tables = [to_device(table.float(), device) for table in (*(each.table for each in targets), torch.zeros(1, 6))]
    table = pad_sequence(tables, batch_first=True, padding_value=GONE)[:-1]
    return table, constant([[each.size * 2] for each in targets], table)
