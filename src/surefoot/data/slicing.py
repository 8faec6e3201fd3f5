"""Dividing images into slices by a column of their metadata: one slice for each value, or quartiles of numbers."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, some, unknown_name
from surefoot.core.images import ImageSet
from surefoot.data.tables.table import GROUP, ID, LABEL, NUMBER, column_key, find_column

MISSING = "(missing)"
MOST_SLICES = 200  # of one column

_QUANTILES = 4
_FEW_NUMBERS = 12  # up to this many different numbers are each a slice
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown", "?", "-"}
_CODES = re.compile(r"(\b|_)(id|no|code|site|camera|cent(er|re)|hospital|scanner|device|line|batch|lot)$|[a-z](Id|ID)$")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?")


@dataclass(frozen=True)
class Slicing:
    """A rule that puts each image into a slice by one column. It is plain data, and applies to any set.

    Attributes:
        column: The column's name, as the table spells it.
        names: The name of each slice. The last is `MISSING` if some cells were empty.
        edges: For numbers or dates in quantiles, the highest value of each slice but the last. A date is its ordinal.
    """

    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] = ()

    @classmethod
    def of(cls, images: ImageSet, wanted: str) -> Self:
        """Make the slices of a column from the values that it has in this set. An unsuitable column is refused."""
        column = _find(images, wanted)
        texts, places = _distinct(images.metadata.columns[column])
        counts = np.bincount(places)
        numbers = _as_numbers(texts)
        are_dates = any(_ISO_DATE.fullmatch(text) for text in texts[:100])
        if numbers is not None and _is_a_quantity(column, numbers, len(images), are_dates):
            return cls(column, *_quantiles(numbers[places], are_dates))
        spelling: dict[str, str] = {}  # the commonest one of each value
        for place in np.argsort(-counts, kind="stable"):
            spelling.setdefault(texts[place].casefold(), texts[place])
        names = sorted(filter(None, spelling.values()), key=_natural_order)
        filled = sum(count for text, count in zip(texts, counts.tolist(), strict=True) if text)
        if len(names) == filled:
            fault = "a different value for every image" if names else "no values"
            raise InputError(
                f"The column '{column}' of {images.name} has {fault}, so it makes no slices. "
                "Give --by a column whose values repeat, such as a site, or one of numbers."
            )
        if len(names) > MOST_SLICES:
            raise InputError(
                f"The column '{column}' of {images.name} has {len(names):,} different values, and --by takes up to "
                f"{MOST_SLICES}. Add a column that sorts them into fewer kinds."
            )
        return cls(column, (*names, *[MISSING] * ("" in spelling)))

    def assign(self, images: ImageSet) -> Tensor:
        """Return each image's slice as (N,) positions in `names`, with -1 for a value that belongs to none."""
        texts, places = _distinct(images.metadata.columns[_find(images, self.column)])
        missing = len(self.names) - 1 if self.names[-1] == MISSING else -1
        if not self.edges:
            known = {name.casefold(): number for number, name in enumerate(self.names)} | {"": missing}
            return torch.tensor([known.get(text.casefold(), -1) for text in texts])[torch.from_numpy(places)]
        if (numbers := _as_numbers(texts)) is None:
            raise InputError(
                f"The column '{self.column}' of {images.name} should hold numbers, as the test set's does."
            )
        return torch.from_numpy(np.where(np.isnan(numbers), missing, np.searchsorted(self.edges, numbers))[places])


def has_column(images: ImageSet, wanted: str) -> bool:
    return find_column(images.metadata.columns, [column_key(wanted)]) is not None


def _find(images: ImageSet, wanted: str) -> str:
    columns = images.metadata.columns
    if found := wanted if wanted in columns else find_column(columns, [column_key(wanted)]):
        return found
    if columns:
        nearest = str(unknown_name("column", wanted, columns)).partition("'. ")[2]
        listed = f"It has {some(columns, 20)}. " if nearest.startswith("Did") else ""
        raise InputError(f"{images.name} has no column '{wanted}' for --by. {listed}{nearest}")
    raise InputError(
        f"{images.name} has no column '{wanted}' for --by. Give --metadata a table with each image's file name and "
        "that column."
    )


def _distinct(values: NDArray[Any]) -> tuple[list[str], NDArray[Any]]:
    """Return a column's different cells as text, and each row's place among them. An empty cell is ""."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[s]")  # finer units would turn into whole numbers
    elif values.dtype.kind == "f" and values.itemsize < 8:
        values = values.astype(str).astype(float)  # so that 0.1 does not become 0.10000000149
    cells: dict[Any, int] = {}
    places = np.array([cells.setdefault(cell if cell == cell else None, len(cells)) for cell in values.tolist()])
    return list(map(_text, cells)), places


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else " ".join(str(cell).split()).removesuffix(" 00:00:00")


def _as_numbers(texts: list[str]) -> NDArray[Any] | None:
    """Parse numbers or dates, with NaN for a missing one. Return None if any cell is something else."""
    numbers = np.full(len(texts), math.nan)
    for place, text in enumerate(texts):
        try:
            if NUMBER.fullmatch(text):
                numbers[place] = float(text.replace(",", "."))
            elif _ISO_DATE.fullmatch(text):
                numbers[place] = date.fromisoformat(text[:10]).toordinal()
            elif text.casefold() not in _NO_NUMBER:
                return None
        except ValueError:  # such as the month 13
            return None
    return numbers


def _is_a_quantity(column: str, numbers: NDArray[Any], rows: int, are_dates: bool) -> bool:
    """Say whether a column's different numbers measure something. Otherwise they are few, or are codes or ids."""
    known = numbers[~np.isnan(numbers)]
    if len(np.unique(known)) < 2 or len(known) <= _FEW_NUMBERS:
        return False
    if are_dates or (known % 1).any():
        return True
    counts_rows = len(known) == rows == np.ptp(known) + 1
    is_named_as_code = _CODES.search(column) or _CODES.search(column.lower())
    return not (counts_rows or is_named_as_code or column_key(column) in (*ID, *LABEL, *GROUP))


def _quantiles(numbers: NDArray[Any], are_dates: bool) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Return the slices' names and edges. Equal numbers stay together, so many ties give fewer slices."""
    known = np.sort(numbers[~np.isnan(numbers)])
    edges = np.unique(known[np.arange(1, _QUANTILES) * (len(known) - 1) // _QUANTILES])
    below_the_top = known[known < known[-1]]
    edges = np.unique(edges.clip(max=below_the_top[-1]))
    ends = [(part[0], part[-1]) for part in np.split(known, np.searchsorted(known, edges, side="right"))]
    values = {float(value) for pair in ends for value in pair}
    shown = {value: date.fromordinal(int(value)).isoformat() for value in values} if are_dates else _rounded(values)
    names = [shown[low] if low == high else f"{shown[low]} to {shown[high]}" for low, high in ends]
    return (*names, *[MISSING] * (len(known) < len(numbers))), tuple(edges.tolist())


def _rounded(values: set[float]) -> dict[float, str]:
    """Write numbers with as few digits as tell them apart, and at least three. A whole number keeps all its digits."""
    for digits in range(3, 18):
        shown = {
            value: np.format_float_positional(value, max(digits, len(f"{abs(value):.0f}")), fractional=False, trim="-")
            for value in values
        }
        if max(Counter(shown.values()).values()) == 1:
            break
    return {value: text.replace("-", "−") for value, text in shown.items()}


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Sort "site 2" before "site 10"."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", name.casefold())]
