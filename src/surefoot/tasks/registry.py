"""The table of tasks: which one an input calls for, and the name under which a guard stores each."""

from collections.abc import Callable, Mapping
from typing import Any

from surefoot.core.errors import unknown_name
from surefoot.core.task import Task
from surefoot.data.classes import name_key
from surefoot.tasks.classification.loader import ClassificationLoader
from surefoot.tasks.classification.postprocessor import ClassifierPostprocessor
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.detection.loader import DetectionLoader
from surefoot.tasks.detection.postprocessor import DetectorPostprocessor
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.loader import TaskLoader
from surefoot.tasks.postprocessor import Postprocessor
from surefoot.tasks.segmentation.loader import SegmentationLoader
from surefoot.tasks.segmentation.postprocessor import SegmenterPostprocessor
from surefoot.tasks.segmentation.task import Segmentation

# The first that recognises an input takes it. Classification takes anything, so it comes last.
TASK_LOADERS: list[type[TaskLoader]] = [DetectionLoader, SegmentationLoader, ClassificationLoader]
POSTPROCESSORS: dict[str, tuple[type[Task], type[Postprocessor[Any]]]] = {
    "classification": (Classification, ClassifierPostprocessor),
    "top class": (TopClassOnly, ClassifierPostprocessor),
    "segmentation": (Segmentation, SegmenterPostprocessor),
    "detection": (Detection, DetectorPostprocessor),
}


def choose_task_loader(table: Mapping[str, Any], fits: Callable[[type[TaskLoader]], bool]) -> TaskLoader:
    """Return the loader of a run's task.

    Args:
        table: The user's [task] table. Its `name` decides, and so do keys that only one task has.
        fits: Otherwise the first loader for which this returns True is taken.
    """
    options = dict(table)
    if (name := options.pop("name", None)) is None:
        knowing = [
            task_loader
            for task_loader in TASK_LOADERS
            if options.keys() <= task_loader.options_type.model_fields.keys()
        ]
        return (knowing[0] if len(knowing) == 1 else next(filter(fits, TASK_LOADERS)))(options)
    known = {task_loader.name: task_loader for task_loader in TASK_LOADERS}
    if (key := name_key(str(name))) not in known:
        raise unknown_name("task", str(name), known)
    return known[key](options, is_stated=True)


def stored_name(task: Task) -> str:
    """Return the name under which a guard stores this task."""
    return next(name for name, (kind, _) in POSTPROCESSORS.items() if type(task) is kind)
