"""Opening a detector's data, models and saved boxes."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from surefoot.core.errors import InputError, reading
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.task import Task
from surefoot.data.documents import gc_paused
from surefoot.data.files import Split
from surefoot.data.sources import in_no_known_layout
from surefoot.models.options import ModelOptions
from surefoot.models.registry import family_of
from surefoot.tasks.detection.data.annotations import aligned
from surefoot.tasks.detection.data.sources import open_set
from surefoot.tasks.detection.data.true_shapes import with_shapes
from surefoot.tasks.detection.models.opening import is_detector, open_detector
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.report.export import check_destination
from surefoot.tasks.detection.saved import results
from surefoot.tasks.detection.saved.numbering import guard_numbering
from surefoot.tasks.detection.saved.reader import Joined, join_labelled, join_unlabelled
from surefoot.tasks.detection.shapes import Shape
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.loader import Saved, TaskLoader, output_for_blank_image, saved_paths


class DetectionLoader(TaskLoader):
    name = "detection"
    options_type = DetectionOptions
    options: DetectionOptions
    _numbers: tuple[int, ...] = ()  # each model label's class, or -1; set once a model is open
    _shape: Shape = "box"  # what the detections are judged by; set with the model or the saved test set
    _test: Joined  # the test set, once its saved boxes are open

    @classmethod
    def recognises_saved(cls, predictions: Any, truth: Any) -> bool:
        if not isinstance(predictions, str | PathLike) or Path(predictions).suffix.lower() in (".csv", ".npz"):
            return False
        with reading(predictions):
            return results.recognises(Path(predictions).expanduser())

    def open_saved(self, members: Sequence[Any], truth: Any, labelled: bool, like: Saved | None = None) -> Saved:
        if self.options.nms:
            raise InputError("Saved boxes are judged as they are, so task.nms does not apply. Leave it out.")
        boxes_only = self.options.boxes_only
        with reading(members[0]), gc_paused():
            files = [results.read(path, self.options.names) for path in saved_paths(members)]
            if like is None:
                joined = self._test = join_labelled(files, truth, None, boxes_only)
                self._shape = joined.shape
            elif labelled:
                joined = join_labelled(files, truth, self._test, boxes_only)
            else:
                joined = join_unlabelled(files, self.options.ood_images, self._test)
        classes, notes = joined.images.classes or (), joined.notes
        numbering = guard_numbering(files[0], self._test.truth, classes, self._test.first)
        if like is None and "category_ids" in numbering:
            notes.append(
                f"The guard reads further COCO results as it did {files[0].path}. For boxes in memory or in text "
                "files, and in its JSON export, it uses the model's own class numbers, which start at 0."
            )
        return Saved(self.task(classes), joined.images, tuple(notes), numbering)

    @classmethod
    def recognises(cls, model: ModelOptions, module: nn.Module | None, data: Any) -> bool:
        if module is None and (family := family_of(model.name)):
            return family == "detector"
        with reading(data):
            if is_detector(model, module, data):
                return True
            return in_no_known_layout(data) and _are_boxes(output_for_blank_image(model, module))

    def open_data(self, source: Any, split: Split, labelled: bool) -> ImageSet:
        with reading(source):
            return open_set(source, split, labelled)

    def open_model(self, options: ModelOptions, module: nn.Module | None, data: ImageSet, to_train: bool) -> Model:
        detector = open_detector(options, module, self.options, data, to_train)
        self._numbers, self._shape = detector.numbers, "box" if self.options.boxes_only else detector.shape
        self.options = self.options.model_copy(update={"nms": detector.nms})
        return detector.model

    def align(self, images: ImageSet, model: Model) -> ImageSet:
        images, notes = with_shapes(images, self._shape, self.options.boxes_only)
        self.notes += notes
        return aligned(images, model.classes)

    def task(self, classes: tuple[str, ...]) -> Task:
        if self.options.save:
            check_destination(Path(self.options.save).expanduser())
        return Detection(classes, self._numbers, self.options, self._shape)


def _are_boxes(output: Any) -> bool:
    """Say whether a model's output is a list with a dict of boxes for each image, as torchvision's detectors give."""
    return isinstance(output, list) and any(isinstance(each, Mapping) and "boxes" in each for each in output)
