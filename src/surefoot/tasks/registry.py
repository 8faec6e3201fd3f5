"""The tasks, and which one an input calls for."""

from collections.abc import Callable, Mapping
from typing import Any

from surefoot.core.errors import unknown_name
from surefoot.tasks.classification.intake import ClassificationIntake
from surefoot.tasks.detection.intake import DetectionIntake
from surefoot.tasks.intake import Intake
from surefoot.tasks.segmentation.intake import SegmentationIntake

# The first that recognises an input takes it. Classification takes anything, so it comes last.
INTAKES: list[type[Intake]] = [DetectionIntake, SegmentationIntake, ClassificationIntake]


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
