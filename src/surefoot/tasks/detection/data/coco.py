"""The boxes in COCO's JSON: those of its annotations, and those of its results, which have scores."""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.foreign_errors import as_input_error
from surefoot.data.classes import name_key
from surefoot.data.documents import gc_paused
from surefoot.data.registry import Request
from surefoot.tasks.annotated import coco
from surefoot.tasks.detection.boxes import CROWD, DIFFICULT, Objects
from surefoot.tasks.detection.data.annotations import Annotations, by_image, check_boxes, class_positions
from surefoot.tasks.detection.unsupported import any_oriented, oriented_error


@gc_paused()
def read(request: Request, file: Path) -> Annotations:
    content = coco.read(file)
    if any_oriented(content.entries, set().union(*content.entries)):
        raise oriented_error(f"{file} holds")
    kinds = [CROWD if _is_set(entry, "iscrowd") else DIFFICULT * _is_set(entry, "ignore") for entry in content.entries]
    owners, table = read_entries(file, content.entries, kinds)
    classes, class_ids = _classes(content.categories, set(table[:, 4].tolist()))
    table[:, 4] = class_positions(table[:, 4], class_ids, file, "its categories")
    places = {name: number for number, name in enumerate(content.ids)}
    tables = by_image(table, owners, places, len(places), file, "its images")
    entries: list[list[Any]] = [[] for _ in tables]
    for owner, entry in zip(owners, content.entries, strict=True):
        entries[places[owner]].append(entry)
    polygons = [[entry.get("segmentation") for entry in own] for own in entries]
    areas = [() if request.split == "train" else tuple(map(_area, own)) for own in entries]
    objects = [Objects(part, size, areas=own) for part, size, own in zip(tables, content.sizes, areas, strict=True)]
    return Annotations(classes, content.names, objects, content.folders, content.ids, class_ids, polygons=polygons)


def _classes(categories: Mapping[int, str], used: Set[float]) -> tuple[tuple[str, ...], dict[int, int]]:
    """Return the classes' names, and the position among them of each category id.

    A category with no objects is the same class as another of its name. Roboflow starts every export with an empty
    heading, which for a set of one class has that class's name.
    """
    meant = {name_key(name): number for number, name in categories.items()}
    meant |= {name_key(name): number for number, name in categories.items() if number in used}
    same_as = {number: number if number in used else meant[name_key(name)] for number, name in categories.items()}
    kept = {number: position for position, number in enumerate(sorted(set(same_as.values())))}
    return tuple(categories[number] for number in kept), {number: kept[each] for number, each in same_as.items()}


def _area(entry: dict[str, Any]) -> float:
    return area if isinstance(area := entry.get("area"), int | float) else 0


def _is_set(entry: dict[str, Any], flag: str) -> bool:
    """Say whether a flag is true. Some tools write their numbers as text."""
    return entry.get(flag) in (1, "1", "true", "True")


def read_entries(file: Path, entries: Any, last: list[Any] | None = None) -> tuple[list[str], Tensor]:
    """Return each entry's image id, and a table of corners, category id and score. `last` replaces the scores."""
    needs = "image_id, category_id and bbox (x, y, width, height)" + (", and a score" if last is None else "")
    with as_input_error(f"{file} has a box that cannot be read. Each needs {needs}"):
        table = np.empty((len(entries), 6))
        table[:, :4] = np.array([entry["bbox"] for entry in entries], dtype=np.float64).reshape(len(entries), 4)
        table[:, 4] = [entry["category_id"] for entry in entries]
        table[:, 5] = [entry["score"] for entry in entries] if last is None else last
        ids = [entry["image_id"] for entry in entries]
        keys = {each: coco.image_key(each) for each in set(ids)}
        owners = list(map(keys.__getitem__, ids))
    table[:, 2:4] += table[:, :2]
    return owners, check_boxes(torch.from_numpy(table), file)
