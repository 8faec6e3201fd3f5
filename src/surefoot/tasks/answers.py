"""What a guard hands back for some images. Each task has its own kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, groupby
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.columns import join

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Answers:
    """Every field has an entry for each image, on the CPU: in one tensor where those have one shape, else in a list.

    An image that could not be answered keeps its place. It is not accepted, its label is -1 and its confidence is NaN;
    where a field is a list, its entry is empty.
    """

    classes: tuple[str, ...]
    file: list[str]  # for an input that is no file, its position
    label: Any
    confidence: Any  # calibrated
    accepted: Any
    unfamiliar: Any  # referred because the input is new to the model, rather than because it is unsure
    # Each has one number for each image that was answered. Their distribution shows drift.
    signals: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    # Why an image could not be answered, by its position.
    errors: Mapping[int, str] = field(default_factory=dict, kw_only=True)

    columns: ClassVar[tuple[str, ...]] = ("file", "label", "name", "confidence", "accepted", "reason")

    def __len__(self) -> int:
        return len(self.file)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self):,} image(s)>"

    def answered_rows(self) -> Iterator[Row]:
        """The task's own rows, for answers among which no image is unreadable."""
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        """The rows of the CSV file, as plain values by column."""
        for unreadable, run in groupby(range(len(self)), self.errors.__contains__):
            if not unreadable:
                yield from self._answered_at(list(run)).answered_rows()
                continue
            referred = dict.fromkeys(self.columns) | {"name": "", "accepted": False, "reason": "unreadable"}
            yield from (referred | {"file": self.file[position]} for position in run)

    @property
    def name(self) -> list[str]:
        """Of each row's class."""
        return self._column("name")

    @property
    def reason(self) -> list[str]:
        """For each row: "unsure", "unfamiliar", "unreadable", or nothing if it is accepted."""
        return self._column("reason")

    @property
    def unreadable(self) -> Tensor:
        """A boolean for each image: its file could not be read, or the model gave no numbers for it. See `errors`."""
        return torch.tensor([position in self.errors for position in range(len(self))], dtype=torch.bool)

    def _column(self, name: str) -> list[str]:
        # The lock of `cached_property` could be held by another thread when the process forks.
        if (key := f"_{name}") not in vars(self):
            vars(self)[key] = [row[name] for row in self.rows()]
        return vars(self)[key]

    def row(self, file: str, label: int, confidence: float, accepted: bool, unfamiliar: bool) -> Row:
        reason = "" if accepted else "unfamiliar" if unfamiliar else "unsure"
        values = file, label, self.classes[label], confidence, accepted, reason
        return dict(zip(Answers.columns, values, strict=True))

    @property
    def _per_image(self) -> list[str]:
        return [each.name for each in fields(self) if each.name not in ("classes", "signals", "errors")]

    def readable(self) -> Self:
        """Without the images that could not be answered."""
        return self._answered_at([position for position in range(len(self)) if position not in self.errors])

    def _answered_at(self, positions: list[int]) -> Self:
        if len(positions) == len(self):
            return self
        columns = {name: _take(getattr(self, name), positions) for name in self._per_image}
        return replace(self, errors={}, **columns)

    def placeholder(self, file: str, error: str) -> Self:
        """The entry of one image that could not be answered, in the shapes of these answers."""
        columns = {name: _blank(getattr(self, name)) for name in self._per_image if name != "file"}
        signals = {name: values[:0] for name, values in self.signals.items()}
        return replace(self, file=[file], signals=signals, errors={0: error}, **columns)

    def transposed(self) -> Self:
        """With the axes of volumes' maps in reverse order. Only a segmenter has any."""
        return self

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        if len(parts) == 1:
            return first
        signals = {name: torch.cat([part.signals[name] for part in parts]) for name in first.signals}
        columns = {name: join([getattr(part, name) for part in parts]) for name in first._per_image}
        starts = accumulate(map(len, parts[:-1]), initial=0)
        errors = {start + at: why for start, part in zip(starts, parts, strict=True) for at, why in part.errors.items()}
        return replace(first, signals=signals, errors=errors, **columns)


def _take(column: Any, positions: list[int]) -> Any:
    if isinstance(column, list):
        return [column[position] for position in positions]
    return None if column is None else column[positions]


def _blank(column: Any) -> Any:
    """One entry that says nothing, and that can be joined to the column."""
    if isinstance(column, list):
        return [column[0][:0]]
    if column is None:
        return None
    nothing = torch.nan if column.is_floating_point() else -1 if column.is_signed() else 0
    return torch.full_like(column[:1], nothing)
