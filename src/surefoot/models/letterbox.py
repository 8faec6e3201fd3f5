"""Fitting an image into a detector's input without changing its proportions, and finding it there again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.errors import InputError

_GREY = 114 / 255
_HALF_UP = 0.501  # a mean of two bytes often ends in exactly a half, which must round the same way on every device
_LONGEST_SIDE = 8192


class Window(NamedTuple):
    """Where an image lies on a canvas, in the canvas's pixels."""

    left: int
    top: int
    width: int
    height: int
    canvas: tuple[int, int]  # its height and width

    @classmethod
    def filling(cls, images: Tensor) -> "Window":
        """The window of images that are their own canvas."""
        height, width = images.shape[-2:]
        return cls(0, 0, width, height, (height, width))

    @property
    def region(self) -> list[float]:
        """The image's corners, in shares of the canvas."""
        rows, columns = self.canvas
        right, bottom = self.left + self.width, self.top + self.height
        return [self.left / columns, self.top / rows, right / columns, bottom / rows]


@dataclass(frozen=True)
class Letterbox:
    """Resizes an image to fit a size, and centres it on a grey canvas, as YOLO does. A guard stores it."""

    size: tuple[int, int]  # height and width
    stride: int | None = None  # the canvas is only as large as the next multiple of this; None for the whole size
    stretch: bool = False  # the image fills the whole size instead, as for Ultralytics' RT-DETR

    def __post_init__(self) -> None:
        if not 0 < min(self.size) <= max(self.size) <= _LONGEST_SIDE:
            raise InputError(f"A YOLO's input has sides of 1 to {_LONGEST_SIDE:,} pixels. State it with --size.")

    def describe(self) -> str:
        if self.stretch:
            return f"resized to {self.size[0]}×{self.size[1]}"
        padding = f" and padded to a multiple of {self.stride}" if self.stride else ""
        return f"letterboxed to fit {self.size[0]}×{self.size[1]}{padding}"

    def __call__(self, images: Tensor) -> tuple[Tensor, Window]:
        """Return (N, channels, height, width) images in [0, 1] on their canvas, and where they lie on it."""
        sides = images.shape[-2:]
        height, width = self.size if self.stretch else (_fitted(sides, self.size, axis) for axis in (0, 1))
        step = self.stride
        whole = [(side + step - 1) // step * step for side in (height, width)] if step else self.size
        rows, columns = whole[0] - height, whole[1] - width
        if torch.compiler.is_exporting() or (height, width) != sides:
            # As OpenCV resized the training images: without antialiasing, and to bytes.
            images = functional.interpolate(images, (height, width), mode="bilinear")
            images = (images * 255 + _HALF_UP).floor() / 255
        top, left = rows // 2, columns // 2
        canvas = functional.pad(images, (left, columns - left, top, rows - top), value=_GREY)
        return canvas, Window(left, top, width, height, (whole[0], whole[1]))


def _fitted(sides: Sequence[int], room: Sequence[int], axis: int) -> int:
    """Return one side of an image that is scaled to fit the room, with a half rounded to even.

    It takes only whole numbers and no branch, so that an exported graph can take images of any size.
    """
    scaled, divisor = sides[axis] * room[1 - axis], sides[1 - axis]
    rounded = (2 * scaled + divisor - 1 + scaled // divisor % 2) // (2 * divisor)
    return cast(int, torch.sym_max(1, torch.sym_min(room[axis], rounded)))
