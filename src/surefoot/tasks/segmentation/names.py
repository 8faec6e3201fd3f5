"""Class names that come with a set of masks."""

import json
from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.data.classes import plain, read_class_names
from surefoot.data.files import split_named_in
from surefoot.tasks.synonyms import BACKGROUND_NAMES

VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...] | None = None
    ignored: int | None = None  # the value that nnU-Net's `ignore` label has
    ids: tuple[int, ...] = ()  # of each class, where the masks were drawn from COCO's annotations


def background_of(classes: tuple[str, ...]) -> int:
    """The class that is named so, or else the first."""
    return next((number for number, name in enumerate(classes) if plain(name) in BACKGROUND_NAMES), 0)


def find_legend(folder: Path) -> Legend:
    """From a file in this folder of masks or outputs, or in one of the two above it."""
    folder = folder.absolute()
    for place in (folder, *folder.parents[:2]):
        if (place / "dataset.json").is_file() and (legend := _from_dataset_json(place / "dataset.json")).classes:
            return legend
        for name in ("classes.txt", "class_names.txt"):
            if (place / name).is_file() and (place != folder.parent.parent or _is_split(folder)):
                return Legend(read_class_names(place / name))
    is_voc = folder.name.startswith("SegmentationClass") and folder.parent.name.upper().startswith("VOC20")
    return Legend(VOC_CLASSES if is_voc else None)


def _is_split(folder: Path) -> bool:
    return bool(split_named_in(folder.name) or split_named_in(folder.parent.name))


def _from_dataset_json(path: Path) -> Legend:
    """nnU-Net maps names to values; the Decathlon, values to names."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        labels = dict(content.get("labels", {})) if isinstance(content, dict) else {}
        if any(isinstance(value, list) and len(value) > 1 for value in labels.values()):
            raise ValueError("its labels are regions that overlap, and each pixel must have one class")
        ignored = labels.pop("ignore", None)
        pairs = labels.items() if all(key.isdecimal() for key in labels) else map(reversed, labels.items())
        names = {int(value[0] if isinstance(value, list) else value): str(name) for value, name in pairs}
        if sorted(names) != list(range(len(names))):
            raise ValueError(f"its labels are not numbered from 0 to {len(names) - 1}")
        return Legend(tuple(names[value] for value in sorted(names)) or None, None if ignored is None else int(ignored))
    except (OSError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from error
