"""Parsing saved detections: COCO's, VOC's or DOTA's results, a text file for each image, or an output in memory."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from hotcoco import mask as rle
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.classes import numbered, read_class_names
from surefoot.data.documents import gc_paused, read_json, read_lines
from surefoot.data.files import files_in, find_entry, listing
from surefoot.data.registry import Request
from surefoot.tasks.annotated.coco import categories_in, image_key
from surefoot.tasks.detection.boxes import Array, as_table, from_centres
from surefoot.tasks.detection.data import coco, dota, yolo
from surefoot.tasks.detection.data.annotations import check_boxes, class_positions, vertices
from surefoot.tasks.detection.data.yolo import words_of
from surefoot.tasks.detection.models.adapters import Detections, read_detections
from surefoot.tasks.detection.shapes import NO_SHAPES, Masks, OrientedBoxes, Shape, Shapes, UndrawnMasks, joined
from surefoot.tasks.detection.unsupported import BOXES_ONLY, any_oriented, has_mask, oriented_error

_VOC_FILE = re.compile(r"(comp\d.*?_det_[a-z]+|Task[12])_(.+)\.txt")  # VOC's or DOTA's run, and the class

Line = tuple[str, tuple[float, ...]]

_COCO_LAYOUTS = {
    type(None): "(x, y, width, height, in pixels)",
    UndrawnMasks: "with instance masks",
    OrientedBoxes: "with oriented boxes (four corners, in pixels)",
}
_NAMES = {"box": "upright boxes", "mask": "instance masks", "oriented": "oriented boxes"}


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
    shapes: Shapes | None = None  # each row's mask or oriented box
    in_memory: bool = False  # so `path` is only a name for messages
    writer: Literal["Ultralytics", "MMDetection", ""] = ""  # where the file shows which tool wrote it
    may_be_keypoints: bool = False  # every line has equally many points, so `table` may not hold the boxes

    @property
    def shape(self) -> Shape:
        return "box" if self.shapes is None else "oriented" if isinstance(self.shapes, OrientedBoxes) else "mask"

    def as_shape(self, shape: Shape, others: str) -> "SavedBoxes":
        """Return the detections in the shape by which they are judged. `others` says what decided that shape."""
        if shape == "box" and self.may_be_keypoints:
            raise InputError(
                f"{self.path} has a list of points a line, which may be keypoints or an outline. To judge the boxes "
                f"alone, save COCO results (in Ultralytics, save_json=True) and add {BOXES_ONLY}."
            )
        if shape == "box" or not len(self.table):
            return replace(self, shapes=NO_SHAPES[shape])
        if shape != self.shape:
            raise InputError(f"{self.path} holds {_NAMES[self.shape]}, and {others} {_NAMES[shape]}. Save them alike.")
        return self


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
    has_shapes = any(key in start for key in (b'"bbox"', b'"segmentation"', b'"rbox"', b'"poly"'))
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
    found = read_detections(listed, len(listed) if isinstance(listed, list) else 1)
    tables = [each.table.double() for each in found]
    images = list(numbered(len(tables)))
    owners = [image for image, table in zip(images, tables, strict=True) for _ in range(len(table))]
    table = torch.cat([as_table([]), *tables])
    saved = SavedBoxes(Path("The detector's output"), owners, table, images, None, "boxes in memory", in_memory=True)
    if len({each.shape for each in found if len(each.table)}) != 1:
        return saved
    return replace(saved, shapes=joined([_shapes_in_memory(each) for each in found if len(each.table)]))


def _shapes_in_memory(found: Detections) -> Shapes | None:
    if found.shape == "mask":
        return UndrawnMasks(Masks.of(found.masks(range(len(found.table)))).codes)  # the images may differ in size
    return OrientedBoxes.of(found.details.numpy()) if found.shape == "oriented" else None


def _is_table(boxes: Any) -> bool:
    """Say whether this is an array with a row of corners, score and label for each box, as YOLO gives."""
    return tuple(getattr(boxes, "shape", ())[1:]) == (6,)


def _read_results(file: Path, names: tuple[str, ...] | None) -> SavedBoxes:
    content = read_json(file)
    whole = content if isinstance(content, dict) else {"annotations": content}
    shapes = _take_shapes(file, whole.get("annotations"))
    owners, table = coco.read_entries(file, whole.get("annotations"))
    with as_input_error(f"{file} has images or categories that cannot be read"):
        # A file's name says more than an id, which its writer may have made up.
        files = {
            image_key(each["id"]): image_key(each.get("file_name") or each["id"]) for each in whole.get("images", ())
        }
        named = list(map(files.get, owners, owners)) if files else owners
        if any(own := [entry.get("file_name") for entry in whole["annotations"]]):
            named = [str(name or other) for name, other in zip(own, named, strict=True)]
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
        "COCO results " + _COCO_LAYOUTS[type(shapes)],
        numbered_as_truth=True,
        lists_categories=lists_categories,
        has_own_numbers=not lists_categories,
        shapes=shapes,
        writer=_writer(file, content),
    )


def _take_shapes(file: Path, entries: Any) -> Shapes | None:
    """Return the entries' masks or oriented boxes, if they have any. An entry with no upright `bbox` is given one."""
    with as_input_error(f"{file} should be a list of boxes, each with image_id, category_id, bbox and score"):
        keys = set().union(*entries)
        if any_oriented(entries, keys):
            points = [entry.get("poly") or entry.get("bbox") or () for entry in entries]
            if any(np.size(each) != 8 for each in points):
                raise oriented_error(f"{file} holds", "Add each one's four corners, as a `poly` of eight numbers.")
            boxes = OrientedBoxes.of(points)
            for entry, (x1, y1, x2, y2) in zip(entries, boxes.bounds.tolist(), strict=True):
                entry["bbox"] = [x1, y1, x2 - x1, y2 - y1]
            return boxes
        if "segmentation" not in keys or not any(map(has_mask, entries)):
            return None
    with as_input_error(f"{file} has a mask that cannot be read. Give COCO's polygons or run-length codes"):
        masks = UndrawnMasks([entry.get("segmentation") or [] for entry in entries])
        for entry, mask in zip(entries, masks.sources, strict=True):
            if not entry.get("bbox"):
                entry["bbox"] = rle.toBbox(mask) if isinstance(mask, dict) else _box_around(vertices(mask))
        return masks


def _box_around(points: Array) -> list[float]:
    """Return the x, y, width and height of the box around some (x, y) rows, if there are any."""
    return [*points.min(0), *np.ptp(points, axis=0)] if len(points) else [0, 0, 0, 0]


def _writer(file: Path, content: Any) -> Literal["Ultralytics", "MMDetection", ""]:
    if not (isinstance(content, list) and content):
        return ""
    if file.name.endswith((".bbox.json", ".segm.json")):
        return "MMDetection"
    return "Ultralytics" if file.name == "predictions.json" and "file_name" in content[0] else ""


def _read_voc(folder: Path) -> SavedBoxes | None:
    """Read VOC's results, which have a file for each class, such as comp4_det_test_cat.txt, or DOTA's.

    Return None for no such files.
    """
    files = list(filter(None, (_VOC_FILE.fullmatch(file.name) for file in files_in(folder, ".txt"))))
    if len(runs := {file[1] for file in files}) > 1:
        raise InputError(f"{folder} holds several sets of results: {some(sorted(runs))}. Keep one in a folder.")
    if not files:
        return None
    oriented = files[0][1] == "Task1"
    layout = f"'image score x1 y1 x2 y2{' x3 y3 x4 y4' * oriented}', in pixels"
    owners, lines = [], []
    for label, file in enumerate(files):
        with as_input_error(f"{folder / file[0]}: a line should be {layout}"):
            for image, score, *corners in map(str.split, read_lines(folder / file[0])):
                if len(corners) != (8 if oriented else 4):
                    raise ValueError(f"one has {len(corners)} coordinates")
                owners.append(image)
                lines.append([*map(float, corners), label, float(score)])
    rows = np.reshape(lines, (-1, 10 if oriented else 6))
    shapes = OrientedBoxes.of(rows[:, :8]) if oriented else None
    table = check_boxes(as_table(np.hstack([shapes.bounds, rows[:, 8:]]) if shapes else rows), folder)
    names = tuple(file[2] for file in files)
    return SavedBoxes(folder, owners, table, list(dict.fromkeys(owners)), names, layout, shapes=shapes)


def _read_text(folder: Path, names: tuple[str, ...] | None) -> SavedBoxes:
    """Read a text file for each image. The layout of their lines is decided once, for the whole folder."""
    is_dota = dota.locate(Request(folder)) is not None
    by_file = {file: (_read_dota_lines if is_dota else read_box_lines)(file) for file in _text_files(folder)}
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
    lengths = {len(numbers) for _, numbers in lines}
    rows = [(labels[label], *numbers) for label, numbers in lines]
    table, shapes, in_shares, layout = _outlines_of(rows) if max(lengths, default=5) > 5 else _boxes_of(folder, rows)
    return SavedBoxes(
        folder,
        owners,
        check_boxes(table, folder),
        [file.stem for file in by_file],
        names,
        "'x1 y1 x2 y2 x3 y3 x4 y4 class score', in pixels" if is_dota else layout,
        in_shares=in_shares,
        has_own_numbers=has_own_numbers,
        shapes=shapes,
        may_be_keypoints=len(lengths) == 1 and isinstance(shapes, UndrawnMasks),
    )


class _Parsed(NamedTuple):
    table: Tensor
    shapes: Shapes | None
    in_shares: bool
    layout: str


def _boxes_of(folder: Path, rows: Sequence[Sequence[float]]) -> _Parsed:
    """Parse rows of a class and five numbers."""
    if any(len(row) != 6 for row in rows):
        raise InputError(f"{folder} has a line with fewer than a class and five numbers. Mend or remove it.")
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
    return _Parsed(table, None, in_shares, layout)


def _outlines_of(rows: Sequence[Sequence[float]]) -> _Parsed:
    """Parse rows of a class, some points and a score. If all have four points, they are oriented boxes."""
    polygons = [np.array(row[1:-1]) for row in rows]
    points, counts = np.concatenate(polygons).reshape(-1, 2), np.array([len(each) // 2 for each in polygons])
    bounds, starts = np.zeros((len(rows), 4)), (counts.cumsum() - counts)[counts > 0]
    bounds[counts > 0] = np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])
    table = as_table(np.hstack([bounds, [(row[0], row[-1]) for row in rows]]))
    in_shares = bool(abs(points).max() <= 2)  # an oriented box may reach well beyond the image
    units = "in shares" if in_shares else "in pixels"
    if (counts == 4).all():
        return _Parsed(
            table, OrientedBoxes.of(points), in_shares, f"oriented boxes, 'class, 4 corners, score', {units}"
        )
    masks = UndrawnMasks([[polygon] for polygon in polygons], in_shares)
    return _Parsed(table, masks, in_shares, f"instance masks, 'class, outline, score', {units}")


def _read_dota_lines(file: Path) -> list[Line]:
    lines = dota.read_file(file)
    if any(line.last is None for line in lines):
        raise InputError(f"{file}: a line should be 'x1 y1 x2 y2 x3 y3 x4 y4 class score'. Save them with scores.")
    return [(line.name, (*line.corners, line.last or 0)) for line in lines]


def read_box_lines(file: Path) -> list[Line]:
    """Read each line's class as it is written, and its numbers: a box's five, or some points and a score."""
    lines = [_split(line) for line in read_lines(file)]
    lengths = {len(numbers) for _, numbers in lines}
    # Only beside outlines may a line have fewer than five: that of a mask with hardly a pixel.
    if any(length % 2 == 0 for length in lengths) or max(lengths, default=5) < 5:
        raise InputError(
            f"{file}: a line should be a class and five numbers, as in 'class x y width height score', or a class, the "
            "points of an outline and a score. Save them with scores (in Ultralytics, save_conf=True). Keypoints "
            "cannot be judged."
        )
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
