"""Masks drawn from the polygons and run-length codes in a COCO annotation file."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.core.user_code import blaming
from surefoot.data.decode import MAX_PIXELS
from surefoot.data.files import Split, of_split, set_of_files
from surefoot.tasks.segmentation.layouts import stem
from surefoot.tasks.segmentation.masks import with_masks
from surefoot.tasks.segmentation.names import Legend
from surefoot.tasks.segmentation.pixels import VOID

_USUAL_PLACES = ("annotations/instances*.json", "instances*.json", "*.coco.json", "*/*.coco.json", "annotations.json")


@dataclass(frozen=True)
class CocoMask:
    name: str
    size: tuple[int, int]
    shapes: tuple[tuple[int, Any], ...]  # each object's class, and its polygons or run-length code
    boxes: tuple[Any, ...]  # of the objects that have neither, whose pixels are therefore unknown

    def __str__(self) -> str:
        return self.name

    def values(self) -> NDArray[Any]:
        """Smaller objects lie on top, so that a cup shows on its table."""
        from hotcoco import mask as codes

        drawn = np.zeros(self.size, np.int16)
        with blaming(f"{self} has a segmentation that cannot be drawn"):
            for x, y, width, height in self.boxes:
                top, bottom, left, right = (max(0, round(edge)) for edge in (y, y + height, x, x + width))
                drawn[top:bottom, left:right] = VOID
            objects = [(number, self._code(codes, shape)) for number, shape in self.shapes]
            for number, code in sorted(objects, key=lambda pair: -int(codes.area(pair[1]))):
                drawn[codes.decode(code) > 0] = number
        return drawn

    def _code(self, codes: Any, shape: Any) -> Any:
        if isinstance(shape, list):
            return codes.merge(codes.frPyObjects(shape, *self.size))
        if tuple(shape["size"]) != self.size:
            raise ValueError(f"it is {shape['size']}, in an image of {list(self.size)}")
        return codes.frPyObjects([shape], *self.size)[0] if isinstance(shape["counts"], list) else shape


def find_annotations(path: Path, split: Split) -> Path | None:
    if path.is_file() or _beside(path).is_file():
        return next(iter(_annotation_files(path)), None)
    names = of_split(path, [str(file.relative_to(path)) for file in _annotation_files(path)], split)
    if len(names) > 1:
        raise InputError(f"{path} holds several sets of annotations: {some(names)}. Give the file of one of them.")
    return path / names[0] if names else None


def has_segmentations(path: Path) -> bool:
    """Without parsing what may be a large file, or none of COCO's."""
    return any(re.search(rb'"segmentation"\s*:', file.read_bytes()) for file in reversed(_annotation_files(path)))


def _annotation_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    if _beside(path).is_file():
        return [_beside(path)]
    return next(filter(None, (sorted(path.glob(pattern)) for pattern in _USUAL_PLACES)), [])


def _beside(images: Path) -> Path:
    return images.absolute().parent / f"annotations/instances_{images.absolute().name}.json"


def read_masks(annotations: Path) -> tuple[dict[str, CocoMask], Legend]:
    """By each image's file name. Class 0 is the background, and the categories follow in the order of their ids."""
    with blaming(f"{annotations} cannot be read as COCO annotations"):
        content = json.loads(annotations.read_bytes())
        names = dict(sorted((int(category["id"]), str(category["name"])) for category in content["categories"]))
        numbers = {category: number for number, category in enumerate(names, 1)}
        shapes, boxes = defaultdict(list), defaultdict(list)
        for entry in content["annotations"]:
            shape = entry.get("segmentation") or []
            if shape := [polygon for polygon in shape if len(polygon) >= 6] if isinstance(shape, list) else shape:
                shapes[entry["image_id"]].append((numbers[entry["category_id"]], shape))
            elif entry.get("bbox"):
                boxes[entry["image_id"]].append(entry["bbox"])
        masks = {}
        for image in content["images"]:
            name, size = str(image["file_name"]), (int(image["height"]), int(image["width"]))
            if not (min(size) > 0 and size[0] * size[1] <= MAX_PIXELS):
                raise ValueError(f"{name} is said to be {size[1]}×{size[0]}")
            objects = tuple(shapes[image["id"]]), tuple(boxes[image["id"]])
            masks[name] = CocoMask(f"{annotations}, image {name},", size, *objects)
    if not any(mask.shapes for mask in masks.values()):
        raise InputError(f"{annotations} has no segmentations, only boxes or nothing. Give annotations that have them.")
    return masks, Legend(("background", *names.values()), ids=(0, *names))


def read(name: Path, annotations: Path) -> tuple[ImageSet, list[Path], list[tuple[int, ...]]]:
    """With each image's file, and the size that the annotations give it."""
    masks, legend = read_masks(annotations)
    here, split, first = annotations.absolute().parent, annotations.stem.rpartition("_")[2], next(iter(masks))
    places = [root / inner for root in (here, here.parent) for inner in (split, f"images/{split}", "images", "")]
    if (folder := next((place for place in places if (place / first).is_file()), None)) is None:
        raise InputError(f"{annotations} names the image {first}, which is not in {here.parent / split} or beside it.")
    images, sizes = with_masks(set_of_files(name, folder, list(masks)), list(masks.values()), legend)
    return replace(images, ids=[stem(name) for name in masks]), [folder / file for file in masks], sizes


def by_case(masks: dict[str, CocoMask]) -> dict[str, CocoMask]:
    return {stem(Path(name).name): mask for name, mask in masks.items()}
