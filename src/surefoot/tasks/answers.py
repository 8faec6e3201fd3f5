"""The base class of what a guard returns for some images. Each task has its own subclass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, groupby, islice
from operator import or_
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.columns import join, signal_column

Row = dict[str, Any]
PROBABILITY_PREFIX = "p_"  # begins the name of a column that holds one class's probability


@dataclass(frozen=True, eq=False, repr=False)
class Answers:
    """A guard's answers for N images. `Labels`, `Masks` and `Boxes` add each task's fields, and give the shapes.

    Each field from `file` to `unfamiliar` has one entry for each image, on the CPU. The entries form one tensor where
    they share a shape, and a list otherwise. An image that could not be answered keeps its place: it is not accepted,
    its label is -1 and its confidence is NaN, and in a list its entry is empty.

    Attributes:
        classes: The class names.
        file: Each image's file, or its position if it was passed in memory.
        label: The predicted class, as a position in `classes`.
        confidence: The calibrated probability that the label is right.
        accepted: Whether the guard stands by the answer. If not, a person should look at it.
        unfamiliar: Whether the answer was referred because the input is unlike those that the model knows.
        signals: By name, one number for each image that was answered. `Guard.survey` tests them for drift.
            The novelty is NaN where saved probabilities are rounded too coarsely to compare it.
        errors: Why an image could not be answered, by its position.
        guard_id: The `id` of the guard that answered.
        time: When each image was answered, in UTC and ISO 8601, such as "2027-01-31T09:30:00.250Z".
    """

    classes: tuple[str, ...]
    file: list[str]
    label: Any
    confidence: Any
    accepted: Any
    unfamiliar: Any
    signals: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    errors: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    guard_id: str = field(default="", kw_only=True)
    time: list[str] | None = field(default=None, kw_only=True)

    columns: ClassVar[tuple[str, ...]] = ("file", "label", "name", "confidence", "accepted", "reason")

    def __len__(self) -> int:
        return len(self.file)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self):,} image(s)>"

    def answered_rows(self) -> Iterator[Row]:
        """Yield the rows of answers among which no image is unreadable. Each task implements this for `rows`."""
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        """Yield the rows that `surefoot predict --csv` writes, as dicts: one for each image, or for each box."""
        logged = list(self._logged())
        for unreadable, run in groupby(range(len(self)), self.errors.__contains__):
            places = list(run)
            if unreadable:
                referred = dict.fromkeys(self.columns) | {"name": "", "accepted": False, "reason": "unreadable"}
                yield from (referred | {"file": self.file[at]} | logged[at] for at in places)
            else:
                of_rows = (logged[at] for at in places for _ in range(self._row_count(at)))
                yield from map(or_, self._answered_at(places).answered_rows(), of_rows)

    def log_rows(self) -> Iterator[Row]:
        """Yield one dict for each image, with all that `surefoot check` needs to test the answers for drift.

        Write each as a line of JSON. It has `file`, `label`, `confidence`, `accepted`, `guard_id`, `time`, and a field
        for each of the `signals`. Only a classifier's has a label and a confidence.

        Example:
            >>> lines = [json.dumps(row) for row in guard("photos/").log_rows()]  # doctest: +SKIP
        """
        rows, has_one = self.rows(), isinstance(self.label, Tensor) and self.label.dim() == 1
        for position, logged in enumerate(self._logged()):
            first, *_ = islice(rows, self._row_count(position))
            whole = first["accepted"] if first.get("image_accepted") is None else first["image_accepted"]
            own = {name: first[name] for name in ("label", "confidence") if has_one}
            yield {"file": first["file"], **own, "accepted": whole is not False} | logged

    def _logged(self) -> Iterator[Row]:
        """Yield the last fields of each image's rows. An unreadable image has no signals, and NaN is none."""
        signals = {signal_column(name): iter(values.tolist()) for name, values in self.signals.items()}
        for position, time in enumerate(self.time or [""] * len(self)):
            own = {name: None if position in self.errors else next(each) for name, each in signals.items()}
            own = {name: None if value is None or math.isnan(value) else value for name, value in own.items()}
            yield {"guard_id": self.guard_id, "time": time, **own}

    def _row_count(self, position: int) -> int:
        """An image that has a list of answers, as boxes are, has a row for each. Any other has one."""
        is_listed = isinstance(self.label, list) and self.label[position].dim() == 1
        return max(1, len(self.label[position])) if is_listed else 1

    def rank(self, row: Row) -> float | None:
        """Return the key by which `surefoot predict` lists a row, lowest first, or None to keep the inputs' order.

        Args:
            row: One of the `rows`.
        """
        return None

    @property
    def name(self) -> list[str]:
        """The name of the predicted class, for each of the `rows`."""
        return self._column("name")

    @property
    def reason(self) -> list[str]:
        """Why each of the `rows` was referred: "unsure", "unfamiliar" or "unreadable". It is "" if it is accepted."""
        return self._column("reason")

    @property
    def surveyed(self) -> list[Tensor]:
        """The confidences from which `Guard.survey` estimates the answers' quality, in one or more tensors."""
        return [self.confidence] if isinstance(self.confidence, Tensor) else self.confidence

    @property
    def unreadable(self) -> Tensor:
        """(N,) booleans: the image could not be read, or the model gave NaN for it. `errors` has the causes."""
        return torch.tensor([position in self.errors for position in range(len(self))], dtype=torch.bool)

    def _column(self, name: str) -> list[str]:
        # The lock of `cached_property` could be held by another thread when the process forks.
        if (key := f"_{name}") not in vars(self):
            vars(self)[key] = [row[name] for row in self.rows()]
        return vars(self)[key]

    def row(self, file: str, label: int, confidence: float, accepted: bool, unfamiliar: bool) -> Row:
        """Return the columns that the rows of every task begin with.

        Args:
            file: The image's file.
            label: The predicted class.
            confidence: Its calibrated probability.
            accepted: Whether the answer is accepted.
            unfamiliar: Whether it was referred as unfamiliar.
        """
        values = file, label, self.classes[label], confidence, accepted, reason_for(accepted, unfamiliar)
        return dict(zip(Answers.columns, values, strict=True))

    @property
    def _per_image(self) -> list[str]:
        return [each.name for each in fields(self) if each.name not in ("classes", "signals", "errors", "guard_id")]

    def readable(self) -> Self:
        """Return the same answers without the images that could not be answered."""
        return self._answered_at([position for position in range(len(self)) if position not in self.errors])

    def _answered_at(self, positions: list[int]) -> Self:
        if len(positions) == len(self):
            return self
        columns = {name: _take(getattr(self, name), positions) for name in self._per_image}
        return replace(self, errors={}, **columns)

    def placeholder(self, file: str, error: str) -> Self:
        """Return answers for one image that could not be answered, which can be joined to these.

        Args:
            file: The image's file.
            error: Why it could not be answered.
        """
        columns = {name: _blank(getattr(self, name)) for name in self._per_image if name not in ("file", "time")}
        signals = {name: values[:0] for name, values in self.signals.items()}
        time = self.time and self.time[-1:]
        return replace(self, file=[file], time=time, signals=signals, errors={0: error}, **columns)

    def transposed(self) -> Self:
        """Return the answers with the axes of volumes' maps reversed. Only a segmenter has such maps."""
        return self

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the answers of several batches.

        Args:
            parts: Answers of one guard, such as those that `Guard.stream` yields. There must be at least one.
        """
        first = parts[0]
        if len(parts) == 1:
            return first
        signals = {name: torch.cat([part.signals[name] for part in parts]) for name in first.signals}
        columns = {name: join([getattr(part, name) for part in parts]) for name in first._per_image}
        starts = accumulate(map(len, parts[:-1]), initial=0)
        errors = {start + at: why for start, part in zip(starts, parts, strict=True) for at, why in part.errors.items()}
        return replace(first, signals=signals, errors=errors, **columns)


def reason_for(accepted: bool, unfamiliar: bool) -> str:
    """Say why an answer was referred, or return "" if it was accepted."""
    return "" if accepted else "unfamiliar" if unfamiliar else "unsure"


def _take(column: Any, positions: list[int]) -> Any:
    if isinstance(column, list):
        return [column[position] for position in positions]
    return None if column is None else column[positions]


def _blank(column: Any) -> Any:
    """Return a column of one empty entry (NaN, -1, False or an empty tensor) that can be joined to this column."""
    if isinstance(column, list):
        return [column[0][:0]]
    if column is None:
        return None
    nothing = torch.nan if column.is_floating_point() else -1 if column.is_signed() else 0
    return torch.full_like(column[:1], nothing)
