"""What a task hands to the report, so that the report need not know the task."""

import math
from dataclasses import dataclass
from typing import Any, SupportsFloat

from surefoot.core.screening import Screening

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
    """Tells the report which metrics and words suit a task."""

    task: str
    units: str  # what an outcome is, in the plural: images, pixels, boxes
    quality: str  # the metric of how good the answers are
    ranked_by: str  # the proper scoring rule behind the advice; lower is better
    headline: tuple[str, ...]  # the columns of the method table
    swept: tuple[str, ...]  # the metrics drawn against shift strength
    chance: float | None = None  # the quality that guessing reaches
    calibrators: tuple[str, ...] = ()  # the calibrators that are tried by default, in place of +auto
    selective: bool = False  # `ranked_by` covers only the answers given, so giving fewer can improve it
    telltale: str = ""  # the metric that `chance` is of, where guessing scores well on the quality
    brief: tuple[str, ...] = ()  # further metrics that even a summary must show
    background: int | None = None  # an easy class, which flatters every figure that is over all units
    pitfalls: tuple[str, ...] = ()  # further ways in which a good model comes to look as if it guessed
    screening: Screening | None = None  # the positive class, if there is one
    truths: str = ""  # what the members of all classes together are called, if not what those of one class are


@dataclass(frozen=True)
class Curve:
    """One line of a `Plot`."""

    label: str  # for the key; may be empty
    points: tuple[tuple[float, float], ...]
    is_reference: bool = False  # It is drawn grey and dashed.


@dataclass(frozen=True)
class Plot:
    """A chart as plain data, which the report draws. The x axis runs from 0 to 100%."""

    x_label: str
    y_label: str
    curves: tuple[Curve, ...]
    bars: tuple[float, ...] = ()  # the heights of equally wide bars behind the curves
    is_reliability: bool = False  # The y axis runs from 0 to 100% too, with a diagonal, and points are marked.


@dataclass(frozen=True)
class Picture:
    """An image or a chart, with its caption."""

    uri: str  # a data: URI; empty for a chart, and where the image is withheld
    caption: str
    plot: Plot | None = None


@dataclass(frozen=True)
class Gallery:
    """A section of the report that consists of pictures."""

    title: str
    explanation: str
    pictures: tuple[Picture, ...]
    wide: bool = False  # a row for each picture, rather than a grid of small ones
    shareable: bool = False  # its pictures are charts, which neither show nor name a test image


@dataclass(frozen=True)
class Table:
    """A table that is written to NAME.csv. The report shows its first rows."""

    name: str
    title: str
    explanation: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str | int | float | None, ...], ...]  # None is undefined
    shareable: bool = False  # it names no test image

    def columns_with_intervals(self) -> list[tuple[int, tuple[int, ...]]]:
        """The position of each column that a page shows, with those of its NAME_low and NAME_high if it has them."""
        places = {name: at for at, name in enumerate(self.columns)}
        ends = {
            name: (places[f"{name}_low"], places[f"{name}_high"])
            for name in places
            if {f"{name}_low", f"{name}_high"} <= places.keys()
        }
        folded = {at for pair in ends.values() for at in pair}
        return [(at, ends.get(name, ())) for at, name in enumerate(self.columns) if at not in folded]

    def records(self) -> list[dict[str, Any]]:
        """Each row, with its cells under the names of their columns."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def plain_name(method: str) -> str:
    """A method's name as a sentence gives it: "your model + temperature" for `vanilla+temperature`."""
    return " + ".join("your model" if part == "vanilla" else part for part in method.split("+"))


def cell(value: SupportsFloat) -> float | None:
    """Convert a figure to a cell of a `Table`, in which NaN is None."""
    return None if math.isnan(value) else float(value)
