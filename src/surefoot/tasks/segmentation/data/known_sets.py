"""Public sets whose masks are numbered in a way of their own."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from surefoot.tasks.segmentation.options import SegmentationOptions

KnownSet = Literal["", "camvid", "cityscapes"]

# The 19 classes that are evaluated, with their values in the `labelIds` files.
CITYSCAPES_CLASSES = {
    **{"road": 7, "sidewalk": 8, "building": 11, "wall": 12, "fence": 13, "pole": 17, "traffic light": 19},
    **{"traffic sign": 20, "vegetation": 21, "terrain": 22, "sky": 23, "person": 24, "rider": 25, "car": 26},
    **{"truck": 27, "bus": 28, "train": 31, "motorcycle": 32, "bicycle": 33},
}
_CITYSCAPES_VALUES = range(34)
CAMVID_CLASSES = 11


def known_set(folder: Path, mask: Path) -> KnownSet:
    """By the names of the masks' folder and of one of its files."""
    if mask.stem.endswith(("_gtFine_labelIds", "_gtCoarse_labelIds")):
        return "cityscapes"
    return "camvid" if folder.name in ("trainannot", "valannot", "testannot") else ""


def options_for(
    known: KnownSet, found: Collection[int], classes: int, options: SegmentationOptions
) -> SegmentationOptions:
    """The options with the set's own numbering, if its masks hold these values and the user has stated no other."""
    if options.values or options.void is not None or "first" in options.model_fields_set:
        return options
    if known == "camvid" and classes == CAMVID_CLASSES and CAMVID_CLASSES in found:
        return options.model_copy(update={"void": (CAMVID_CLASSES, 255)})
    are_label_ids = any(classes < value < len(_CITYSCAPES_VALUES) for value in found)
    if known == "cityscapes" and classes == len(CITYSCAPES_CLASSES) and are_label_ids:
        values = tuple(CITYSCAPES_CLASSES.values())
        void = (*(value for value in _CITYSCAPES_VALUES if value not in values), 255)
        return options.model_copy(update={"values": values, "void": void})
    return options
