"""Clear errors for sound data that is given with a model of another task, or of a kind that surefoot does not know.

The model decides the task, so such data would otherwise be blamed for being in the wrong format.
"""

from typing import Any

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.files import Split
from surefoot.data.sources import FOLDERS_OF_IMAGES
from surefoot.tasks.classification.loader import ClassificationLoader
from surefoot.tasks.detection.data.sources import holds_boxes
from surefoot.tasks.detection.loader import DetectionLoader
from surefoot.tasks.loader import TaskLoader
from surefoot.tasks.segmentation.data.sources import holds_masks
from surefoot.tasks.segmentation.loader import SegmentationLoader

_NO_DETECTOR = (
    "{model} is not a detector that surefoot can run, and {data} holds boxes. Give a detector of Ultralytics, "
    "torchvision or Hugging Face, an ONNX export of YOLO or DETR, or a file.py:factory whose model returns boxes, "
    "scores and labels for each image (--set task.name=detection shows why yours does not). For any other, "
    "save its boxes and run: surefoot score BOXES --truth {data}"
)
_NO_SEGMENTER = (
    "{model} is not a segmenter that surefoot can run, and {data} holds masks. Give a model that returns a score for "
    "each class at each pixel. A model of instance masks, such as Mask R-CNN, needs COCO or YOLO labels."
)


def check_model_suits_data(
    task_loader: TaskLoader, model: str, data: Any, split: Split, opened: ImageSet | None
) -> None:
    """Blame the model if its task cannot make sense of the data, and another task can.

    Args:
        task_loader: The loader of the task that was chosen for the model.
        model: The model's name.
        data: The path or Dataset from which the task was chosen.
        split: The part of it that the run uses.
        opened: What the loader made of it, or None if opening the run's sets failed.
    """
    if data is None or _makes_sense(task_loader, data, split, opened):
        return
    others = (
        (DetectionLoader({"boxes_only": True}), holds_boxes, _NO_DETECTOR),
        (SegmentationLoader({}), holds_masks, _NO_SEGMENTER),
    )
    if any(other.name == task_loader.name and holds(data) for other, holds, _ in others):
        return  # it is this task's data, with a fault of its own
    for other, holds, message in others:
        if holds(data) and (images := _opened(other, data, split)):
            raise InputError(message.format(model=model, data=images.name))


def _makes_sense(task_loader: TaskLoader, data: Any, split: Split, opened: ImageSet | None) -> bool:
    """Whether the task can read the data. A classifier may mistake a folder of boxes or masks for class folders."""
    if (images := opened or _opened(task_loader, data, split)) is None:
        return False
    classes = {name.lower() for name in images.classes or ()}
    return not isinstance(task_loader, ClassificationLoader) or not (len(classes) == 1 or classes & FOLDERS_OF_IMAGES)


def _opened(task_loader: TaskLoader, data: Any, split: Split) -> ImageSet | None:
    try:
        return task_loader.open_data(data, split, True)
    except InputError:
        return None
