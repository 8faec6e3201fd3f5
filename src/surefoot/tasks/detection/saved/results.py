"""Parsing saved boxes: COCO's results, VOC's results, a text file for each image, or a detector's output in memory."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.classes import numbered, read_class_names
from surefoot.data.documents import gc_paused, read_json, read_lines
from surefoot.data.files import files_in, find_entry, listing
from surefoot.data.registry import Request
from surefoot.tasks.annotated.coco import categories_in, image_key
from surefoot.tasks.detection.boxes import as_table, from_centres
from surefoot.tasks.detection.data import coco, dota, yolo
from surefoot.tasks.detection.data.annotations import check_boxes, class_positions
from surefoot.tasks.detection.data.yolo import words_of
from surefoot.tasks.detection.models.adapters import read_detections
from surefoot.tasks.detection.unsupported import BOXES_ONLY, has_mask, is_oriented, masks_error, oriented_error

_VOC_FILE = re.compile(r"(comp\d.*?_det_[a-z]+)_(.+)\.txt")  # the run, and the class

Line = tuple[str, tuple[float, ...]]

_FROM_JSON = f"To judge the boxes alone, save COCO results (in Ultralytics, save_json=True) and add {BOXES_ONLY}."


@dataclass(frozen=True)
class SavedBoxes:
    """The boxes of one file or folder, as they were written."""

    path: Path
    owners: list[str]  # each row's image
    table: Tensor  # the corners, the model's own number for the class, and the score
    images: list[str]  # every image that is named, with a box or without
    names: tuple[str, ...] | None  # of the model's classes
    layout: str  # describes the format for a note
    numbered_as_truth: bool = False  # images and classes go by the truth's own ids, as in COCO's results
    in_shares: bool = False  # the coordinates are relative to the image's size
    lists_categories: bool = False  # `names` are the file's own categories, and the table has positions among them
    has_own_numbers: bool = True  # False where `names` are in an order that says nothing about the model's
    has_masks: bool = False
    in_memory: bool = False  # so `path` is only a name for messages
    writer: Literal["Ultralytics", "MMDetection", ""] = ""  # where the file shows which tool wrote it


def recognises(path: Path) -> bool:
    """Say whether a file or folder holds saved boxes."""
    if path.is_dir():
        labels = find_entry(path, "labels")
        found_nothing = labels is not None and labels.is_dir() and not any(listing(labels))
        of_pixels = (file for pattern in ("*.np[yz]", "*.nii*") for file in path.rglob(pattern))
        return (found_nothing or bool(_text_files(path))) and not any(of_pixels)
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 24)
    has_shapes = any(key in start for key in (b'"bbox"', b'"segmentation"', b'"rbox"'))
    return has_shapes or b"".join(start.split()).removeprefix(BOM_UTF8) == b"[]"


def is_of_one_image(path: Path) -> bool:
    """Say whether this may be one image's text file. Only a guard asks: to `score` it may be a table of logits."""
    return path.suffix.lower() == ".txt" and path.is_file() and not _VOC_FILE.fullmatch(path.name)


def _text_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else yolo.label_files(find_entry(path, "labels") or path)


@gc_paused()
def read(path: Path, names_file: str) -> SavedBoxes:
    """Read a file or folder of boxes. `names_file` lists the model's classes (`task.names`), or is ""."""
    names = read_class_names(names_file) if names_file else None
    is_text = path.is_dir() or is_of_one_image(path)
    saved = (_read_voc(path) or _read_text(path, names)) if is_text else _read_results(path, names)
    scores = saved.table[:, 5]
    if len(wrong := scores[(scores < 0) | (scores > 1)]):
        raise InputError(f"{path} has a score of {wrong[0]:g}. Save the scores as probabilities, from 0 to 1.")
    return saved


def read_in_memory(source: Any) -> SavedBoxes:
    """Read a detector's output: for each image a dict of boxes, scores and labels, or an (n, 6) array as YOLO's."""
    listed = [source] if isinstance(source, Mapping) or _is_table(source) else source
    if isinstance(listed, list):
        listed = [(each[:, :4], each[:, 4], each[:, 5]) if _is_table(each) else each for each in listed]
    tables = [each.table.double() for each in read_detections(listed, len(listed) if isinstance(listed, list) else 1)]
    images = list(numbered(len(tables)))
    owners = [image for image, table in zip(images, tables, strict=True) for _ in range(len(table))]
    table = torch.cat([as_table([]), *tables])
    return SavedBoxes(Path("The detector's output"), owners, table, images, None, "boxes in memory", in_memory=True)


def _is_table(boxes: Any) -> bool:
    """Say whether this is an array with a row of corners, score and label for each box, as YOLO gives."""
    return tuple(getattr(boxes, "shape", ())[1:]) == (6,)


def _read_results(file: Path, names: tuple[str, ...] | None) -> SavedBoxes:
    content = read_json(file)
    whole = content if isinstance(content, dict) else {"annotations": content}
    has_masks = _check_shapes(file, whole.get("annotations"))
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
    if lists_categories := names is None and bool(categories):
        names = tuple(categories.values())
        table[:, 4] = class_positions(table[:, 4], dict(zip(categories, count())), file, "its categories")
    images = list(dict.fromkeys([*files.values(), *owners]))
    return SavedBoxes(
        file,
        owners,
        table,
        images,
        names,
        "COCO results (x, y, width, height, in pixels)",
        numbered_as_truth=True,
        lists_categories=lists_categories,
        has_own_numbers=not lists_categories,
        has_masks=has_masks,
        writer=_writer(file, content),
    )


def _check_shapes(file: Path, entries: Any) -> bool:
    """Refuse entries that have no upright box, and say whether there are masks beside the boxes."""
    with as_input_error(f"{file} should be a list of boxes, each with image_id, category_id, bbox and score"):
        if any(map(is_oriented, entries)):
            raise oriented_error(f"{file} holds")
        has_masks = any(map(has_mask, entries))
    if has_masks and not all("bbox" in entry for entry in entries):
        mend = f"To judge the boxes alone, each entry needs its bbox too; then add {BOXES_ONLY}."
        raise masks_error(f"{file} holds", mend)
    return has_masks


def _writer(file: Path, content: Any) -> Literal["Ultralytics", "MMDetection", ""]:
    if not (isinstance(content, list) and content):
        return ""
    if file.name.endswith(".bbox.json"):
        return "MMDetection"
    return "Ultralytics" if file.name == "predictions.json" and "file_name" in content[0] else ""


def _read_voc(folder: Path) -> SavedBoxes | None:
    """Read VOC's results, which have a file for each class, such as comp4_det_test_cat.txt.

    Return None for no such files.
    """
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
    """Read a text file for each image. The layout of their lines is decided once, for the whole folder."""
    if dota.locate(request := Request(folder)):
        dota.read(request, folder)
    by_file = {file: read_box_lines(file) for file in _text_files(folder)}
    owners = [file.stem for file, lines in by_file.items() for _ in lines]
    lines = [line for own in by_file.values() for line in own]
    beside = files_in(folder, ".names") or files_in(folder.absolute().parent, ".names")
    if names is None and len(beside) == 1:
        names = read_class_names(beside[0])
    written, has_own_numbers = sorted({label for label, _ in lines}), names is not None
    if all(map(is_number, written)):
        labels = {label: float(label) for label in written}
    else:
        names = (*(names or ()), *(label for label in written if label not in (names or ())))
        labels = {label: names.index(label) for label in written}
    values = as_table([(labels[label], *numbers) for label, numbers in lines])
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
    stems, table = [file.stem for file in by_file], check_boxes(table, folder)
    return SavedBoxes(folder, owners, table, stems, names, layout, in_shares=in_shares, has_own_numbers=has_own_numbers)


def read_box_lines(file: Path) -> list[Line]:
    """Read each box's class as it is written, and its five numbers."""
    lines = [_split(line) for line in read_lines(file)]
    for _, numbers in lines:
        if len(numbers) != 5:
            raise _wrong_length(file, {len(each) for _, each in lines})
    # Ultralytics appends to an earlier run's file, so repeated lines are dropped. Lines in pixels can repeat by chance.
    return lines if any(max(numbers) > 2 for _, numbers in lines) else list(dict.fromkeys(lines))


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _split(line: str) -> Line:
    """Split a line into its class and its numbers. A name may have several words and end in a number, as "class 1"."""
    words = words_of(line)
    if len(words) < 6 and line.count(",") >= 5:  # commas separate the values, and the name has a space
        words = line.split(",")
    with suppress(ValueError):
        numbers = tuple(map(float, words[1:]))
        if len(numbers) != 6 or is_number(words[0]):
            return words[0], numbers
    start = max(at for at, word in enumerate(words) if not is_number(word)) + 1
    start += len(words) - start == 6
    return " ".join(words[:start]), tuple(map(float, words[start:]))


def _wrong_length(file: Path, counts: set[int]) -> InputError:
    """Make the error for lines of the wrong length. `counts` has how many numbers follow the class in each line."""
    if counts <= {8, 9}:
        return oriented_error(f"{file} has four corners a line, so it holds")
    if len(counts) > 1 and min(counts) >= 6:
        return masks_error(f"{file} has an outline a line, so it holds", _FROM_JSON)
    if min(counts) > 6:
        return masks_error(f"{file} has a list of points a line, so it holds keypoints or", _FROM_JSON)
    return InputError(
        f"{file}: a line should be a class and five numbers, as in 'class x y width height score'. "
        "Save them with scores (in Ultralytics, save_conf=True)."
    )
