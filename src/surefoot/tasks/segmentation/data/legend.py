"""Class names that come with a set of masks."""

from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.data.class_lists import listed_names, read_class_names
from surefoot.data.documents import read_json
from surefoot.data.files import find_entry, split_named_in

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


def find_legend(folder: Path) -> Legend:
    """From a file in this folder of masks or outputs, or in one of the two above it."""
    folder = folder.absolute()
    for place in (folder, *folder.parents[:2]):
        if (place / "dataset.json").is_file() and (legend := _from_dataset_json(place / "dataset.json")).classes:
            return legend
        is_near = place != folder.parent.parent or _is_split(folder)
        if is_near and (file := find_entry(place, "classes.txt", "class_names.txt")):
            return Legend(read_class_names(file))
    is_voc = folder.name.startswith("SegmentationClass") and folder.parent.name.upper().startswith("VOC20")
    return Legend(VOC_CLASSES if is_voc else None)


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
