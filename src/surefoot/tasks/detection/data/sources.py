"""Opening images with their objects, and registering the formats that have boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.decode import upright_size
from surefoot.data.files import Split, existing_path, listing, of_split, split_named_in
from surefoot.data.image_sets import set_of_files
from surefoot.data.registry import FORMATS, Format, Located, Request, TargetKind, holds, require_format
from surefoot.data.sources import open_images
from surefoot.data.threads import in_threads
from surefoot.tasks.annotated.coco import locate as locate_coco
from surefoot.tasks.annotated.files import find_files
from surefoot.tasks.detection.boxes import Objects
from surefoot.tasks.detection.data import coco, dataset, dota, voc, yolo
from surefoot.tasks.detection.data.annotations import Annotations, objects_of, vertices
from surefoot.tasks.detection.data.true_shapes import with_outlines
from surefoot.tasks.detection.warping import outlines_of


def _inner_folder(request: Request, depth: int) -> Path | None:
    """Return the folder of the split, or a lone folder that wraps the set, such as VOCdevkit."""
    inner = listing(request.path)[0] if depth < 2 else []
    if len({split_named_in(name) for name in inner} - {None}) > 1:
        inner = of_split(request.path, inner, request.split)
    return request.path / inner[0] if len(inner) == 1 else None


def _box_format(advice: str, locate: Callable[[Request], Any], read: Callable[[Request, Any], Annotations]) -> Format:
    """Make a format from a function that reads the annotations alone. Their images are then found by name."""

    def read_annotations(request: Request, location: Any) -> Annotations:
        return _checked(read(request, location), request)

    def read_set(request: Request, location: Any) -> ImageSet:
        return _with_images(read_annotations(request, location), request)

    return Format(BOXES, advice, locate, read_set, read_annotations)


BOXES = TargetKind(lambda request: "holds no boxes", dataset.yields_boxes, _inner_folder)

FORMATS.register("voc-boxes", _box_format("a VOC folder", voc.locate, voc.read))
FORMATS.register("coco-boxes", _box_format("a COCO JSON file", locate_coco, coco.read))
FORMATS.register("dota", _box_format("DOTA's text", dota.locate, dota.read))
FORMATS.register("yolo", _box_format("YOLO's YAML or labels", yolo.locate, yolo.read))


def holds_boxes(source: Any) -> bool:
    """Say whether a path or a Dataset, or any of a mapping of them, is annotated with boxes."""
    return any(map(holds_boxes, source.values())) if isinstance(source, Mapping) else holds(BOXES, source)


def read_truth(source: str | PathLike[str], split: Split) -> Annotations:
    """Read a set's annotations without opening its images.

    Args:
        source: A path in any format that has boxes.
        split: The split to take, if the path holds several.
    """
    return _located(source, split).read_targets()


def open_set(source: Any, split: Split, labelled: bool) -> ImageSet:
    """Open a set of images with their objects.

    Args:
        source: A path in any format that has boxes, a torch Dataset, or a mapping of several by name, which are joined.
        split: The split to take, if the path holds several.
        labelled: Whether to read the objects. If not, any folder of images will do.
    """
    if isinstance(source, Mapping):
        return _joined({name: open_set(part, split, labelled) for name, part in source.items()})
    if not isinstance(source, str | PathLike):
        return dataset.read(source) if labelled else open_images(source, split, labelled=False)
    if labelled:
        return _located(source, split).read()
    try:  # the annotations, if there are any, say which images make up the split
        truth = read_truth(source, split)
        root, files = find_files(truth.names, truth.folders, source)
    except InputError:
        return open_images(Path(source), split, labelled=False)
    return set_of_files(Path(source), root, files)


def _located(source: str | PathLike[str], split: Split) -> Located:
    return require_format(BOXES, Request(existing_path(source), split))


def _checked(truth: Annotations, request: Request) -> Annotations:
    if not truth.names:
        raise InputError(f"{request.given} lists no images. Give a set that has some.")
    return truth


def _with_images(truth: Annotations, request: Request) -> ImageSet:
    root, files = find_files(truth.names, truth.folders, request.given)
    images = set_of_files(request.given, root, files)
    targets = in_image_pixels(truth, root, files)
    if request.split != "train" and any(map(any, truth.polygons)):
        targets = [
            replace(objects, outlines=outlines_of([vertices(each) for each in polygons]))
            for objects, polygons in zip(targets, truth.polygons, strict=True)
        ]
        images = replace(images, target_digest=digest([objects.outlines for objects in targets]))
    return replace(images, targets=with_outlines(truth, targets), classes=truth.classes)


def in_image_pixels(truth: Annotations, root: Path, files: Sequence[str]) -> list[Objects]:
    """Return the objects in the pixels of their images, whose sizes must be the annotated ones."""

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


def _joined(parts: Mapping[str, ImageSet]) -> ImageSet:
    """Join several sets into one, such as VOC 2007 and 2012."""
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
