"""Where a classifier's data, models and saved outputs come in."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some, unknown_name
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.core.task import Task
from surefoot.data.classes import align, name_key, numbered
from surefoot.data.files import Split
from surefoot.data.multi_label import check_filed_once
from surefoot.data.saved.files import read_outputs
from surefoot.data.saved.logits import Kind
from surefoot.data.saved.outputs import SavedOutputs, outputs_from_arrays
from surefoot.data.sources import open_images
from surefoot.data.splits import subset
from surefoot.data.tables.files import is_frame
from surefoot.models.options import ModelOptions
from surefoot.tasks.classification.opening import open_classifier
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.loader import Saved, TaskLoader


class ClassificationOptions(Options):
    kind: Kind | None = None  # of saved outputs


class ClassificationLoader(TaskLoader):
    name = "classification"
    options_type = ClassificationOptions
    options: ClassificationOptions

    @classmethod
    def recognises_saved(cls, predictions: Any, truth: Any) -> bool:
        return True

    def open_saved(self, members: Sequence[Any], truth: Any, labelled: bool, like: Saved | None = None) -> Saved:
        files = [self._read(source, truth, labelled) for source in members]
        floor = (like and like.reading["floor"]) or min((file.floor for file in files if file.floor), default=None)
        classes = like.task.classes if like else files[0].classes
        first, *others = (file.ordered_as(classes).floored_at(floor) for file in files)
        for other in others:
            _check_members(first, other)
        task = Classification(first.classes) if first.top_label is None else TopClassOnly(first.classes)
        labels, top_label = first.labels, first.top_label
        logits = [one for file in (first, *others) for one in file.logits]
        if like is not None and (type(task) is not type(like.task) or (top_label is None and task != like.task)):
            raise InputError(
                f"{first.name} holds {_contents(task)}, but {like.images.name} holds {_contents(like.task)}. "
                "Save both in the same way, from the same model."
            )
        if top_label is not None:
            if like is not None:
                labels, top_label = (
                    _renumbered(like.task.classes, first.classes, side) for side in (labels, top_label)
                )
            logits = [torch.cat([logits[0], top_label[:, None].float()], dim=1)]
        digests = _row_digests(first.ids, logits[0])
        images = ImageSet(
            first.name, first.ids, None, labels, digests, first.classes, first.groups, outputs=tuple(logits)
        )
        notes = tuple(note for file in files for note in file.notes)
        return Saved(task, images, notes, {"kind": first.kind, "stated": self.options.kind, "floor": floor})

    def _read(self, source: Any, truth: Any, labelled: bool) -> SavedOutputs:
        if isinstance(source, str | PathLike) or is_frame(source):
            return read_outputs(source, truth, self.options.kind, labelled)
        if labelled and (truth is None or isinstance(truth, str | PathLike)):
            raise InputError("Outputs in memory need their labels in memory: score(outputs, labels).")
        return outputs_from_arrays(source, truth, self.options.kind)

    @classmethod
    def recognises(cls, model: ModelOptions, module: nn.Module | None, data: Any) -> bool:
        return True

    def open_data(self, source: Any, split: Split, labelled: bool) -> ImageSet:
        try:
            images = open_images(source, split, labelled=True)
        except InputError:
            if labelled:
                raise
            return open_images(source, split, labelled=False)
        return images if labelled else _unlabelled(images)

    def open_model(self, options: ModelOptions, module: nn.Module | None, data: ImageSet, to_train: bool) -> Model:
        check_filed_once(data)
        classes = (options.class_names() or _classes(data)) if to_train else None
        return open_classifier(options, module, train_classes=classes, data_preprocess=data.preprocess, data=data)

    def align(self, images: ImageSet, model: Model) -> ImageSet:
        return align(images, model.classes, model.aliases)

    def task(self, classes: tuple[str, ...]) -> Task:
        return Classification(classes)

    def without_classes(self, images: ImageSet, unknown: Sequence[str], strict: bool) -> tuple[ImageSet, ImageSet]:
        assert isinstance(images.targets, Tensor)
        classes = _classes(images)
        for name in unknown if strict else ():
            if name_key(name) not in map(name_key, classes):
                raise unknown_name(f"class of {images.name}", name, classes)
        stays = torch.tensor([name_key(name) not in map(name_key, unknown) for name in classes])
        names = tuple(name for name, kept in zip(classes, stays.tolist(), strict=True) if kept)
        known = replace(images, targets=stays.cumsum(0)[images.targets] - 1, classes=names)
        is_known = stays[images.targets]
        return subset(known, is_known), subset(_unlabelled(images), ~is_known)


def _row_digests(ids: Sequence[str], logits: Tensor) -> list[bytes]:
    """Rows of two files are one image if name and outputs agree. Row numbers are no names, so those give none."""
    if ids[0] == "0":
        return []
    return [name.encode() + row.tobytes() for name, row in zip(ids, logits[:, :8].numpy(), strict=True)]


def _classes(images: ImageSet) -> tuple[str, ...]:
    assert isinstance(images.targets, Tensor)
    return images.classes or numbered(int(images.targets.max()) + 1)


def _unlabelled(images: ImageSet) -> ImageSet:
    """An unknown set needs no labels. Where it has some, they name its classes in the report."""
    assert isinstance(images.targets, Tensor)
    classes = _classes(images)
    return replace(images, targets=None, kinds=[classes[number] for number in images.targets.tolist()])


def _contents(task: Task) -> str:
    return "the top class only" if isinstance(task, TopClassOnly) else f"the classes {some(task.classes)}"


def _renumbered(classes: tuple[str, ...], own: tuple[str, ...], numbers: Tensor | None) -> Any:
    """A top-1 file knows only the classes that occur in it. Those that the test set lacks come after its own."""
    joined = {name: number for number, name in enumerate(dict.fromkeys((*classes, *own)))}
    return None if numbers is None else torch.tensor([joined[name] for name in own])[numbers]


def _check_members(first: SavedOutputs, other: SavedOutputs) -> None:
    if first.top_label is not None or other.top_label is not None:
        fault = "hold the top class only, which cannot be averaged"
    elif first.classes != other.classes:
        fault = "differ in their classes"
    elif list(first.ids) != list(other.ids) or digest(first.labels) != digest(other.labels):
        fault = "differ in their rows or labels"
    else:
        return
    raise InputError(f"{first.name} and {other.name} {fault}. An ensemble's members score the same images in order.")
