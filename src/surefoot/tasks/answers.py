"""What a guard hands back for some images. Each task has its own kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.columns import join

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Answers(ABC):
    """Every field has an entry for each image, on the CPU: in one tensor where those have one shape, else in a list."""

    classes: tuple[str, ...]
    file: list[str]  # for an input that is no file, its position
    label: Any
    confidence: Any  # calibrated
    accepted: Any
    unfamiliar: Any  # referred because the input is new to the model, rather than because it is unsure
    # One number an image each, whose distribution shows drift.
    signals: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)

    columns: ClassVar[tuple[str, ...]] = ("file", "label", "name", "confidence", "accepted", "reason")

    def __len__(self) -> int:
        return len(self.file)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self):,} image(s)>"

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Plain values, by column."""

    @cached_property
    def name(self) -> list[str]:
        """Of each row's class."""
        return [row["name"] for row in self.rows()]

    @cached_property
    def reason(self) -> list[str]:
        """For each row: "unsure", "unfamiliar", or nothing if it is accepted."""
        return [row["reason"] for row in self.rows()]

    def row(self, file: str, label: int, confidence: float, accepted: bool, unfamiliar: bool) -> Row:
        reason = "" if accepted else "unfamiliar" if unfamiliar else "unsure"
        values = file, label, self.classes[label], confidence, accepted, reason
        return dict(zip(Answers.columns, values, strict=True))

    @property
    def _per_image(self) -> list[str]:
        return [each.name for each in fields(self) if each.name not in ("classes", "signals")]

    def transposed(self) -> Self:
        """With the axes of volumes' maps in reverse order."""
        maps = {name: getattr(self, name) for name in self._per_image if name != "file"}
        return replace(self, **{name: join([one.transpose(0, 2)[None] for one in each]) for name, each in maps.items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        if len(parts) == 1:
            return first
        signals = {name: torch.cat([part.signals[name] for part in parts]) for name in first.signals}
        columns = {name: join([getattr(part, name) for part in parts]) for name in first._per_image}
        return type(first)(classes=first.classes, signals=signals, **columns)
