"""The tasks: which one an input calls for, and the names under which guards store them."""

from collections.abc import Callable, Mapping
from typing import Any

from surefoot.core.errors import unknown_name
from surefoot.core.task import Task
from surefoot.tasks.classification.intake import ClassificationIntake
from surefoot.tasks.classification.serving import ClassifierServing
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.detection.intake import DetectionIntake
from surefoot.tasks.detection.serving import DetectorServing
from surefoot.tasks.detection.task import Detection
from surefoot.tasks.intake import Intake
from surefoot.tasks.segmentation.intake import SegmentationIntake
from surefoot.tasks.segmentation.serving import SegmenterServing
from surefoot.tasks.segmentation.task import Segmentation
from surefoot.tasks.serving import Serving

# The first that recognises an input takes it. Classification takes anything, so it comes last.
INTAKES: list[type[Intake]] = [DetectionIntake, SegmentationIntake, ClassificationIntake]
SERVINGS: dict[str, tuple[type[Task], type[Serving[Any]]]] = {
    "classification": (Classification, ClassifierServing),
    "top class": (TopClassOnly, ClassifierServing),
    "segmentation": (Segmentation, SegmenterServing),
    "detection": (Detection, DetectorServing),
}


def choose_intake(table: Mapping[str, Any], fits: Callable[[type[Intake]], bool]) -> Intake:
    """The one that the [task] table names or that alone knows its keys, or else the first that fits."""
    options = dict(table)
    if (name := options.pop("name", None)) is None:
        knowing = [intake for intake in INTAKES if options.keys() <= intake.options_type.model_fields.keys()]
        return (knowing[0] if len(knowing) == 1 else next(filter(fits, INTAKES)))(options)
    known = {intake.name: intake for intake in INTAKES}
    if name not in known:
        raise unknown_name("task", str(name), known)
    return known[name](options)


def stored_name(task: Task) -> str:
    return next(name for name, (kind, _) in SERVINGS.items() if type(task) is kind)
