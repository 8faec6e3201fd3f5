"""Where a segmenter's data, models and saved outputs come in. The readers are imported only when they are used."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.task import Task
from surefoot.data.classes import read_class_names
from surefoot.data.files import Split
from surefoot.models.options import ModelOptions
from surefoot.tasks.intake import Intake, Saved
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.task import Segmentation

_SEGMENTERS = re.compile(r"unet(3d)?|torchvision:(deeplab|fcn|lraspp).*", re.IGNORECASE)
_CLASSIFIERS = re.compile(r"lenet-?5|(timm|torchvision):.*", re.IGNORECASE)


class SegmentationIntake(Intake):
    name = "segmentation"
    options_type = SegmentationOptions
    options: SegmentationOptions

    @classmethod
    def recognises_saved(cls, predictions: Any, truth: Any) -> bool:
        if not isinstance(predictions, str | PathLike):
            return getattr(predictions, "ndim", 0) > 3 or getattr(truth, "ndim", 0) > 2
        folder = Path(predictions).expanduser()
        return folder.is_dir() and next(folder.rglob("*.[nN][pP][zZ]"), None) is not None

    def open_saved(self, members: Sequence[Any], truth: Any, labelled: bool, like: Saved | None = None) -> Saved:
        from surefoot.tasks.segmentation.saved import open_saved

        images, notes = open_saved(members, truth if labelled else None, labelled, self.options, like and like.images)
        assert images.classes is not None
        return Saved(self.task(images.classes), images, notes)

    @classmethod
    def recognises(cls, model: ModelOptions, module: nn.Module | None, data: Any) -> bool:
        if _SEGMENTERS.fullmatch(model.name) or _CLASSIFIERS.fullmatch(model.name):
            return bool(_SEGMENTERS.fullmatch(model.name))
        from surefoot.tasks.segmentation.sources import holds_masks

        return holds_masks(data)

    def open_data(self, source: Any, split: Split, labelled: bool) -> ImageSet:
        from surefoot.tasks.segmentation.sources import grouped, open_labelled, open_unlabelled

        try:
            if not labelled:
                return open_unlabelled(source, split)
            return grouped(open_labelled(source, split, self.options.masks), self.options.groups)
        except OSError as error:
            raise InputError(f"{error.filename or source} cannot be read ({error.strerror or error}).") from error

    def open_model(self, options: ModelOptions, module: nn.Module | None, data: ImageSet, to_train: bool) -> Model:
        from surefoot.tasks.segmentation.joining import own_classes
        from surefoot.tasks.segmentation.opening import open_segmenter

        if not to_train:
            return open_segmenter(options, module, self.options, data, None)
        stated = read_class_names(options.classes) if isinstance(options.classes, str) else options.classes
        classes = stated or own_classes(data, self.options)
        return open_segmenter(options.model_copy(update={"classes": None}), module, self.options, data, classes)

    def align(self, images: ImageSet, model: Model) -> ImageSet:
        from surefoot.tasks.segmentation.joining import joined

        images, note = joined(images, model.classes, self.options)
        self.notes.append(note)
        return images

    def task(self, classes: tuple[str, ...]) -> Task:
        background = self.options.background
        if background is not None and background >= len(classes):
            raise InputError(f"task.background is {background}, but the classes run from 0 to {len(classes) - 1}.")
        return Segmentation(classes, background, self.options.dice_loss, self.options.maps)
