"""YOLO's labels: a text file for each image, beside it or under labels/, and a YAML file of names and splits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.classes import YAML, read_class_names
from surefoot.data.documents import read_lines, read_yaml
from surefoot.data.files import (
    Split,
    files_in,
    find_entry,
    find_images,
    listing,
    name_as_text,
    of_split,
    split_named_in,
)
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.registry import Request
from surefoot.tasks.detection.boxes import Objects, as_table, from_centres
from surefoot.tasks.detection.data.annotations import Annotations, check_boxes, vertices
from surefoot.tasks.detection.unsupported import are_oriented

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "validation", "test"), "test": ("test", "val", "validation")}
_SLACK = 0.05  # by which a share of the image may stray from [0, 1]


def locate(request: Request) -> Path | None:
    """Return the YAML file, or else a folder of images or of labels."""
    path, split = request.path, request.split
    if path.is_file() or not path.is_dir():
        return path if path.suffix.lower() in YAML else None
    if described := _yaml_in(path):
        return described
    folder = find_entry(path, "labels") or (
        path if label_files(path) else _swap_folder(path.absolute(), "images", "labels")
    )
    inner = [name for name in listing(folder)[0] if split_named_in(name)] if folder.is_dir() else []
    folder = folder / of_split(folder, inner, split)[0] if inner else folder
    first = words_of(next((line for file in label_files(folder)[:20] for line in read_lines(file)), ""))
    is_row = len(first) >= 5 and first[0].replace(".", "").isdecimal()
    return _swap_folder(folder.absolute(), "labels", "images") if is_row else None


def read(request: Request, located: Path) -> Annotations:
    path, split = request.path, request.split
    images = _listed_images(located, read_yaml(located), split) if located.is_file() else _images_in(located)
    described = located if located.is_file() else _names_near(located)
    config = read_yaml(described) if described and described.suffix.lower() in YAML else {}
    classes = read_class_names(described) if described and ("names" in config or "nc" not in config) else None
    labels: Sequence[Path | None]
    if images:
        if not any(labels := _labels_of(images)):
            expected = _swap_folder(images[0].parent, "images", "labels") / f"{images[0].stem}.txt"
            other = ", or remove its test key to use val" if split == "test" and config.get("test") else ""
            raise InputError(f"{path}: no image has a file of labels, such as {expected}. Put them there{other}.")
    else:  # labels alone are enough to judge saved boxes
        images = labels = label_files(_swap_folder(located, "images", "labels"))
    root = Path(os.path.commonpath([image.parent for image in images] or [located]))
    count = len(classes or ()) or MAX_CLASSES
    parsed = [_objects(file, count, "kpt_shape" in config) if file else (as_table([]), []) for file in labels]
    polygons = [outlines for _, outlines in parsed]
    return Annotations(
        classes,
        [image.relative_to(root).as_posix() for image in images],
        [Objects(table) for table, _ in parsed],
        [root],
        class_ids={number: number for number in range(len(classes or ()))},
        polygons=polygons,
        oriented=are_oriented([vertices(each) for outlines in polygons for each in outlines]),
        is_yolo=True,
    )


def label_files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, ".txt") if file.name.lower() not in _NAME_LISTS]


def _rows_of(file: Path) -> list[tuple[float, ...]]:
    lines = read_lines(file)
    try:
        return [tuple(map(float, words_of(line))) for line in lines]
    except ValueError as error:
        raise InputError(f"{file} should hold only numbers, a box a line ({error}). Mend or remove it.") from error


def are_shares(values: Tensor) -> bool:
    """Say whether the values can be coordinates relative to the image's size, which lie in [0, 1]."""
    return bool(((values >= -_SLACK) & (values <= 1 + _SLACK)).all())


def words_of(line: str) -> list[str]:
    """Split a line into its values. If something other than commas separates them, a comma is a decimal one."""
    words = re.split(r",?[\s;]+", line.strip(",;"))
    return [word.replace(",", ".") for word in words] if len(words) > 1 else words[0].split(",")


def _labels_of(images: list[Path]) -> list[Path | None]:
    """Find each image's file of labels, however its accents are spelt. A missed file would read as "no objects"."""
    files = {
        (folder, name_as_text(file.stem)): file
        for folder in {image.parent for image in images}
        for file in files_in(_swap_folder(folder, "images", "labels"), ".txt") or files_in(folder, ".txt")
    }
    return [files.get((image.parent, name_as_text(image.stem))) for image in images]


def _objects(file: Path, classes: int, posed: bool) -> tuple[Tensor, list[Any]]:
    """Read a file's table of objects and each one's outline. If `posed`, the keypoints after each box are dropped."""
    rows, outlines = [], []
    for label, *values in dict.fromkeys(_rows_of(file)):  # Ultralytics drops a repeated line too
        values = values[:4] if posed else values
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if not (len(values) == 4 or is_outline) or not are_shares(numbers := torch.tensor(values, dtype=torch.float64)):
            raise InputError(f"{file}: a line should be a class, then x, y, width and height as shares of the image.")
        if not (label.is_integer() and 0 <= label < classes):
            raise InputError(f"{file} has the class {label:g}, but the classes run from 0 to {classes - 1}. Mend it.")
        corners = torch.cat(numbers.view(-1, 2).aminmax(dim=0)) if is_outline else from_centres(numbers)
        rows.append([*corners.tolist(), label, 0])
        outlines.append([values] if is_outline else None)
    return check_boxes(as_table(rows), file), outlines


def _yaml_in(folder: Path) -> Path | None:
    files = (file for suffix in YAML for file in files_in(folder, suffix) if b"names" in file.read_bytes())
    return next((file for file in files if {"names"} < read_yaml(file).keys() & {"names", *_SPLIT_KEYS}), None)


def _names_near(folder: Path) -> Path | None:
    homes = [_swap_folder(folder, "images", "labels"), folder, *folder.parents[:2]]
    return next(filter(None, (_yaml_in(home) or find_entry(home, *_NAME_LISTS) for home in homes)), None)


def _listed_images(file: Path, config: dict[str, Any], split: Split) -> list[Path]:
    given = next((config[key] for key in _SPLIT_KEYS[split] if config.get(key) not in (None, "", "null")), None)
    if given is None:
        raise InputError(f"{file} names no {split} images. Add that key.")
    home, root, images = file.absolute().parent, _as_posix(config.get("path") or ""), []
    # Ultralytics looks for a relative `path` in the working folder, and then in its folder of data sets.
    starts = [home, Path.cwd(), home / "datasets", Path.cwd() / "datasets"] if root else []
    for entry in map(_as_posix, given if isinstance(given, list) else [given]):
        # `path` is often that of another machine, and Roboflow writes ../ where it means beside the file.
        places = [*(start / root / entry for start in starts), home / entry, home / entry.removeprefix("../")]
        if (place := next(filter(Path.exists, places), None)) is None:
            raise InputError(f"{file} names {entry}, which is not in {home / root}. Mend its path.")
        lines = read_lines(place) if place.is_file() else find_images(place)
        folder = _start_of(lines, place) if place.is_file() else place
        images += [Path(os.path.normpath(folder / _as_posix(line))) for line in lines]
    return list(dict.fromkeys(images))


def _start_of(lines: Sequence[str], listed_in: Path) -> Path:
    """Find where a list's relative paths start: beside it, or else in the working folder, as Ultralytics reads them."""
    folders = listed_in.parent, Path.cwd()
    return next((each for line in lines[:1] for each in folders if (each / _as_posix(line)).exists()), folders[0])


def _as_posix(path: Any) -> str:
    return str(path).replace("\\", "/")


def _images_in(folder: Path) -> list[Path]:
    return [folder / name for name in find_images(folder)] if folder.is_dir() else []


def _swap_folder(path: Path, old: str, new: str) -> Path:
    """Rename the path's last folder that is called `old`, if it has one. Either name may be in any letter case."""
    at = max((index for index, part in enumerate(path.parts) if part.lower() == old), default=None)
    if at is None:
        return path
    above = Path(*path.parts[:at])
    return Path(find_entry(above, new) or above / new, *path.parts[at + 1 :])
