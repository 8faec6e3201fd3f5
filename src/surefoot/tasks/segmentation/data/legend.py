"""Class names that come with a set of masks."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.class_lists import listed_names, read_class_names
from surefoot.data.classes import name_key, numbered
from surefoot.data.documents import read_json, read_lines
from surefoot.data.files import find_entry, split_named_in
from surefoot.tasks.segmentation.data.cases import stem
from surefoot.tasks.segmentation.data.known_sets import KnownSet, known_set
from surefoot.tasks.segmentation.data.names import TOKEN

VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...] | None = None
    ignored: int | None = None  # the value that nnU-Net's `ignore` label has
    ids: tuple[int, ...] = ()  # of each class, where the masks were drawn from COCO's annotations
    reoriented: bool = False  # nnU-Net turned the volumes to RAS, and turns its masks back but not its probabilities
    source: str = ""  # the masks' folder or file, as the report names it
    known: KnownSet = ""


def legend_of_files(folder: Path, case: str, mask: Path) -> Legend:
    """Of the masks in this folder. `mask` is that of `case`, and stands for them all.

    Its `source` has no case's name and at most two folders' names, since reports are sent to other people.
    """
    place = folder.absolute()
    source = f"{place.parent.name}/{place.name}" if _is_split(place) else place.name
    own = set(TOKEN.findall(case))
    pattern = "".join("*" if token in own else token for token in TOKEN.findall(stem(mask.name)))
    if pattern.strip("*"):
        source += f" (the files {re.sub(r'[*]+', '*', pattern)})"
    return replace(find_legend(folder), source=source, known=known_set(folder, mask))


def find_legend(folder: Path) -> Legend:
    """From a file in this folder of masks or outputs, or in one of the two above it."""
    folder = folder.absolute()
    for place in (folder, *folder.parents[:2]):
        if (place / "dataset.json").is_file() and (legend := _from_dataset_json(place / "dataset.json")).classes:
            return legend
        is_near = place != folder.parent.parent or _is_split(folder)
        if is_near and (file := find_entry(place, "classes.txt", "class_names.txt")):
            return Legend(read_class_names(file))
        if place == folder and (file := find_entry(place, "_classes.csv")) and (names := _roboflow_classes(file)):
            return Legend(names)
    is_voc = folder.name.startswith("SegmentationClass") and folder.parent.name.upper().startswith("VOC20")
    return Legend(VOC_CLASSES if is_voc else None)


def _roboflow_classes(path: Path) -> tuple[str, ...]:
    """From lines of "Pixel Value, Class", if those values are class numbers or a binary mask's."""
    rows = [[cell.strip() for cell in line.split(",", 1)] for line in read_lines(path)]
    if not rows or name_key(rows[0][0]) != "pixelvalue" or any(len(row) != 2 for row in rows):
        return ()
    values = tuple(value for value, _ in rows[1:])
    return tuple(name for _, name in rows[1:]) if values in (numbered(len(values)), ("0", "255")) else ()


def _is_split(folder: Path) -> bool:
    return bool(split_named_in(folder.name) or split_named_in(folder.parent.name))


def _from_dataset_json(path: Path) -> Legend:
    """nnU-Net maps names to values; the Decathlon, values to names."""
    content = read_json(path)
    labels = content.get("labels") if isinstance(content, dict) else None
    if not labels or not isinstance(labels, dict):
        return Legend()
    if any(isinstance(value, list) and len(value) != 1 for value in labels.values()):
        raise InputError(f"{path} cannot be used: its labels are regions that overlap, and a pixel has one class.")
    labels = {name: value[0] if isinstance(value, list) else value for name, value in labels.items()}
    with as_input_error(f"{path} should give its `ignore` label a number"):
        ignored = int(labels.pop("ignore")) if "ignore" in labels else None
    reoriented = "Reorient" in str(content.get("overwrite_image_reader_writer"))
    return Legend(listed_names(labels, path), ignored, reoriented=reoriented)
