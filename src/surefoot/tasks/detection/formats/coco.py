"""COCO's JSON: a file of images, categories and annotations; and its results, a list of scored boxes."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.data.files import Split, listing, of_split, split_named_in
from surefoot.tasks.detection.boxes import CROWD, DIFFICULT, Objects
from surefoot.tasks.detection.formats.annotations import Annotations, by_image, check_boxes, child, files_in

_NOT_BOXES = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_FAULTS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def locate(path: Path, split: Split) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    if not path.is_dir():
        return None
    for home in (child(path, "annotations"), path):
        files = [file.name for file in files_in(home or path, ".json") if _has_boxes(file)]
        if files:
            return _only((home or path), of_split(home or path, files, split))
    # The folder of images, such as val2017, beside annotations/instances_val2017.json
    beside = files_in(child(path.absolute().parent, "annotations") or path, ".json")
    if files := [file.name for file in beside if file.stem.endswith(path.absolute().name) and _has_boxes(file)]:
        return _only(beside[0].parent, files)
    splits = [name for name in listing(path)[0] if split_named_in(name) and files_in(path / name, ".json")]
    return locate(path / of_split(path, splits, split)[0], split) if splits else None


def _has_boxes(file: Path) -> bool:
    if file.name.lower().startswith(_NOT_BOXES):
        return False
    content = file.read_bytes()
    return b'"categories"' in content and b'"annotations"' in content and b'"images"' in content


def _only(folder: Path, names: list[str]) -> Path:
    if len(names) > 1:
        raise InputError(f"{folder} holds several sets of annotations: {some(names)}. Give the path of one.")
    return folder / names[0]


def read(path: Path, file: Path, split: Split) -> Annotations:
    content = load(file)
    try:
        # Ties between scores fall in the order of the ids, as in COCO's own evaluation.
        images = sorted(content["images"], key=lambda image: (isinstance(image["id"], str), image["id"]))
        categories = sorted(content["categories"], key=lambda category: int(category["id"]))
        ids, entries = [str(image["id"]) for image in images], content["annotations"]
        class_ids = {int(category["id"]): number for number, category in enumerate(categories)}
        classes = tuple(str(category.get("name", category["id"])) for category in categories)
        names = [str(image.get("file_name", image["id"])).replace("\\", "/") for image in images]
        sizes = [(float(image.get("width") or 0), float(image.get("height") or 0)) for image in images]
        kinds = [CROWD if entry.get("iscrowd") else DIFFICULT if entry.get("ignore") else 0 for entry in entries]
    except _FAULTS as error:
        raise InputError(
            f"{file} is not COCO ground truth ({error!r}). It needs images, categories and annotations."
        ) from error
    for kind, values in (("image id", ids), ("file name", names), ("category id", [c["id"] for c in categories])):
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise InputError(f"{file} repeats the {kind} {some(repeated)}. List each once.")
    owners, table = read_entries(file, entries, kinds)
    table[:, 4] = class_positions(table[:, 4], class_ids, file, "its categories")
    tables = by_image(table, owners, {name: number for number, name in enumerate(ids)}, len(ids), file, "its images")
    objects = [Objects(part, size) for part, size in zip(tables, sizes, strict=True)]
    home, named = file.absolute().parent, file.stem.rpartition("_")[2]
    folders = [root / inner for root in (home.parent, home) for inner in (named, f"images/{named}")]
    root = home.parent if home.name.lower() == "annotations" else home
    return Annotations(classes, names, objects, [*folders, root / "images", root], ids, class_ids)


def load(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Save it again.") from error


def read_entries(file: Path, entries: Any, last: list[Any] | None = None) -> tuple[list[str], Tensor]:
    """Each entry's image id, and its row: corners, category id, and `last` or else its score."""
    try:
        table = np.empty((len(entries), 6))
        table[:, :4] = np.array([entry["bbox"] for entry in entries], dtype=np.float64).reshape(len(entries), 4)
        table[:, 4] = [entry["category_id"] for entry in entries]
        table[:, 5] = [entry["score"] for entry in entries] if last is None else last
        owners = [str(entry["image_id"]) for entry in entries]
    except _FAULTS as error:
        needs = "image_id, category_id and bbox (x, y, width, height)" + (", and a score" if last is None else "")
        raise InputError(f"{file} has a box that cannot be read ({error!r}). Each needs {needs}.") from error
    table[:, 2:4] += table[:, :2]
    return owners, check_boxes(torch.from_numpy(table), file)


def class_positions(labels: Tensor, known: Any, file: Path, among: str) -> Tensor:
    """`known` maps a file's numbers for the classes to their positions."""
    distinct, inverse = labels.unique(return_inverse=True)
    if unknown := [f"{label:g}" for label in distinct.tolist() if label not in known]:
        raise InputError(
            f"{file} has class numbers that are not among {among}: {some(unknown)}, against {some(known)}. "
            "If the model numbers its classes otherwise, give its names, one a line: --set task.names=FILE."
        )
    return labels.new_tensor([known[label] for label in distinct.tolist()])[inverse]
