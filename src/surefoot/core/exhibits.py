"""What a task hands to the report, so that the report need not know the task."""

import math
from dataclasses import dataclass
from typing import SupportsFloat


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
    uri: str  # a data: URI
    caption: str


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    pictures: tuple[Picture, ...]
    wide: bool = False  # a row for each picture, rather than thumbnails


@dataclass(frozen=True)
class Table:
    """Shown in the report (its first rows, if it is long) and written whole to NAME.csv."""

    name: str
    title: str
    explanation: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str | int | float | None, ...], ...]  # None is undefined


def cell(value: SupportsFloat) -> float | None:
    """A figure as a table holds it."""
    return None if math.isnan(value) else float(value)
