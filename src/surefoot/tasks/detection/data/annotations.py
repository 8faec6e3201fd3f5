"""The form into which every format of boxes is read, and matching its classes to a detector's by name."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import name_key, numbered
from surefoot.tasks.detection.boxes import Array, Objects
from surefoot.tasks.synonyms import BACKGROUND_NAMES, join_classes

_GIVE_NAMES = "If the model numbers its classes otherwise, give its names, one a line: --set task.names=FILE."

BACKGROUND = "__background__"
_NO_OBJECT = {*BACKGROUND_NAMES, "n/a"}


@dataclass(frozen=True)
class Annotations:
    """A set's true objects, without its images."""

    classes: tuple[str, ...] | None  # None where they are bare numbers
    names: Sequence[str]  # of each image's file, with or without its suffix
    objects: Sequence[Objects]
    folders: Sequence[Path]  # where the images may lie, the likeliest first
    image_ids: Sequence[str] = ()  # the images' ids, by which saved boxes may name them
    class_ids: Mapping[int, int] = field(default_factory=dict)  # a file's own number for a class -> its position
    first_pixel: int = 0  # 1 where the files count whole pixels from 1, as VOC does
    polygons: Sequence[
        Sequence[Any]
    ] = ()  # by image and object: COCO's [[x, y, ...], ...], its run-length code, or None
    oriented: bool = False  # the objects are rotated boxes, and `objects` has the upright ones around them
    is_yolo: bool = False  # the labels are YOLO's, so the classes are numbered as the model's are, from 0


def vertices(polygons: Any) -> Array:
    """Return the (x, y) rows of all of an object's polygons. A run-length code or a damaged outline has none."""
    if isinstance(polygons, list):
        with suppress(TypeError, ValueError):
            return np.concatenate(polygons, dtype=np.float64).reshape(-1, 2)
    return np.zeros((0, 2))


def check_boxes(table: Tensor, source: Path) -> Tensor:
    """Return a table of boxes, after refusing any with a negative size or a value that is not finite."""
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
    """Divide a table's rows among the images.

    Args:
        table: A row for each box.
        owners: The name of each row's image.
        places: Each name's position among the images.
        count: The number of images.
        source: The table's file, for a message.
        among: What a message calls the images, such as "its images".
    """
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
    """Map a file's class numbers to positions by `known`. `among` and `mend` word the error for any other number."""
    distinct, inverse = labels.unique(return_inverse=True)
    if unknown := [f"{label:g}" for label in distinct.tolist() if label not in known]:
        raise InputError(
            f"{file} has class numbers that are not among {among}: {some(unknown)}, against {some(known)}. {mend}"
        )
    return labels.new_tensor([known[label] for label in distinct.tolist()])[inverse]


def objects_of(images: ImageSet) -> list[Objects]:
    assert isinstance(images.targets, list)
    return images.targets


def classes_of(images: ImageSet) -> tuple[str, ...]:
    """Return the set's class names, or numbers up to the highest that it uses."""
    return images.classes or numbered(max(_used(images), default=-1) + 1)


def positions(names: Sequence[str], classes: Sequence[str], source: object, used: Collection[int] = ()) -> list[int]:
    """Return each name's position among the classes. Those at the positions `used` must be there; others may get -1."""
    return join_classes(names, classes, str(source), used)[0]


def shared_classes(labels: Sequence[str], data: ImageSet) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the model's classes that the data annotates, and the position among them of each model label, or -1.

    The other classes were not annotated, so a box of one is neither right nor wrong.
    """
    used = _used(data)
    # A model that was trained on a Roboflow export may list a class twice, as the export does.
    distinct = tuple(dict.fromkeys(labels))
    if data.classes and len(distinct) < len(labels) and len(set(data.classes)) == len(data.classes):
        classes, numbers = shared_classes(distinct, data)
        return classes, tuple(numbers[distinct.index(label)] for label in labels)
    known = range(len(labels)) if data.classes is None else positions(data.classes, labels, data.name, used)
    void = [number for number in used if number < len(labels) and name_key(labels[number]) in _NO_OBJECT]
    if data.classes is None and void:
        raise InputError(
            f"{data.name} only numbers its classes, and its class {void[0]} is the model's '{labels[void[0]]}'. "
            "Name the data's classes, in a data.yaml beside its labels."
        )
    kept = {label: number for number, label in enumerate(sorted(set(known) - {-1}))}
    return tuple(labels[label] for label in kept), tuple(kept.get(label, -1) for label in range(len(labels)))


def aligned(images: ImageSet, classes: tuple[str, ...]) -> ImageSet:
    """Return the set with its objects renumbered to these classes."""
    names = images.classes or classes
    if max(used := _used(images), default=0) >= len(names):
        names = classes_of(images)
    numbers = torch.tensor(positions(names, classes, images.name, used), dtype=torch.float64)
    return replace(images, targets=[objects.renumbered(numbers) for objects in objects_of(images)], classes=classes)


def _used(images: ImageSet) -> set[int]:
    return set(torch.cat([objects.table[:, 4] for objects in objects_of(images)]).long().unique().tolist())
