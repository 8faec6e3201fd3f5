"""YOLO's text: a file an image under labels/, mirroring images/, with a YAML file for the names and the splits."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.classes import MAX_CLASSES, read_class_names
from surefoot.data.files import Split, find_images, listing, of_split, split_named_in
from surefoot.tasks.detection.boxes import Objects, as_table, from_centres
from surefoot.tasks.detection.formats.annotations import Annotations, check_boxes, child, files_in, lines_of

_YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "test"), "test": ("test", "val")}
_SLACK = 0.05  # by which a share of the image may stray from [0, 1]


def locate(path: Path, split: Split) -> Path | None:
    """The YAML file, or else a folder of images or of labels."""
    if path.is_file() or not path.is_dir():
        return path if path.suffix.lower() in _YAML else None
    if described := _yaml_in(path):
        return described
    folder = child(path, "labels") or (path if label_files(path) else _twin(path.absolute(), "images", "labels"))
    inner = [name for name in listing(folder)[0] if split_named_in(name)] if folder.is_dir() else []
    folder = folder / of_split(folder, inner, split)[0] if inner else folder
    first = next((line for file in label_files(folder)[:20] for line in lines_of(file) if line), "")
    is_row = len(first.split()) >= 5 and first.split()[0].replace(".", "").isdecimal()
    return _twin(folder.absolute(), "labels", "images") if is_row else None


def read(path: Path, located: Path, split: Split) -> Annotations:
    images = _listed_images(located, _config(located), split) if located.is_file() else _images_in(located)
    classes = names_in(located) if located.is_file() else _names_near(located)
    if images:
        labels = [_twin(image, "images", "labels").with_suffix(".txt") for image in images]
        if not any(map(Path.is_file, labels)):
            raise InputError(f"{path}: no image has a file of labels, such as {labels[0]}. Put them there.")
    else:  # labels alone are enough to judge saved boxes
        images = labels = label_files(_twin(located, "images", "labels"))
    root = Path(os.path.commonpath([image.parent for image in images] or [located]))
    objects = [Objects(_objects(file, len(classes or ()) or MAX_CLASSES)) for file in labels]
    numbers = {number: number for number in range(len(classes or ()))}
    return Annotations(classes, [image.relative_to(root).as_posix() for image in images], objects, [root], (), numbers)


def label_files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, ".txt") if file.name.lower() not in _NAME_LISTS]


def rows_of(file: Path) -> list[list[float]]:
    try:
        return [[float(word) for word in line.replace(",", " ").split()] for line in lines_of(file) if line]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{file} should hold only numbers, a box a line ({error}). Mend or remove it.") from error


def are_shares(values: Tensor) -> bool:
    return bool(((values >= -_SLACK) & (values <= 1 + _SLACK)).all())


def names_in(file: Path) -> tuple[str, ...]:
    """From YOLO's YAML, or any list of class names."""
    if file.suffix.lower() not in _YAML:
        return read_class_names(file)
    names = _config(file).get("names")
    if isinstance(names, dict) and sorted(map(str, names)) == sorted(map(str, range(len(names)))):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{file} should have `names`: a list, or a map from the numbers 0, 1, 2 and so on.")
    return tuple(names)


def _objects(file: Path, classes: int) -> Tensor:
    rows = []
    for label, *values in rows_of(file) if file.is_file() else ():  # an image with no file has no objects
        is_outline = len(values) >= 6 and len(values) % 2 == 0
        if not (len(values) == 4 or is_outline) or not are_shares(numbers := torch.tensor(values, dtype=torch.float64)):
            raise InputError(f"{file}: a line should be a class, then x, y, width and height as shares of the image.")
        if not (label.is_integer() and 0 <= label < classes):
            raise InputError(f"{file} has the class {label:g}, but the classes run from 0 to {classes - 1}. Mend it.")
        corners = torch.cat(numbers.view(-1, 2).aminmax(dim=0)) if is_outline else from_centres(numbers)
        rows.append([*corners.tolist(), label, 0])
    return check_boxes(as_table(rows), file)


def _config(file: Path) -> dict[str, Any]:
    import yaml

    try:
        config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all is text, so a class called "no" stays one
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML ({' '.join(str(error).split())}). Mend it.") from error
    return config if isinstance(config, dict) else {}


def _yaml_in(folder: Path) -> Path | None:
    files = (file for suffix in _YAML for file in files_in(folder, suffix) if b"names" in file.read_bytes())
    return next((file for file in files if {"names"} < _config(file).keys() & {"names", *_SPLIT_KEYS}), None)


def _names_near(folder: Path) -> tuple[str, ...] | None:
    homes = [_twin(folder, "images", "labels"), *folder.parents[:2]]
    file = next(filter(None, (_yaml_in(home) or child(home, *_NAME_LISTS) for home in homes)), None)
    return names_in(file) if file else None


def _listed_images(file: Path, config: dict[str, Any], split: Split) -> list[Path]:
    given = next((config[key] for key in _SPLIT_KEYS[split] if config.get(key) not in (None, "", "null")), None)
    if given is None:
        raise InputError(f"{file} names no {' or '.join(_SPLIT_KEYS[split])} images. Add that key.")
    home, images = file.absolute().parent, []
    for entry in map(str, given if isinstance(given, list) else [given]):
        # `path` is often that of another machine, and Roboflow writes ../ where it means beside the file.
        places = [home / str(config.get("path", "")) / entry, home / entry, home / entry.removeprefix("../")]
        if (place := next(filter(Path.exists, places), None)) is None:
            raise InputError(f"{file} names {entry}, which is not in {home}. Mend its path.")
        listed = [place.parent / line for line in lines_of(place) if line] if place.is_file() else _images_in(place)
        images += [Path(os.path.normpath(image)) for image in listed]
    return list(dict.fromkeys(images))


def _images_in(folder: Path) -> list[Path]:
    return [folder / name for name in find_images(folder)] if folder.is_dir() else []


def _twin(path: Path, old: str, new: str) -> Path:
    """The path with its last folder called `old` renamed, if there is one."""
    at = max((index for index, part in enumerate(path.parts) if part == old), default=None)
    return path if at is None else Path(*path.parts[:at], new, *path.parts[at + 1 :])
