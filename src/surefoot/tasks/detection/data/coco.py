"""The boxes in COCO's JSON: those of its annotations, and those of its results, which have scores."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.foreign_errors import as_input_error
from surefoot.data.documents import gc_paused
from surefoot.data.files import Split
from surefoot.tasks.annotated import coco
from surefoot.tasks.detection.boxes import CROWD, DIFFICULT, Objects
from surefoot.tasks.detection.data.annotations import Annotations, by_image, check_boxes, class_positions

locate = coco.locate


@gc_paused()
def read(path: Path, file: Path, split: Split) -> Annotations:
    content = coco.read(file)
    class_ids = {category: number for number, category in enumerate(content.categories)}
    kinds = [CROWD if _is_set(entry, "iscrowd") else DIFFICULT * _is_set(entry, "ignore") for entry in content.entries]
    owners, table = read_entries(file, content.entries, kinds)
    table[:, 4] = class_positions(table[:, 4], class_ids, file, "its categories")
    places = {name: number for number, name in enumerate(content.ids)}
    tables = by_image(table, owners, places, len(places), file, "its images")
    objects = [Objects(part, size) for part, size in zip(tables, content.sizes, strict=True)]
    classes = tuple(content.categories.values())
    return Annotations(classes, content.names, objects, content.folders, content.ids, class_ids)


def _is_set(entry: dict[str, Any], flag: str) -> bool:
    """Some tools write their numbers as text."""
    return entry.get(flag) in (1, "1", "true", "True")


def read_entries(file: Path, entries: Any, last: list[Any] | None = None) -> tuple[list[str], Tensor]:
    """Each entry's image id, and its row: corners, category id, and `last` or else its score."""
    needs = "image_id, category_id and bbox (x, y, width, height)" + (", and a score" if last is None else "")
    with as_input_error(f"{file} has a box that cannot be read. Each needs {needs}"):
        table = np.empty((len(entries), 6))
        table[:, :4] = np.array([entry["bbox"] for entry in entries], dtype=np.float64).reshape(len(entries), 4)
        table[:, 4] = [entry["category_id"] for entry in entries]
        table[:, 5] = [entry["score"] for entry in entries] if last is None else last
        owners = [coco.image_key(entry["image_id"]) for entry in entries]
    table[:, 2:4] += table[:, :2]
    return owners, check_boxes(torch.from_numpy(table), file)
