"""Reading multi-label truth, where an image has any number of labels: multi-hot rows, or lists of names or numbers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import name_key, numbered
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.tables.files import as_array
from surefoot.data.tables.table import NUMBER

_MOST_CELLS = 1 << 31  # images × labels
_LONGEST_NAME = 6  # words
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class ListedLabels(tuple[str, ...]):
    """Names that were gathered from each image's list. Unlike columns, they need not be all that was looked for."""


class LabelSets(NamedTuple):
    """Which labels each image has."""

    present: Tensor  # (images, labels) booleans
    names: tuple[str, ...]  # "0", "1", ... where the labels are bare numbers

    def select(self, rows: Sequence[int]) -> Self:
        return self._replace(present=self.present[list(rows)])

    def joined(self, owners: Sequence[int]) -> Self:
        """Move each row's labels to the row that `owners` gives for it, where several rows are of one image."""
        rows, labels = self.present.nonzero().unbind(1)
        present = torch.zeros_like(self.present)
        present[torch.tensor(owners)[rows], labels] = True
        return self._replace(present=present)


def with_label_sets(images: ImageSet, labels: LabelSets) -> ImageSet:
    """Return the set with these labels as its targets."""
    if len(labels.present) != len(images):
        raise InputError(
            f"{images.name} has {len(images):,} images, but there are labels for {len(labels.present):,}. "
            "Give each image one row of labels."
        )
    return replace(images, targets=labels.present, classes=labels.names)


def parse_label_sets(cells: Any, source: str, names: Sequence[str] | None = None, separator: str = "") -> LabelSets:
    """Read the labels of each image.

    Args:
        cells: An (images, labels) array of 0 and 1; or for each image a list of names or numbers, or such a list as
            text. An empty or missing entry is an image with no label.
        source: How messages refer to the labels.
        names: What the columns of multi-hot rows, or the numbers in lists, stand for.
        separator: What separates the labels in a text. By default it is inferred.
    """
    with suppress(ValueError):  # lists of different lengths make no array
        array = as_array(cells)
        cells = cells if isinstance(cells, list | tuple) and array.dtype.kind not in "biuf" else array
    if isinstance(cells, np.ndarray) and cells.ndim == 2 and cells.dtype.kind in "biuf" and _are_vectors(cells):
        return _multi_hot(cells, source, names)
    if getattr(cells, "ndim", 1) not in (1, 2):
        raise InputError(f"{source} has labels of shape {cells.shape}. Give each image one row of 0 and 1.")
    cells = cells.tolist() if isinstance(cells, np.ndarray) else list(cells)
    if any(isinstance(cell, Mapping) for cell in cells):  # its keys would pass for labels that are all present
        raise InputError(f"{source} has a dict for an image's labels. Give a list of names, or a row of 0 and 1.")
    rows = _split(cells, separator)
    distinct = set(chain.from_iterable(rows))
    if not distinct:
        raise InputError(f"{source}: no image has a label. Check that the right column holds them.")
    if not all(NUMBER.fullmatch(each) for each in distinct):
        spellings = {name_key(name): name for name in sorted(distinct, reverse=True)}
        listed = ListedLabels(sorted(spellings.values()))
        places = {name_key(name): place for place, name in enumerate(listed)}
        return _from_lists(rows, {name: places[name_key(name)] for name in distinct}, listed, source)
    values = {each: float(each.replace(",", ".")) for each in distinct}
    if len(set(map(len, rows))) == 1 and _are_vectors(table := np.array([[values[x] for x in row] for row in rows])):
        return _multi_hot(table, source, names)
    count = len(names or ()) or MAX_CLASSES
    if wrong := {each for each, value in values.items() if not (value.is_integer() and 0 <= value < count)}:
        row, label = next((row, each) for row, labels in enumerate(rows) for each in labels if each in wrong)
        raise InputError(
            f"{source}, row {row + 1}: {label} is not a label. Use names, or whole numbers from 0 to {count - 1:,}."
        )
    numbers = {each: int(value) for each, value in values.items()}
    return _from_lists(rows, numbers, tuple(names or ()) or ListedLabels(numbered(max(numbers.values()) + 1)), source)


def separator_in(texts: Collection[str]) -> str:
    """Infer what separates several labels in these distinct texts. The result is empty if each is one name."""
    for separator in ";|,+ ":
        lists = [_parts(text, separator) for text in texts]
        if max(map(len, lists), default=0) > 1 and (separator in ";|" or _are_lists(lists, separator == " ")):
            return separator
    return ""


def _are_lists(lists: list[list[str]], are_words: bool) -> bool:
    """Say whether texts that were split are lists of labels, and not names that hold the separator themselves.

    The parts of most lists occur in other lists too. So do the words of names such as "tomato early blight", but those
    seldom stand alone, and make few combinations.
    """
    times = Counter(part for parts in lists for part in set(parts))
    if all(map(NUMBER.fullmatch, times)):
        return True
    recur = [all(times[part] > 1 for part in parts) for parts in lists if len(parts) > 1]
    alone = sum(len(parts) == 1 for parts in lists)
    are_combined = 4 * alone >= len(times) or len(lists) >= 2 * len(times) or max(map(len, lists)) > _LONGEST_NAME
    return 2 * sum(recur) >= len(recur) > 0 and (are_combined or not are_words)


def listing_several(names: Sequence[str]) -> str:
    """Return one of these class names if they are plainly lists of labels, such as "cat;dog", and otherwise "".

    Labels make many combinations, or else occur alone too. The parts of a name such as "beach, sunny" do neither, and
    those of a grade such as "3+3" repeat.
    """
    separator = separator_in(names)
    lists = [_parts(name, separator) for name in names]
    labels = set(chain.from_iterable(lists))
    is_plain = len(names) >= 2 * len(labels) or (separator != " " and 2 * len(labels & set(names)) >= len(labels))
    is_plain &= separator in ";|" or all(len(set(parts)) == len(parts) for parts in lists)
    if not (is_plain and len(set(map(len, lists))) > 1 and _are_lists(lists, are_words=False)):
        return ""
    return next((name for name, parts in zip(names, lists, strict=True) if len(parts) > 1), "")


def _split(cells: list[Any], separator: str) -> list[list[str]]:
    """Turn each image's entry into a list of texts."""
    texts = {cell for cell in cells if isinstance(cell, str)}
    bare = {text.strip() for text in texts if not _is_bracketed(text)}
    separator = separator or separator_in(bare)
    known = {text: _in_brackets(text) if _is_bracketed(text) else _parts(text, separator) for text in texts}

    def labels_of(cell: Any) -> list[str]:
        if isinstance(cell, str):
            return known[cell]
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        entries = cell if isinstance(cell, Collection) else [] if cell is None or cell != cell else [cell]
        return [_tidy(str(int(each) if isinstance(each, bool) else each)) for each in entries]

    return list(map(labels_of, cells))


def _is_bracketed(text: str) -> bool:
    return text.strip()[:1] + text.strip()[-1:] in ("[]", "()", "{}")


def _in_brackets(text: str) -> list[str]:
    """Split a list as Python, NumPy or JSON writes it."""
    inner = text.strip()[1:-1]
    if quoted := _QUOTED.findall(inner):
        return [_tidy(single or double) for single, double in quoted]
    is_spaced = "," not in inner and all(map(NUMBER.fullmatch, inner.split()))
    return _parts(inner, " " if is_spaced else ",")


def _parts(text: str, separator: str) -> list[str]:
    return [part for part in map(_tidy, text.split(separator) if separator else [text]) if part]


def _tidy(name: str) -> str:
    return normalize("NFC", name.strip())


def _are_vectors(table: NDArray[Any]) -> bool:
    """Say whether equally long rows of numbers have an entry for each label, rather than listing labels' numbers."""
    if table.shape[1] < 2:
        return False
    if table.dtype.kind in "bf" and (table.dtype.kind == "b" or (table != table.round()).any()):
        return True
    return bool(table.max(initial=0) <= 1 or (np.diff(np.sort(table, 1)) == 0).any())


def _multi_hot(table: NDArray[Any], source: str, names: Sequence[str] | None) -> LabelSets:
    names = tuple(names) if names and len(names) == table.shape[1] else numbered(table.shape[1])
    present = table == 1
    if (faulty := ~present & (table != 0)).any():
        row, column = np.argwhere(faulty)[0]
        value = "empty" if np.isnan(table[row, column]) else f"{table[row, column]:g}"
        raise InputError(
            f"{source}, row {row + 1}: the label '{names[column]}' is {value}, so the labels are neither one-hot nor "
            "multi-hot. Give 1 where an image has a label and 0 where it has not, or leave the image out."
        )
    return LabelSets(torch.from_numpy(np.ascontiguousarray(present)), names)


def _from_lists(rows: list[list[str]], places: dict[str, int], names: tuple[str, ...], source: str) -> LabelSets:
    if len(names) > MAX_CLASSES or len(rows) * len(names) > _MOST_CELLS:
        raise InputError(
            f"{source} has {len(names):,} different labels for {len(rows):,} images, which is past the limit. "
            "Check that the right column holds them."
        )
    present = np.zeros((len(rows), len(names)), bool)
    present[np.arange(len(rows)).repeat(list(map(len, rows))), [places[each] for row in rows for each in row]] = True
    return LabelSets(torch.from_numpy(present), names)
