"""From a path or a Dataset to images with their objects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import torch

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.decode import upright_size
from surefoot.data.files import Split, existing_path, listing, of_split, split_named_in
from surefoot.data.image_sets import set_of_files
from surefoot.data.sources import open_images
from surefoot.data.threads import in_threads
from surefoot.tasks.annotated.image_files import find_files
from surefoot.tasks.detection.boxes import Objects
from surefoot.tasks.detection.data import coco, dataset, dota, voc, yolo
from surefoot.tasks.detection.data.annotations import Annotations, vertices
from surefoot.tasks.detection.unsupported import BOXES_ONLY, oriented_error
from surefoot.tasks.detection.warping import outlines_of


class Format(Protocol):
    def locate(self, path: Path, split: Split) -> Path | None:
        """Where the annotations are, if the path is in this format."""

    def read(self, path: Path, located: Path, split: Split, /) -> Annotations: ...


FORMATS: tuple[Format, ...] = (voc, coco, dota, yolo)


def holds_boxes(source: Any) -> bool:
    if isinstance(source, Mapping):
        return any(map(holds_boxes, source.values()))
    if not isinstance(source, str | PathLike):
        return dataset.recognises(source)
    try:
        return _locate(Path(source).expanduser(), "test") is not None
    except InputError:  # about which of several sets to take
        return True


def read_truth(source: str | PathLike[str], split: Split, boxes_only: bool = False) -> Annotations:
    """With `boxes_only`, oriented boxes are read as the upright ones around them."""
    path = existing_path(source)
    if (located := _locate(path, split)) is None:
        raise InputError(f"{path} holds no boxes. Give a VOC folder, a COCO JSON file, or YOLO's YAML or labels.")
    format, home, annotations = located
    truth = format.read(home, annotations, split)
    if not truth.names:
        raise InputError(f"{path} lists no images. Give a set that has some.")
    if truth.oriented and not boxes_only:
        mend = f"To judge a detector of upright boxes against the upright boxes around them, add {BOXES_ONLY}."
        raise oriented_error(f"The labels of {path} are", mend)
    return truth


def _locate(path: Path, split: Split, depth: int = 0) -> tuple[Format, Path, Path] | None:
    for format in FORMATS:
        if located := format.locate(path, split):
            return format, path, located
    inner = listing(path)[0] if path.is_dir() and depth < 2 else []
    if len({split_named_in(name) for name in inner} - {None}) > 1:
        inner = of_split(path, inner, split)
    return _locate(path / inner[0], split, depth + 1) if len(inner) == 1 else None  # a split, or a wrapping: VOCdevkit


def open_set(source: Any, split: Split, labelled: bool, boxes_only: bool = False) -> ImageSet:
    if isinstance(source, Mapping):
        return _joined({name: open_set(part, split, labelled, boxes_only) for name, part in source.items()})
    if not labelled:
        listed = None
        with suppress(InputError):  # annotations, if there are any, say which images make up the split
            if isinstance(source, str | PathLike):
                truth = read_truth(source, split, boxes_only=True)
                listed = find_files(truth.names, truth.folders, source)
        return set_of_files(Path(source), *listed) if listed else open_images(source, split, labelled=False)
    if not isinstance(source, str | PathLike):
        return dataset.read(source)
    truth = read_truth(source, split, boxes_only)
    root, files = find_files(truth.names, truth.folders, source)
    images = set_of_files(Path(source), root, files)
    targets = in_image_pixels(truth, root, files)
    if split != "train" and any(map(any, truth.polygons)):
        targets = [
            replace(objects, outlines=outlines_of([vertices(each) for each in polygons]))
            for objects, polygons in zip(targets, truth.polygons, strict=True)
        ]
        images = replace(images, target_digest=digest([objects.outlines for objects in targets]))
    return replace(images, targets=targets, classes=truth.classes)


def in_image_pixels(truth: Annotations, root: Path, files: Sequence[str]) -> list[Objects]:
    """The objects in the pixels of their images, whose sizes must be the annotated ones."""

    def fitted(pair: tuple[str, Objects]) -> Objects:
        file, objects = root / pair[0], pair[1]
        width, height, turned = upright_size(file)
        if objects.size == (1, 1):
            return Objects(objects.table * torch.tensor([width, height, width, height, 1, 1]), (width, height))
        if 0 not in objects.size and objects.size != (width, height):
            cause = " once turned upright by its EXIF orientation" if turned else ""
            raise InputError(
                f"{file} is {width}×{height}{cause}, but was annotated as {objects.size[0]:g}×{objects.size[1]:g}, so "
                f"its boxes would be misplaced. {'Remove the EXIF tag' if turned else 'Restore the image'}, or "
                "annotate it again."
            )
        return replace(objects, size=(width, height))

    return in_threads(fitted, list(zip(files, truth.objects, strict=True)))


def objects_of(images: ImageSet) -> list[Objects]:
    assert isinstance(images.targets, list)
    return images.targets


def _joined(parts: Mapping[str, ImageSet]) -> ImageSet:
    """Several sets as one, such as VOC 2007 and 2012."""
    sets = list(parts.values())
    classes = tuple(dict.fromkeys(name for part in sets for name in part.classes or ()))
    targets: list[Objects] = []
    for part in (part for part in sets if part.targets is not None):
        numbers = torch.tensor([classes.index(name) for name in part.classes or ()])
        targets += [objects.renumbered(numbers) if part.classes else objects for objects in objects_of(part)]
    return ImageSet(
        name=" and ".join(part.name for part in sets),
        ids=[f"{name}/{image}" for name, part in parts.items() for image in part.ids],
        images=Lazy(_image_at, [(part.images, position) for part in sets for position in range(len(part))]),
        targets=targets or None,
        digests=[each for part in sets for each in part.digests],
        classes=classes or None,
        target_digest="".join(part.target_digest for part in sets),
    )


def _image_at(place: tuple[Any, int]) -> Any:
    return place[0][place[1]]
