"""What every format of ground truth is read into."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.tasks.detection.boxes import Array, Objects

_GIVE_NAMES = "If the model numbers its classes otherwise, give its names, one a line: --set task.names=FILE."


@dataclass(frozen=True)
class Annotations:
    classes: tuple[str, ...] | None  # None where they are bare numbers
    names: Sequence[str]  # of each image's file, with or without its suffix
    objects: Sequence[Objects]
    folders: Sequence[Path]  # where the images may lie, the likeliest first
    image_ids: Sequence[str] = ()  # by which saved boxes may name the images
    class_ids: Mapping[int, int] = field(default_factory=dict)  # a file's own number for a class -> its position
    first_pixel: int = 0  # 1 where the files count whole pixels from 1, as VOC does
    polygons: Sequence[Sequence[Any]] = ()  # by image and object: its outline as COCO's [[x, y, ...], ...], or None
    oriented: bool = False  # the objects are rotated boxes, and `objects` has the upright ones around them
    is_yolo: bool = False  # so its classes are numbered as the model's are, from 0


def vertices(polygons: Any) -> Array:
    """The (x, y) rows of all of an object's polygons. There are none for a run-length code, or a damaged outline."""
    if isinstance(polygons, list):
        with suppress(TypeError, ValueError):
            return np.concatenate(polygons, dtype=np.float64).reshape(-1, 2)
    return np.zeros((0, 2))


def check_boxes(table: Tensor, source: Path) -> Tensor:
    broken = ~table.isfinite().all(1) | (table[:, 2:4] < table[:, :2]).any(1)
    if broken.any():
        corners = ", ".join(f"{value:g}" for value in table[int(torch.nonzero(broken)[0]), :4].tolist())
        raise InputError(
            f"{source} has a box from corner to corner ({corners}) with a negative size, or a value that is not a "
            "number. Mend or remove it."
        )
    return table


def by_image(
    table: Tensor, owners: Sequence[str], places: Mapping[str, int], count: int, source: Path, among: str
) -> Sequence[Tensor]:
    """The rows of each of `count` images, in their order. `places` gives the position of each row's owner."""
    if unknown := [owner for owner in dict.fromkeys(owners) if owner not in places]:
        names = {place: name for name, place in places.items()}.values()  # an image may go by several
        raise InputError(
            f"{source} has boxes in images that are not among {among}: {some(unknown)}, against {some(names, 3)}. "
            "Give files that belong together."
        )
    images = torch.tensor([places[owner] for owner in owners], dtype=torch.int64)
    return table[images.argsort(stable=True)].split(images.bincount(minlength=count).tolist())


def class_positions(
    labels: Tensor, known: Mapping[int, int], file: Path, among: str, mend: str = _GIVE_NAMES
) -> Tensor:
    """`known` maps a file's numbers for the classes to their positions."""
    distinct, inverse = labels.unique(return_inverse=True)
    if unknown := [f"{label:g}" for label in distinct.tolist() if label not in known]:
        raise InputError(
            f"{file} has class numbers that are not among {among}: {some(unknown)}, against {some(known)}. {mend}"
        )
    return labels.new_tensor([known[label] for label in distinct.tolist()])[inverse]
