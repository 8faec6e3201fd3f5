"""Turns a classifier's task into a screening task: it finds the positive class, and checks the user's terms."""

import re
from dataclasses import replace

from torch import Tensor

from surefoot.calibration.prevalence import PositiveCalibrator
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.estimator import Estimator
from surefoot.core.exhibits import RoutineNote
from surefoot.core.images import ImageSet
from surefoot.core.screening import Costs, Screening
from surefoot.core.task import Task
from surefoot.data.classes import name_key, numbered
from surefoot.tasks.classification.task import Classification, TopClassOnly

_CLEARLY_RARER = 0.4  # a share of the images
_SAYS_NEGATIVE = re.compile(
    r"(ok|okay|good|pass(ed)?|normal|healthy|benign|clean|intact|neg(ative)?|none|false|absent|control|empty|rest"
    r"|others?|background|(no|non|not|without)([\W_].*)?|.*[\W_]free)",
    re.IGNORECASE,
)


def for_screening(
    task: Task, images: ImageSet, positive: str, prevalence: float | None, costs: Costs | None, only_miss: str
) -> tuple[Task, list[str]]:
    """Give a classifier's task its positive class, if it has two classes or the user named one.

    Args:
        task: The run's task.
        images: The labelled images that the guard will be fitted on.
        positive: The name or number that the user gave, if any.
        prevalence: The share of positives that the user expects, if any.
        costs: The user's costs, if any.
        only_miss: The class of `--max-miss`, if that is the only promise.

    Returns:
        The task, and a note on how its positive class was chosen unless the user named it.
    """
    given = {"--positive": positive, "--prevalence": prevalence, "--costs": costs}
    flag = next((name for name, value in given.items() if value), "")
    if not isinstance(task, Classification) or type(task) not in (Classification, TopClassOnly):
        if flag:
            raise InputError(
                f"{flag} is for classifiers that give an image one class, and this run is of {task.profile.task}. "
                "To limit the misses of a class, use --max-miss."
            )
        return task, []
    if not positive and len(task.classes) != 2:
        if flag:
            example = f"--positive {task.classes[-1]}"
            raise InputError(f"{flag} needs to know which of the {len(task.classes)} classes you look for: {example}.")
        return task, []
    assert isinstance(images.targets, Tensor)
    counts = images.targets.bincount(minlength=len(task.classes))
    number, notes = (_class_number(task.classes, positive), []) if positive else _likely_positive(task.classes, counts)
    only_limits_misses = only_miss == task.classes[number] or (
        only_miss == str(number) and only_miss not in task.classes
    )
    screening = Screening(number, prevalence, costs, only_limits_misses)
    if screening.adapts_guard and isinstance(task, TopClassOnly):
        raise InputError(
            f"Costs and a prevalence need the probability of “{task.classes[number]}” for every image, and these "
            "outputs hold only the top class. Save the logits or the probabilities of all the classes."
        )
    return replace(task, screening=screening), notes


def guard_calibrator(screening: Screening) -> Estimator:
    """Return the stage that a guard needs after its method's own, if the terms adapt it. It is not yet fitted."""
    return PositiveCalibrator(screening.positive, screening.prevalence)


def _class_number(classes: tuple[str, ...], name: str) -> int:
    """Find a class by its name, by that name in another letter case, or else by its number."""
    for known, wanted in (
        (classes, name),
        (tuple(map(name_key, classes)), name_key(name)),
        (numbered(len(classes)), name),
    ):
        if wanted in known:
            return known.index(wanted)
    raise unknown_name("--positive class", name, classes)


def _likely_positive(classes: tuple[str, ...], counts: Tensor) -> tuple[int, list[str]]:
    """Choose the positive one of two classes, and say why."""

    def note(number: int, reason: str) -> str:
        return f"“{classes[number]}” was taken as the positive class, {reason}. --positive names the other one."

    negative = [bool(_SAYS_NEGATIVE.fullmatch(name)) for name in classes]
    if sum(negative) == 1:
        number = negative.index(False)
        return number, [RoutineNote(note(number, f"since “{classes[1 - number]}” reads as the negative one"))]
    if sorted(classes) == ["0", "1"]:
        return classes.index("1"), [RoutineNote(note(classes.index("1"), "as is usual"))]
    if counts.min() < _CLEARLY_RARER * counts.sum():
        return int(counts.argmin()), [note(int(counts.argmin()), "since it is the rarer one")]
    return 1, [note(1, "since it comes second")]
