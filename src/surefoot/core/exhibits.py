"""What a task hands to the report, so that the report need not know the task."""

import math
from dataclasses import dataclass
from typing import Any, SupportsFloat

# The name of the table of figures by class, from which the verdict learns which classes are missed. Its first two
# columns are the class and how many images, pixels or objects it has. Among the others are `precision`, `recall`,
# `recall_low` and `recall_high`, and for masks `iou`, `iou_low` and `iou_high`.
CLASS_TABLE = "per_class"


class RoutineNote(str):
    """A note on how the input was read, where there was no real doubt. The verdict folds such notes away.

    A note that is a plain string stays in view, so use that for a decision that the user might dispute.
    """


@dataclass(frozen=True)
class Profile:
    """How a task's results are spoken of."""

    task: str
    units: str  # what an outcome is, in the plural: images, pixels, boxes
    quality: str  # the metric of how good the answers are
    ranked_by: str  # the proper metric behind the advice; lower is better
    headline: tuple[str, ...]  # the columns of the method table
    swept: tuple[str, ...]  # the metrics drawn against shift strength
    chance: float | None = None  # the quality that guessing reaches
    calibrators: tuple[str, ...] = ()  # that are tried unasked on the baseline, in place of +auto
    selective: bool = False  # `ranked_by` covers only the answers given, so giving fewer can improve it
    telltale: str = ""  # the metric that `chance` is of, where guessing scores well on the quality
    brief: tuple[str, ...] = ()  # further metrics that even a summary must show
    background: int | None = None  # an easy class, which flatters every figure that is over all units
    pitfalls: tuple[str, ...] = ()  # further ways in which a good model comes to look as if it guessed


@dataclass(frozen=True)
class Picture:
    uri: str  # a data: URI; empty where the image is withheld and only the caption is shown
    caption: str


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    pictures: tuple[Picture, ...]
    wide: bool = False  # a row for each picture, rather than thumbnails
    shareable: bool = False  # its pictures are charts, which neither show nor name a test image


@dataclass(frozen=True)
class Table:
    """Shown in the report (its first rows, if it is long) and written whole to NAME.csv."""

    name: str
    title: str
    explanation: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str | int | float | None, ...], ...]  # None is undefined
    shareable: bool = False  # it names no test image

    def records(self) -> list[dict[str, Any]]:
        """Each row, with its cells under the names of their columns."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def plain_name(method: str) -> str:
    """A method's name as a sentence gives it: "your model + temperature" for `vanilla+temperature`."""
    return " + ".join("your model" if part == "vanilla" else part for part in method.split("+"))


def cell(value: SupportsFloat) -> float | None:
    """A figure as a table holds it."""
    return None if math.isnan(value) else float(value)
