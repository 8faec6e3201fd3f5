"""What a detector's guard returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from surefoot.core.storage import AnyPath
from surefoot.tasks.answers import Answers, Row, reason_for
from surefoot.tasks.detection.drawing import Mark, drawn, read_picture, shape_at
from surefoot.tasks.detection.shapes import OrientedBoxes, Shapes, UndrawnMasks

_ACCEPTED, _REFERRED = (0, 114, 255), (255, 150, 0)
_LEAST_SIDE = 640  # a smaller image is enlarged for its overlay, so that labels find room
_MARGINS = ("margin_x", "margin_y")
_CORNERS = ("x1", "y1", "x2", "y2")
_IMAGE_COLUMNS = ("image_confidence", "image_accepted", "image_reason")


@dataclass(frozen=True, eq=False, repr=False)
class Boxes(Answers):
    """A detector's boxes for N images, each box with the guard's decision to accept or refer it.

    The fields of the boxes are lists with one entry for each image. B is the number of boxes in that image.

    Attributes:
        classes: The names of the classes.
        file: Each image's file, or its position if it was passed in memory.
        label: (B,) int64. The class of each box.
        confidence: (B,) floats. The calibrated probability that the box matches an object of that class.
        accepted: (B,) booleans. False means that a person should look at the box.
        unfamiliar: (B,) booleans. The box was referred because it is unlike those that the model knows.
        boxes: (B, 4) corners x1, y1, x2, y2, in the pixels of the original image.
        score: (B,) floats. The detector's own score, before calibration.
        margin: (B, 2) pixels. A box that is widened by the first to the left and the right, and by the second up and
            down, holds its object's true box at the rate of `guard.coverage`, if it matches an object at all. It is
            None if the run had too few images for that rate.
        masks: For instance masks, a list of B dicts: COCO's run-length codes, which `pycocotools.mask.decode` reads.
            Saved outlines come back as they were given, under the key `polygons`. Otherwise None.
        corners: For oriented boxes, their (B, 4, 2) corners. `boxes` are then the upright ones around them.
        image_confidence: (N,) floats. The calibrated chance that the image is right as a whole: it has no more misses
            and false boxes than the run allowed. This and the next two are None for a guard of version 0.2.0.
        image_accepted: (N,) booleans. False means that a person should look at the image.
        image_unfamiliar: (N,) booleans. The image was referred because it is unlike those that the model knows.

    Example:
        >>> answers = Guard.load("runs/detector")("street.jpg")  # doctest: +SKIP
        >>> sure = answers.boxes[0][answers.accepted[0]]  # doctest: +SKIP
    """

    boxes: list[Tensor]
    score: list[Tensor]
    image_confidence: Tensor | None = None
    image_accepted: Tensor | None = None
    image_unfamiliar: Tensor | None = None
    margin: list[Tensor] | None = None
    masks: list[list[dict[str, Any]]] | None = None
    corners: list[Tensor] | None = None

    columns = (*Answers.columns, *_CORNERS, "score", *_IMAGE_COLUMNS, *_MARGINS, "shape")

    def answered_rows(self) -> Iterator[Row]:
        """Yield a row for each box. An image with no box has one row, which holds only what is known of the image."""
        lists = self.label, self.confidence, self.accepted, self.unfamiliar, self.boxes, self.score
        for index, (file, image, *columns) in enumerate(zip(self.file, self._image_cells(), *lists, strict=True)):
            if not len(columns[0]):
                yield dict.fromkeys(self.columns) | {"file": file, "name": "", "reason": ""} | image
            cells = zip(*(each.tolist() for each in columns), self._extent_cells(index), strict=True)
            for *values, corners, score, extent in cells:
                box = dict(zip(_CORNERS, corners, strict=True)) | {"score": score}
                yield self.row(file, *values) | box | image | extent

    def _extent_cells(self, index: int) -> Iterator[Row]:
        """Yield the margins and the exact shape of each of an image's boxes, where there are any."""
        margins = self.margin[index].tolist() if self.margin else [[None] * 2] * len(self.label[index])
        for row, margin in enumerate(margins):
            cells: Row = dict(zip(_MARGINS, margin, strict=True))
            shape = {"corners": self.corners[index][row].tolist()} if self.corners else None
            yield cells | {"shape": self.masks[index][row] if self.masks else shape}

    def overlay(self, index: int, image: Image.Image | AnyPath | None = None) -> Image.Image:
        """Draw one image's answers on a copy of it: the accepted ones in blue, and the referred ones in orange.

        A label is shortened, and then left out, where it would hide a small object or another label. An image under 640
        pixels is enlarged.

        Args:
            index: The image's position among the answers.
            image: The image, or its file. By default it is read from `file`, which takes a guard that was given files.

        Example:
            >>> guard("street.jpg").overlay(0).save("street-boxes.png")  # doctest: +SKIP
        """
        shown = (
            image.convert("RGB") if isinstance(image, Image.Image) else read_picture(Path(image or self.file[index]))
        )
        boxes = self.boxes[index].numpy()
        in_shares = not (boxes > 2).any()  # as YOLO saves them
        shapes, marks = self.shapes(index, in_shares, shown.size), []
        for row, (label, confidence, accepted) in enumerate(
            zip(*(each[index].tolist() for each in (self.label, self.confidence, self.accepted)), strict=True)
        ):
            short = f"{confidence:.0%}{'' if accepted else '?'}"
            labels = f"{self.classes[label]} {short}", short
            marks.append(Mark(boxes[row], _ACCEPTED if accepted else _REFERRED, labels, shape_at(shapes, row)))
        enlarged = shown.resize(tuple(np.multiply(shown.size, math.ceil(_LEAST_SIDE / max(shown.size)))))
        return drawn(enlarged, (1, 1) if in_shares else shown.size, marks)

    def shapes(self, index: int, in_shares: bool, size: tuple[int, int]) -> Shapes | None:
        """Return an image's masks or oriented boxes, or None if its boxes are plain ones.

        Args:
            index: The image's position among the answers.
            in_shares: Whether outlines are given as shares of the image's sides.
            size: The image's width and height.
        """
        if self.masks:
            return UndrawnMasks([each.get("polygons", each) for each in self.masks[index]], in_shares).scaled(*size)
        return OrientedBoxes(self.corners[index].numpy()) if self.corners else None

    def _image_cells(self) -> list[Row]:
        if self.image_confidence is None or self.image_accepted is None or self.image_unfamiliar is None:
            return [dict.fromkeys(_IMAGE_COLUMNS)] * len(self)
        accepted = self.image_accepted.tolist()
        reasons = map(reason_for, accepted, self.image_unfamiliar.tolist())
        images = zip(self.image_confidence.tolist(), accepted, reasons, strict=True)
        return [dict(zip(_IMAGE_COLUMNS, each, strict=True)) for each in images]

    def rank(self, row: Row) -> float | None:
        """Put the boxes of the referred images first, and those of the least likely to be right first among those.

        Args:
            row: One of the `rows`.
        """
        if self.image_accepted is None:
            return None
        return -1 if row["reason"] == "unreadable" else row["image_confidence"] + row["image_accepted"]
