"""Opening images with their labels in any form, and matching those labels to a model's."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.errors import InputError, reading, some, unknown_name
from surefoot.core.images import ImageSet
from surefoot.data.classes import name_key, numbered
from surefoot.data.files import Split
from surefoot.data.image_sets import set_of_files
from surefoot.data.label_sets import LabelSets, ListedLabels, with_label_sets
from surefoot.data.sources import has_class_labels, open_images
from surefoot.tasks.annotated.files import find_files
from surefoot.tasks.detection.boxes import Objects
from surefoot.tasks.detection.data.annotations import objects_of
from surefoot.tasks.detection.data.sources import holds_boxes, open_set, read_truth
from surefoot.tasks.synonyms import join_classes

_NO_LABEL = {"none", "nofinding", "nofindings", "nolabel", "nolabels"}  # these stand for an empty list


def has_only_objects(source: Any) -> bool:
    """Say whether a path or a Dataset is annotated with objects, as VOC and COCO are, and has no other labels."""
    with reading(source):
        return holds_boxes(source) and not has_class_labels(source)


def open_labelled(source: Any, split: Split, separator: str) -> ImageSet:
    """Open a set whose targets are (images, labels) booleans."""
    if not has_only_objects(source):
        images = open_images(source, split, label_separator=separator)
        return _listed_once(_with_one_hot(images))
    with reading(source):
        if not isinstance(source, str | PathLike):
            images = open_set(source, split, labelled=True)
            return with_label_sets(images, classes_present(objects_of(images), images.classes))
        truth = read_truth(source, split)
        images = set_of_files(Path(source), *find_files(truth.names, truth.folders, source))
    return with_label_sets(images, classes_present(truth.objects, truth.classes))


def classes_present(objects: Sequence[Objects], classes: tuple[str, ...] | None) -> LabelSets:
    """Give each image the classes of its objects, including the difficult ones and the crowds."""
    labels = torch.cat([each.table[:, 4] for each in objects]).long()
    names = classes or ListedLabels(numbered(len(labels.bincount())))
    present = torch.zeros(len(objects), len(names), dtype=torch.bool)
    present[torch.repeat_interleave(torch.tensor([len(each.table) for each in objects])), labels] = True
    return LabelSets(present, names)


def _with_one_hot(images: ImageSet) -> ImageSet:
    """Convert the labels of a format that has one class for each image, such as class folders."""
    targets = images.targets
    assert isinstance(targets, Tensor)
    if targets.dim() == 2:
        return images
    names = ListedLabels(images.classes or numbered(int(targets.max()) + 1))
    return replace(images, targets=functional.one_hot(targets, len(names)).bool(), classes=names)


def _listed_once(images: ImageSet) -> ImageSet:
    """Join the labels of an image that lies in several class folders, or that a table lists once for each label."""
    assert isinstance(images.targets, Tensor)
    keys = zip(map(posixpath.basename, images.ids), images.digests or images.ids, strict=True)
    first: dict[object, int] = {}
    owners = [first.setdefault(key, position) for position, key in enumerate(keys)]
    if len(first) == len(images):
        return images
    joined = LabelSets(images.targets, images.classes or ()).joined(owners)
    return with_label_sets(images, joined).select(list(first.values()))


def real_labels(names: tuple[str, ...]) -> tuple[str, ...]:
    """Leave out any word that stands for having no label, such as "No Finding"."""
    return tuple(name for name in names if name_key(name) not in _NO_LABEL)


def _places(names: tuple[str, ...], classes: tuple[str, ...], source: str) -> tuple[list[int], tuple[str, ...]]:
    """Return the position of each of the data's labels among the model's, or -1; and the best names for the latter."""
    is_listed = isinstance(names, ListedLabels)
    if names == numbered(len(names)):
        if len(names) > len(classes) or (len(names) < len(classes) and not is_listed):
            raise InputError(
                f"{source} has {len(names):,} labels with no names, but the model has {len(classes):,} outputs. "
                "Give a label for each output, or name the labels of both."
            )
        return list(range(len(names))), classes
    real = real_labels(names)
    if classes == numbered(len(classes)) and len(real) == len(classes):
        return [real.index(name) if name in real else -1 for name in names], real
    return join_classes(names, classes, source)


def only_labels(images: ImageSet, chosen: Sequence[str]) -> ImageSet:
    """Keep the labels that the user chose, in that order. With no choice, or with unnamed labels, all are kept."""
    assert isinstance(images.targets, Tensor) and images.classes is not None
    if not chosen or images.classes == numbered(len(images.classes)):
        return images
    places = [place for place in join_classes(chosen, images.classes, images.name)[0] if place >= 0]
    names = type(images.classes)(images.classes[place] for place in places)
    return replace(images, targets=images.targets[:, places], classes=names)


def judged_outputs(
    data: ImageSet, classes: tuple[str, ...], chosen: Sequence[str]
) -> tuple[tuple[str, ...], list[int], list[str]]:
    """Decide which of a model's outputs can be judged on this data.

    Args:
        data: The set, with its own labels.
        classes: The model's labels.
        chosen: The labels that the user wants judged, or none for all that both sides have.

    Returns:
        The best names for the model's labels, the positions of those to judge, and notes on what was decided.
    """
    assert data.classes is not None
    places, names = _places(data.classes, classes, data.name)
    if chosen:
        if -1 in (judged := _places(ListedLabels(chosen), names, "task.labels")[0]):
            raise unknown_name("label in task.labels", chosen[judged.index(-1)], names)
        return names, sorted(set(judged)), []
    lacking = [name for number, name in enumerate(names) if number not in places]
    if lacking and (unknown := _unknown(data, places)):
        raise InputError(
            f"{data.name} has labels that the model does not know ({some(unknown)}), and lacks some of the model's "
            f"({some(lacking)}). Rename them, give the model's names with --classes, or choose the labels to judge: "
            "--set task.labels=cat,dog. If a list was split wrongly, set task.separator."
        )
    notes = []
    if classes == numbered(len(classes)) != names:
        notes.append(f"The model's outputs have no names, so they were taken to be {some(names)}, in that order.")
    if lacking and isinstance(data.classes, ListedLabels):
        notes.append(
            f"No image is labelled {some(lacking)}, so every such tag counts as false. If those labels were not looked "
            "for, choose the others with --set task.labels=cat,dog."
        )
    elif lacking:
        notes.append(f"The data does not annotate {some(lacking)}, so the report and the guard leave those labels out.")
        return names, sorted(set(places) - {-1}), notes
    return names, list(range(len(classes))), notes


def aligned(images: ImageSet, classes: tuple[str, ...], judged: Sequence[int]) -> tuple[ImageSet, list[str]]:
    """Return the set with a column of targets for each `judged` position among the model's labels, and any notes."""
    assert isinstance(images.targets, Tensor) and images.classes is not None
    places, names = _places(images.classes, classes, images.name)
    lacking = [names[number] for number in judged if number not in places]
    if lacking and not isinstance(images.classes, ListedLabels):
        raise InputError(f"{images.name} does not annotate {some(lacking)}. Give every set the same labels.")
    known = [column for column, place in enumerate(places) if place >= 0]
    targets = torch.zeros(len(images), len(names), dtype=torch.bool)
    for column in known:  # two spellings may mean one label
        targets[:, places[column]] |= images.targets[:, column]
    unknown = _unknown(images, places)
    notes = [f"The model has no output for {some(unknown)}, so those labels were left out."] if unknown else []
    return replace(images, targets=targets[:, list(judged)], classes=tuple(names[each] for each in judged)), notes


def _unknown(images: ImageSet, places: Sequence[int]) -> list[str]:
    """List the labels that some image has and that the model lacks."""
    assert isinstance(images.targets, Tensor) and images.classes is not None
    labels = zip(images.classes, places, images.targets.any(0).tolist(), strict=True)
    return [name for name, place, occurs in labels if place < 0 and occurs and name_key(name) not in _NO_LABEL]
