"""The tasks that a guard can be for, by the names under which it stores them."""

from typing import Any

from surefoot.core.task import Task
from surefoot.tasks.classification.serving import ClassifierServing
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.detection.serving import DetectorServing
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.segmentation.serving import SegmenterServing
from surefoot.tasks.segmentation.task import Segmentation
from surefoot.tasks.serving import Serving

SERVINGS: dict[str, tuple[type[Task], type[Serving[Any]]]] = {
    "classification": (Classification, ClassifierServing),
    "top class": (TopClassOnly, ClassifierServing),
    "segmentation": (Segmentation, SegmenterServing),
    "detection": (Detection, DetectorServing),
}


def stored_name(task: Task) -> str:
    return next(name for name, (kind, _) in SERVINGS.items() if type(task) is kind)
