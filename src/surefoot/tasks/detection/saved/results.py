"""Boxes that a detector left behind: COCO's results, VOC's, or a text file an image."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.class_lists import read_class_names
from surefoot.data.documents import gc_paused, read_json, read_lines
from surefoot.data.files import files_in, find_entry, listing
from surefoot.tasks.annotated.coco import categories_in, image_key
from surefoot.tasks.detection.boxes import as_table, from_centres
from surefoot.tasks.detection.data import coco, yolo
from surefoot.tasks.detection.data.annotations import check_boxes, class_positions

_VOC_FILE = re.compile(r"(comp\d.*?_det_[a-z]+)_(.+)\.txt")  # the run, and the class


@dataclass(frozen=True)
class SavedBoxes:
    path: Path
    owners: list[str]  # each row's image
    table: Tensor  # the corners, the model's own number for the class, and the score
    images: list[str]  # all that it names, with a box or without
    names: tuple[str, ...] | None  # of the model's classes
    layout: str
    numbered_as_truth: bool = False  # by the truth's own ids, rather than by position
    in_shares: bool = False


def recognises(path: Path) -> bool:
    if path.is_dir():
        labels = find_entry(path, "labels")
        found_nothing = labels is not None and labels.is_dir() and not any(listing(labels))
        of_pixels = (file for pattern in ("*.np[yz]", "*.nii*") for file in path.rglob(pattern))
        return (found_nothing or bool(_text_files(path))) and not any(of_pixels)
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 24)
    return b'"bbox"' in start or b'"segmentation"' in start or b"".join(start.split()).removeprefix(BOM_UTF8) == b"[]"


def is_of_one_image(path: Path) -> bool:
    """Only a guard can take a lone text file for boxes: to `score`, it may be a table of logits."""
    return path.suffix.lower() == ".txt" and path.is_file() and not _VOC_FILE.fullmatch(path.name)


def _text_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else yolo.label_files(find_entry(path, "labels") or path)


@gc_paused()
def read(path: Path, names_file: str) -> SavedBoxes:
    names = read_class_names(names_file) if names_file else None
    is_text = path.is_dir() or is_of_one_image(path)
    saved = (_read_voc(path) or _read_text(path, names)) if is_text else _read_results(path, names)
    scores = saved.table[:, 5]
    if len(wrong := scores[(scores < 0) | (scores > 1)]):
        raise InputError(f"{path} has a score of {wrong[0]:g}. Save the scores as probabilities, from 0 to 1.")
    return saved


def _read_results(file: Path, names: tuple[str, ...] | None) -> SavedBoxes:
    content = read_json(file)
    whole = content if isinstance(content, dict) else {"annotations": content}
    owners, table = coco.read_entries(file, whole.get("annotations"))
    with as_input_error(f"{file} has images or categories that cannot be read"):
        # A file's name says more than an id, which its writer may have made up.
        files = {
            image_key(each["id"]): image_key(each.get("file_name") or each["id"]) for each in whole.get("images", ())
        }
        named = [
            str(entry.get("file_name") or files.get(owner, owner))
            for entry, owner in zip(whole["annotations"], owners, strict=True)
        ]
        if len(set(named)) < len(set(owners)):  # unless images share one, as those of several folders may
            files, named = {each: each for each in files}, owners
        owners = named
        categories = categories_in(whole.get("categories", ()), file)
    if names is None and categories:
        names = tuple(categories.values())
        table[:, 4] = class_positions(table[:, 4], dict(zip(categories, count())), file, "its categories")
    images = list(dict.fromkeys([*files.values(), *owners]))
    return SavedBoxes(file, owners, table, images, names, "COCO results (x, y, width, height, in pixels)", True)


def _read_voc(folder: Path) -> SavedBoxes | None:
    """A file a class, such as comp4_det_test_cat.txt."""
    files = list(filter(None, (_VOC_FILE.fullmatch(file.name) for file in files_in(folder, ".txt"))))
    if len(runs := {file[1] for file in files}) > 1:
        raise InputError(f"{folder} holds several sets of results: {some(sorted(runs))}. Keep one in a folder.")
    layout, owners, rows = "'image score x1 y1 x2 y2', in pixels", [], []
    for label, file in enumerate(files):
        with as_input_error(f"{folder / file[0]}: a line should be {layout}"):
            for image, score, x1, y1, x2, y2 in map(str.split, read_lines(folder / file[0])):
                owners.append(image)
                rows.append([*map(float, (x1, y1, x2, y2)), label, float(score)])
    table, names = check_boxes(as_table(rows), folder), tuple(file[2] for file in files)
    return SavedBoxes(folder, owners, table, list(dict.fromkeys(owners)), names, layout) if files else None


def _read_text(folder: Path, names: tuple[str, ...] | None) -> SavedBoxes:
    """The layout is settled once, for the whole folder."""
    files, owners, rows = _text_files(folder), [], []
    for file in files:
        lines = yolo.rows_of(file)
        # Ultralytics appends to an earlier run's file. Only whole pixels could be the same by chance.
        lines = lines if any(max(line[1:], default=0) > 2 for line in lines) else list(dict.fromkeys(lines))
        if any(len(line) != 6 for line in lines):
            raise InputError(
                f"{file}: a line should be six numbers, as in 'class x y width height score'. "
                "Save them with scores (in Ultralytics, save_conf=True; for masks or poses, save_json=True)."
            )
        rows += lines
        owners += [file.stem] * len(lines)
    beside = files_in(folder, ".names") or files_in(folder.absolute().parent, ".names")
    if names is None and len(beside) == 1:
        names = read_class_names(beside[0])
    values = as_table(rows)
    if in_shares := yolo.are_shares(values[:, 1:]):
        table = torch.cat([from_centres(values[:, 1:5]), values[:, [0, 5]]], dim=1)
    else:
        table = values[:, [2, 3, 4, 5, 0, 1]]
    layout = "'class x y width height score', in shares" if in_shares else "'class score x1 y1 x2 y2', in pixels"
    if not yolo.are_shares(table[:, 5]):
        raise InputError(
            f"{folder}: a line should be 'class x y width height score' in shares of the image, "
            "or 'class score x1 y1 x2 y2' in pixels."
        )
    stems = [file.stem for file in files]
    return SavedBoxes(folder, owners, check_boxes(table, folder), stems, names, layout, in_shares=in_shares)
