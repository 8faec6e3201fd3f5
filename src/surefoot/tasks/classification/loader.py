"""Opening a classifier's data, models and saved outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError, unknown_name
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.core.task import Task
from surefoot.data.classes import align, check_filed_once, multi_label_error, name_key, numbered
from surefoot.data.files import Split
from surefoot.data.label_sets import listing_several
from surefoot.data.saved.logits import Kind
from surefoot.data.sources import open_images
from surefoot.data.splits import subset
from surefoot.models.options import ModelOptions
from surefoot.tasks.classification import saved
from surefoot.tasks.classification.opening import open_classifier
from surefoot.tasks.classification.task import Classification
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
        return saved.open_for_run(members, truth, labelled, self.options.kind, like)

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

    def open_frozen(
        self, options: ModelOptions, module: nn.Module | None, test: ImageSet, train: ImageSet | None
    ) -> Model:
        return self.open_model(options, module, test, to_train=False, probe_data=train)

    def open_model(
        self,
        options: ModelOptions,
        module: nn.Module | None,
        data: ImageSet,
        to_train: bool,
        probe_data: ImageSet | None = None,
    ) -> Model:
        check_filed_once(data)
        classes = (options.class_names() or _classes(data)) if to_train else None
        example = listing_several(data.classes or ()) if to_train and not self.is_stated else ""
        if example and not any(example in name.split("/") for name in data.ids):  # a folder's name is never a list
            raise multi_label_error(f"{data.name} has the label '{example}', which lists several classes")
        return open_classifier(
            options,
            module,
            train_classes=classes,
            data_preprocess=data.preprocess,
            data=data,
            probe_data=probe_data,
            multi_label=False if self.is_stated else None,
        )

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


def _classes(images: ImageSet) -> tuple[str, ...]:
    assert isinstance(images.targets, Tensor)
    return images.classes or numbered(int(images.targets.max()) + 1)


def _unlabelled(images: ImageSet) -> ImageSet:
    """Drop the labels of an out-of-distribution set, but keep their names for the report."""
    assert isinstance(images.targets, Tensor)
    classes = _classes(images)
    return replace(images, targets=None, kinds=[classes[number] for number in images.targets.tolist()])
