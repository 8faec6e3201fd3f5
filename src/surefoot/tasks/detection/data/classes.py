"""Joining a detector's classes to the data's, by name."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import name_key, numbered
from surefoot.tasks.detection.data.sources import objects_of
from surefoot.tasks.synonyms import BACKGROUND_NAMES, join_classes

BACKGROUND = "__background__"
_NO_OBJECT = {*BACKGROUND_NAMES, "n/a"}


def classes_of(images: ImageSet) -> tuple[str, ...]:
    return images.classes or numbered(max(_used(images), default=-1) + 1)


def positions(names: Sequence[str], classes: Sequence[str], source: object, used: Collection[int] = ()) -> list[int]:
    """Of each name among the classes. Those at the positions in `used` must be there; any other may get -1."""
    return join_classes(names, classes, str(source), used)[0]


def shared_classes(labels: Sequence[str], data: ImageSet) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The model's classes that the data annotates, and the place of each of its labels among them, or -1.

    Nobody boxed the others, so a box of one is neither right nor wrong.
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
    """The set with its objects in these classes' numbers."""
    names = images.classes or classes
    if max(used := _used(images), default=0) >= len(names):
        names = classes_of(images)
    numbers = torch.tensor(positions(names, classes, images.name, used), dtype=torch.float64)
    return replace(images, targets=[objects.renumbered(numbers) for objects in objects_of(images)], classes=classes)


def _used(images: ImageSet) -> set[int]:
    return set(torch.cat([objects.table[:, 4] for objects in objects_of(images)]).long().unique().tolist())
