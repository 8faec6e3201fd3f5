"""Joining saved boxes to their ground truth: images by id or name, and classes by name."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import numbered
from surefoot.data.files import is_image, name_as_text
from surefoot.data.limits import MAX_CLASSES
from surefoot.tasks.annotated.image_files import find_files
from surefoot.tasks.detection.boxes import Found
from surefoot.tasks.detection.data.annotations import Annotations, by_image, class_positions
from surefoot.tasks.detection.data.classes import aligned, classes_of, positions
from surefoot.tasks.detection.data.sources import in_image_pixels, objects_of, read_truth
from surefoot.tasks.detection.saved.checks import check_reading, count_confusions
from surefoot.tasks.detection.saved.numbering import first_category, indexes_a_list
from surefoot.tasks.detection.saved.results import SavedBoxes


@dataclass(frozen=True)
class Joined:
    images: ImageSet
    truth: Annotations
    notes: list[str]
    first: int = 0  # the category id of the first class, where the ids are positions in a list of names


def join_labelled(files: Sequence[SavedBoxes], source: Any, like: Joined | None, boxes_only: bool) -> Joined:
    """`like` is the test set, where these are validation boxes. `boxes_only` is the setting of that name."""
    name = str(files[0].path)
    if not isinstance(source, str | PathLike):
        flag = "--truth" if like is None else "--validation-truth"
        raise InputError(f"{name} holds boxes. Give their ground truth with {flag}: COCO JSON, VOC or YOLO.")
    notes = [f"{file.path} was read as {file.layout}." for file in files]
    truth = _truth_for(files, source, like is None, boxes_only, notes)
    first = like.first if like else 0
    if like is None and (listing := [file for file in files if indexes_a_list(file, truth)]):
        as_written = _by_image(listing[0], listing[0].table.clone(), truth, source)
        first = first_category(listing, truth, count_confusions(as_written, truth.objects))
        if first:
            notes.append(f"{name} numbers its categories from 1, as Ultralytics does.")
    files = [_counted_from(first, file, truth) for file in files]
    # With no pixels to tell by, an image is known again by its name and its objects.
    digests = [
        digest(image, each.table[:, :4]).encode() for image, each in zip(truth.names, truth.objects, strict=True)
    ]
    images = ImageSet(name, truth.names, None, list(truth.objects), digests, truth.classes)
    highest = max((int(file.table[:, 4].max()) for file in files if len(file.table)), default=0)
    classes = truth.classes or files[0].names or numbered(max(len(classes_of(images)), min(highest + 1, MAX_CLASSES)))
    images = aligned(images, classes if like is None else like.images.classes or ())
    numbers = torch.tensor([*positions(classes, images.classes or (), name), -1], dtype=torch.float64)
    outputs = []
    for file in files:
        table = _with_class_positions(file, truth, classes, notes)
        table[:, 4] = numbers[table[:, 4].long()]
        outputs.append(found := _by_image(file, table, truth, source))
        check_reading(file, found, objects_of(images), images.classes or ())
        if bare := sum(not len(each.table) for each in found):
            notes.append(f"{file.path} has no box in {bare:,} of the {len(found):,} images; their objects are misses.")
    return Joined(replace(images, outputs=tuple(outputs)), truth, notes, first)


def join_unlabelled(files: Sequence[SavedBoxes], count: int | None, like: Joined) -> Joined:
    """Boxes found in `count` out-of-distribution images, by default in as many as the files name."""
    path, named = files[0].path, list(dict.fromkeys(image for file in files for image in file.images))
    if (count or len(named)) < max(len(named), 1):
        raise InputError(f"{path} names {len(named):,} images. Say how many there were: --set task.ood_images=N.")
    ids = [*named, *(f"(nothing found {at})" for at in range(len(named), count or 0))]
    truth = replace(like.truth, names=ids, objects=[], image_ids=ids)
    files = [_counted_from(like.first, file, truth) for file in files]
    classes = like.images.classes or ()
    unsure = f"{path} is taken to cover only the {len(ids):,} images that it names; task.ood_images says otherwise."
    notes = [] if count else [unsure]
    outputs = tuple(_by_image(file, _with_class_positions(file, truth, classes, notes), truth, path) for file in files)
    return Joined(ImageSet(str(path), ids, None, None, (), classes, outputs=outputs), truth, notes)


def _truth_for(
    files: Sequence[SavedBoxes], source: str | PathLike[str], is_test: bool, boxes_only: bool, notes: list[str]
) -> Annotations:
    first, truth = files[0], read_truth(source, "test" if is_test else "val", boxes_only)
    if is_test and first.images and _image_positions(first, truth).keys().isdisjoint(first.images):
        with suppress(InputError):  # Ultralytics' val, for one, takes that split even where there is a test split
            truth = read_truth(source, "val", boxes_only)
            notes.append(
                f"{first.path} names no image of the test split, so it was joined to the val split of {source}."
            )
    sizes = {objects.size for objects in truth.objects}
    if any(((0, 0) if file.in_shares else (1, 1)) in sizes for file in files):  # only the images can convert the units
        return replace(truth, objects=in_image_pixels(truth, *find_files(truth.names, truth.folders, source)))
    return truth


def _counted_from(first: int, file: SavedBoxes, truth: Annotations) -> SavedBoxes:
    """With `first` taken off its category ids, so that they count from 0."""
    if not (first and indexes_a_list(file, truth)):
        return file
    if (file.table[:, 4] == 0).any():
        raise InputError(f"{file.path} has category 0, but the test boxes count from 1. Save both in the same way.")
    return replace(file, table=file.table - torch.tensor([0, 0, 0, 0, first, 0]))


def _with_class_positions(file: SavedBoxes, truth: Annotations, classes: tuple[str, ...], notes: list[str]) -> Tensor:
    """The table with positions in `classes`, or -1 for a class that the truth does not annotate."""
    table = file.table.clone()
    known = {number: number for number in range(len(classes))}
    among = "the truth's"
    if file.names is not None:
        known, among = dict(enumerate(positions(file.names, classes, file.path))), "its names"
        left_out = [file.names[label] for label, number in known.items() if number < 0 and (table[:, 4] == label).any()]
        if max(known.values()) < 0:
            raise InputError(
                f"{file.path}: none of its classes ({some(file.names)}) is among the truth's ({some(classes)}). "
                "Give its names as the truth spells them: --set task.names=FILE."
            )
        if left_out:
            notes.append(f"Boxes of classes that the truth does not annotate were left out: {some(left_out)}.")
    elif truth.class_ids:
        known = dict(truth.class_ids if file.numbered_as_truth else enumerate(truth.class_ids.values()))
    elif truth.classes and len(classes) > 1 and len(table):
        raise InputError(
            f"{file.path} numbers its classes, but the truth only names them. "
            "Give the model's names in its order, one a line: --set task.names=FILE."
        )
    table[:, 4] = class_positions(table[:, 4], known, file.path, among)
    return table


def _image_positions(file: SavedBoxes, truth: Annotations) -> dict[str, int]:
    """The position of each image, by all that the file may call it."""
    stems = [_stem(name) for name in truth.names]
    uses = Counter(stems)
    places = {stem: at for at, stem in enumerate(stems) if uses[stem] == 1}
    if not truth.image_ids:  # COCO's results give 000042.jpg the id 42
        places = {str(int(stem)): at for stem, at in places.items() if stem.isdecimal()} | places
    places |= {name: at for at, name in enumerate(truth.names)}
    places = {owner: places[_stem(owner)] for owner in file.images if _stem(owner) in places} | places
    return places | {name: at for at, name in enumerate(truth.image_ids) if file.numbered_as_truth}


def _by_image(file: SavedBoxes, table: Tensor, truth: Annotations, source: Any) -> list[Found]:
    """Each image's boxes, in the units of its objects."""
    if not (file.in_shares or file.numbered_as_truth):
        table[:, :2] -= truth.first_pixel
    parts = by_image(
        table, file.owners, _image_positions(file, truth), len(truth.names), file.path, f"those of {source}"
    )
    all_known = bool((table[:, 4] >= 0).all())
    found = [Found(part if all_known else part[part[:, 4] >= 0]) for part in parts]
    if file.in_shares and truth.objects:
        return [each.scaled(objects.frame) for each, objects in zip(found, truth.objects, strict=True)]
    return found


def _stem(name: str) -> str:
    path = PurePosixPath(name_as_text(name).replace("\\", "/"))
    return path.stem if is_image(name) or name.lower().endswith(".txt") else name_as_text(name)
