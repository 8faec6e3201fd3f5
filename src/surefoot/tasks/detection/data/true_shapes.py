"""Turning the outlines of a set's objects into the shapes that its detector gives.

A set is read before its detector is opened, so until then its `Objects.shapes` are the outlines as they were written.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet
from surefoot.tasks.detection.boxes import CROWD, Objects
from surefoot.tasks.detection.data.annotations import Annotations, objects_of, vertices
from surefoot.tasks.detection.shapes import Masks, OrientedBoxes, Shape, UndrawnMasks
from surefoot.tasks.detection.unsupported import BOXES_ONLY


def with_outlines(truth: Annotations, objects: list[Objects]) -> list[Objects]:
    """Attach the annotations' outlines to their objects, which may have been converted to pixels since."""
    if not any(map(any, truth.polygons)):
        return objects

    def attached(each: Objects, polygons: Sequence[Any]) -> Objects:
        if truth.oriented and all(polygons):
            boxes = OrientedBoxes.of(polygons)
            return replace(each, shapes=boxes.scaled(*each.size) if truth.is_yolo else boxes)
        return replace(each, shapes=UndrawnMasks([outline or [] for outline in polygons], truth.is_yolo))

    return list(map(attached, objects, truth.polygons))


def with_shapes(images: ImageSet, shape: Shape, boxes_only: bool) -> tuple[ImageSet, list[str]]:
    """Return the set with each object in the detector's shape, and any notes for the report."""
    objects, notes = objects_of(images), []
    if shape == "box":
        if not boxes_only and any(isinstance(each.shapes, OrientedBoxes) for each in objects):
            raise InputError(
                f"The labels of {images.name} are oriented (rotated) boxes, and the detector gives upright ones. To "
                f"judge it against the upright boxes around them, add {BOXES_ONLY}."
            )
        return replace(images, targets=[replace(each, shapes=None) if each.shapes else each for each in objects]), []
    if shape == "oriented":
        return replace(images, targets=[replace(each, shapes=_oriented(each, images)) for each in objects]), []
    bare = [_without_outline(each) for each in objects]
    if (count := sum(map(sum, bare))) and count == sum(map(len, bare)):
        raise InputError(
            f"The detector gives instance masks, and the labels of {images.name} are only boxes. Give labels with "
            f"outlines. To judge its boxes alone, which says little about its masks, add {BOXES_ONLY}."
        )
    if count:
        notes.append(f"{count:,} objects of {images.name} have no outline. Like crowds, they were not judged.")
    drawn = [_with_masks(*each, images.name) for each in zip(objects, bare, images.ids, strict=True)]
    return replace(images, targets=drawn), notes


def _oriented(objects: Objects, images: ImageSet) -> OrientedBoxes:
    if isinstance(shapes := objects.shapes, OrientedBoxes):
        return shapes
    polygons = [vertices(each) for each in shapes.sources] if isinstance(shapes, UndrawnMasks) else []
    polygons = [each[:4] if len(each) == 5 and (each[0] == each[4]).all() else each for each in polygons]
    if len(polygons) < len(objects.table) or any(len(each) != 4 for each in polygons):
        raise InputError(
            f"The detector gives oriented (rotated) boxes, and not every label of {images.name} has four corners. "
            f"Give YOLO-OBB or DOTA labels. To judge the upright boxes around its own, add {BOXES_ONLY}."
        )
    boxes = OrientedBoxes.of(polygons)
    return boxes.scaled(*objects.size) if isinstance(shapes, UndrawnMasks) and shapes.in_shares else boxes


def _without_outline(objects: Objects) -> list[bool]:
    if isinstance(objects.shapes, UndrawnMasks):
        return [isinstance(each, list) and not any(each) for each in objects.shapes.sources]
    return [objects.shapes is None] * len(objects.table)


def _with_masks(objects: Objects, bare: list[bool], name: str, source: str) -> Objects:
    """Draw one image's masks. An object with no outline becomes a crowd that fills its box."""
    shapes = objects.shapes or UndrawnMasks([[]] * len(bare))
    if isinstance(shapes, Masks):
        return objects
    if isinstance(shapes, OrientedBoxes):
        shapes = UndrawnMasks((shapes.corners / objects.size).reshape(-1, 1, 8).tolist(), in_shares=True)
    if any(bare):
        boxes = (objects.table[:, :4] / (objects.frame if shapes.in_shares else 1))[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        sources = [[boxes[row].tolist()] if bare[row] else each for row, each in enumerate(shapes.sources)]
        shapes, objects = replace(shapes, sources=sources), replace(objects, table=objects.table.clone())
        objects.table[torch.tensor(bare), 5] = CROWD
    return replace(objects, shapes=drawn_masks(shapes, objects.size, f"{source}, image {name},"))


def drawn_masks(masks: UndrawnMasks, size: tuple[float, float], where: str) -> Masks:
    """Draw a file's masks on an image of this (width, height), and refuse any that are damaged or of another size."""
    with as_input_error(f"{where} has a mask that cannot be read. Give COCO's polygons or run-length codes"):
        stated = {tuple(each["size"][::-1]) for each in masks.sources if isinstance(each, dict)}
        if other := stated - {size}:
            raise InputError(
                f"{where} has a mask of {'×'.join(map(str, other.pop()))}, but the image is {size[0]:g}×{size[1]:g}. "
                "Save the masks at the size of the annotated image."
            )
        drawn = masks.scaled(*size)
        if len(drawn.areas) != len(masks.sources):
            raise ValueError("a run-length code holds a space")
        return drawn
