"""Masks drawn from the polygons and run-length codes in a COCO annotation file."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet
from surefoot.data.image_sets import set_of_files
from surefoot.data.limits import MAX_PIXELS
from surefoot.tasks.annotated import coco
from surefoot.tasks.annotated.files import find_files
from surefoot.tasks.segmentation.data.legend import Legend
from surefoot.tasks.segmentation.data.masks import with_masks
from surefoot.tasks.segmentation.data.names import stem
from surefoot.tasks.segmentation.pixels import VOID

_FARTHEST = 10  # that a corner may lie, in sides of its image
_SHAPES = "polygons as [[x1, y1, x2, y2, x3, y3, ...], ...] or a run-length code"


@dataclass(frozen=True)
class CocoMask:
    """One image's annotations, which are drawn as a mask when it is needed."""

    name: str
    size: tuple[int, int]
    shapes: tuple[tuple[int, Any], ...]  # each object's class, and its polygons or run-length code
    boxes: tuple[Any, ...]  # of the objects that have neither, whose pixels are therefore unknown

    def __str__(self) -> str:
        return self.name

    def values(self) -> NDArray[Any]:
        """Draw the mask. Smaller objects lie on top, so that a cup shows on its table."""
        from hotcoco import mask as codes

        drawn = np.zeros(self.size, np.int16)
        with as_input_error(f"{self} has a segmentation that cannot be drawn"):
            for x, y, width, height in self.boxes:
                top, bottom, left, right = (max(0, round(edge)) for edge in (y, y + height, x, x + width))
                drawn[top:bottom, left:right] = VOID
            objects = [(number, self._code(codes, shape)) for number, shape in self.shapes]
            for number, code in sorted(objects, key=lambda pair: -int(codes.area(pair[1]))):
                drawn[codes.decode(code) > 0] = number
        return drawn

    def _code(self, codes: Any, shape: Any) -> Any:
        if isinstance(shape, list):
            # Drawing takes time and memory for the whole outline, inside the image or not.
            if not all(abs(value) <= _FARTHEST * max(self.size) for polygon in shape for value in polygon):
                raise ValueError("a corner lies far outside the image")
            return codes.merge(codes.frPyObjects(shape, *self.size))
        if tuple(shape["size"]) != self.size:
            raise ValueError(f"it is {shape['size']}, in an image of {list(self.size)}")
        return codes.frPyObjects([shape], *self.size)[0] if isinstance(shape["counts"], list) else shape


def has_segmentations(file: Path) -> bool:
    """Say whether an annotation file has outlines, without parsing what may be a large file."""
    return re.search(rb'"segmentation"\s*:', file.read_bytes()) is not None


def read_masks(annotations: Path) -> tuple[dict[str, CocoMask], Legend]:
    """Read the masks, by image file name. Class 0 is the background, and the categories follow in order of id."""
    return _masks(coco.read(annotations), annotations)


def read(name: Path, annotations: Path) -> tuple[ImageSet, list[Path], list[tuple[int, ...]]]:
    """Open the set, and return it with each image's file and the size that the annotations give it."""
    content = coco.read(annotations)
    masks, legend = _masks(content, annotations)
    folder, files = find_files(content.names, content.folders, annotations)
    images, sizes = with_masks(set_of_files(name, folder, files), list(masks.values()), legend)
    return replace(images, ids=[stem(name) for name in masks]), [folder / file for file in files], sizes


def by_case(masks: dict[str, CocoMask]) -> dict[str, CocoMask]:
    """Key the masks by their file's bare name, leaving out any name that several images share."""
    cases = [stem(Path(name).name) for name in masks]
    uses = Counter(cases)
    return {case: mask for case, mask in zip(cases, masks.values(), strict=True) if uses[case] == 1}


def _masks(content: coco.CocoFile, file: Path) -> tuple[dict[str, CocoMask], Legend]:
    numbers = {category: number for number, category in enumerate(content.categories, 1)}
    if len(numbers) > np.iinfo(np.int16).max:
        raise InputError(f"{file} has {len(numbers):,} categories, more than a mask can hold. List only those used.")
    shapes, boxes = defaultdict(list), defaultdict(list)
    with as_input_error(f"{file} has a faulty annotation. Each needs an image_id, a listed category_id, and {_SHAPES}"):
        for entry in content.entries:
            shape, image = entry.get("segmentation") or [], coco.image_key(entry["image_id"])
            if shape := _polygons(shape) if isinstance(shape, list) else shape:
                shapes[image].append((numbers[int(entry["category_id"])], shape))
            elif entry.get("bbox"):
                boxes[image].append([float(value) for value in entry["bbox"]])
    if not shapes:
        raise InputError(f"{file} has no segmentations, only boxes or nothing. Give {_SHAPES}.")
    if strays := sorted(shapes.keys() - set(content.ids)):
        raise InputError(f"{file} annotates images that it does not list: {some(strays)}. List or remove them.")
    masks = {}
    for image, name, (width, height) in zip(content.ids, content.names, content.sizes, strict=True):
        if not (width >= 1 and height >= 1 and width * height <= MAX_PIXELS):
            raise InputError(f"{file} has {name} as {width:g}×{height:g}. State from 1 to {MAX_PIXELS:,} pixels.")
        size = int(height), int(width)
        masks[name] = CocoMask(f"{file}, image {name},", size, tuple(shapes[image]), tuple(boxes[image]))
    return masks, Legend(("background", *content.categories.values()), ids=(0, *content.categories), source=file.name)


def _polygons(listed: list[Any]) -> list[list[float]]:
    """Keep the polygons with three corners or more, since the others have no inside."""
    return [values for polygon in listed if len(values := list(map(float, polygon))) >= 6]
