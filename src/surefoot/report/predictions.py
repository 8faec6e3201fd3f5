"""Writes a guard's answers to CSV or JSON as they come, and summarises them for the terminal."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any, TextIO

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from surefoot.conformal.quantiles import NEVER
from surefoot.core.columns import signal_column
from surefoot.core.output_file import OutputFile
from surefoot.guard.drift import Survey
from surefoot.guard.guard import Guard
from surefoot.ood.gate import Gate
from surefoot.report.sheets import csv_cell
from surefoot.report.terminal import plain_text
from surefoot.tasks.answers import PROBABILITY_PREFIX, Row

_SHOWN, _ERRORS_SHOWN = 40, 5
_NOT_SHOWN = (
    *("label", "accepted", "reason", "guard_id", "time"),
    *("score", "image_accepted", "image_reason", "margin_x", "margin_y", "shape"),
)
_REASONS = "", "unsure", "unfamiliar", "unreadable"


@dataclass
class Summary:
    """The first rows and the totals of the answers, which the terminal shows."""

    guard: Guard
    first: list[Row] = field(default_factory=list)
    rows: int = 0
    reasons: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_REASONS, 0))
    errors: list[str] = field(default_factory=list)  # one for each unreadable input
    warnings: list[str] = field(default_factory=list)  # about the inputs as a whole
    survey: Survey | None = None
    worst_first: bool = False
    review: str = ""  # what was written for a reviewer, in words
    images: Counter[str] = field(default_factory=Counter)  # by their reason, where an image has a row for each box
    _last_file: str | None = None

    def add(self, row: Row) -> None:
        if self.rows < _SHOWN:
            self.first.append(row)
        self.rows += 1
        if "image_reason" in row and row["file"] != self._last_file:  # an image's rows come together
            self.images[row["image_reason"]] += 1
        self._last_file = row["file"]
        if row["accepted"] is not None:
            self.reasons[row["reason"]] += 1

    def __rich__(self) -> RenderableType:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        shown = [name for name in self.first[0] if name not in _NOT_SHOWN and not name.startswith(signal_column(""))]
        positive = PROBABILITY_PREFIX + (self.survey.positive if self.survey else "")
        shown = [name for name in shown if name == positive or not name.startswith(PROBABILITY_PREFIX)]
        shown = [name for name in shown if any(row[name] is not None for row in self.first)]
        if "expected_dice" in shown and all(row["confidence"] == row["expected_dice"] for row in self.first):
            shown.remove("confidence")
        for name in (*shown, "decision"):
            titles = {"name": "Class", positive: f"P({positive.removeprefix(PROBABILITY_PREFIX)})"}
            table.add_column(plain_text(titles.get(name, name.replace("_", " ").capitalize())), overflow="fold")
        above = (f"{folder}/" for folder in PurePosixPath(self.first[0]["file"]).parents)
        folder = next((each for each in above if all(row["file"].startswith(each) for row in self.first)), "")
        largest = {name: max(_magnitude(row[name]) for row in self.first) for name in shown}
        for row in (each | {"file": each["file"].removeprefix(folder)} for each in self.first):
            decision = {True: "accept", False: f"refer: {row['reason']}", None: "nothing found"}[row["accepted"]]
            table.add_row(*(plain_text(_brief(row[name], largest[name])) for name in shown), decision)
        accepted, unsure, unfamiliar, unreadable = self.reasons.values()
        whole = [self.images[each] for each in _REASONS[:3]]
        sure = [row["confidence"] for row in self.first if row["accepted"]]
        is_odd = sure and any(row["confidence"] > min(sure) for row in self.first if row["reason"] == "unsure")
        lines = [
            f"{self.rows - _SHOWN:,} more rows are not shown; --csv FILE holds them all." if self.rows > _SHOWN else "",
            "The images that most need checking come first." if self.worst_first and self.rows > 1 else "",
            ("Boxes: " if any(whole) else "") + _totals(accepted, unsure, unfamiliar),
            f"Whole images: {_totals(*whole)}" if any(whole) else "",
            f"Referred {unreadable:,} as unreadable:" if unreadable else "",
            *(f"- {error}" for error in self.errors[:_ERRORS_SHOWN]),
            f"- and {unreadable - _ERRORS_SHOWN:,} more." if unreadable > _ERRORS_SHOWN else "",
            "Decisions rest on more than the confidence shown, such as novelty or a limit on misses." if is_odd else "",
            f"Guard: {_method_in_use(self.guard)}. {self.guard.promise}",
            str(self.survey) if self.survey and self.survey.images > 1 else "",
            *(f"Warning: {each}" for each in self.warnings),
            self.review,
        ]
        return Group(table, "", *map(plain_text, filter(None, lines)))


def _method_in_use(guard: Guard) -> str:
    """Name the guard's method, without a gate that neither refers nor orders any answer."""
    limits = guard.pipeline.stages[-1].tensors
    refers = any(limits[name] < NEVER for name in ("novelty", "image_novelty") if name in limits)
    return guard.method if refers or "by_confidence" not in limits else guard.method.removesuffix(f"+{Gate.name}")


def _totals(accepted: int, unsure: int, unfamiliar: int) -> str:
    return f"Accepted {accepted:,}. Referred {unsure:,} as unsure and {unfamiliar:,} as unfamiliar."


def _magnitude(value: Any) -> float:
    return abs(value) if isinstance(value, float) else 0


def _brief(value: Any, largest: float) -> str:
    """Shorten a cell. A column whose `largest` number is 2 or more, such as one of pixels, has no decimals."""
    if isinstance(value, list):
        return ", ".join(value) if len(", ".join(value)) < 30 or len(value) == 1 else f"{len(value)} classes"
    if isinstance(value, float):
        return f"{value:z.0f}" if largest >= 2 else f"{value:z.3f}"
    return "" if value is None else value


@contextmanager
def _text_file(output: OutputFile) -> Iterator[TextIO]:
    with output.writing() as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
        yield file


@contextmanager
def csv_writer(output: OutputFile, summary: Summary) -> Iterator[Callable[[Row], None]]:
    """Open a CSV file, and yield the function that writes one row."""
    with _text_file(output) as file:
        writer = csv.writer(file, lineterminator="\n")

        def write(row: Row) -> None:
            if not summary.rows:  # the summary counts a row after it is written
                writer.writerow(row)
            # Most cells are numbers, and seven digits are all that a float32 holds.
            writer.writerow([f"{each:z.7g}" if isinstance(each, float) else _cell(each) for each in row.values()])

        yield write


def _cell(value: Any) -> Any:
    """Format a value other than a float."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        return json.dumps(value, separators=(",", ":"))
    return csv_cell("|".join(value) if isinstance(value, list) else value)


@contextmanager
def json_writer(output: OutputFile, summary: Summary) -> Iterator[Callable[[Row], None]]:
    """Open a JSON file, and yield the function that writes one row. The survey is added at the end."""
    with _text_file(output) as file:
        about = {"guard_id": summary.guard.id, "method": summary.guard.method, "promise": summary.guard.promise}
        file.write(f'{{"surefoot_predictions": 1, {json.dumps(about)[1:-1]}, "answers": [')

        def write(row: Row) -> None:
            file.write((",\n" if summary.rows else "\n") + json.dumps(row))

        yield write
        assert summary.survey is not None
        file.write(f'\n], "survey": {json.dumps(asdict(summary.survey))}}}\n')
