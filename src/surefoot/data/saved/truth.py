"""The labels that go with saved outputs: from a column, or from a file of their own."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.data.classes import parse_labels
from surefoot.data.files import is_image, name_as_text
from surefoot.data.saved.columns import find_labels
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import GROUP, ID

IDS = (*ID, "ids", "files", "filenames", "paths")


@dataclass(frozen=True)
class Labels:
    numbers: Tensor
    names: tuple[str, ...] | None
    source: str


def as_labels(labels: NDArray[Any], one_hot_names: list[str] | None, source: str) -> Labels:
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        single = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        if not single.all():
            raise InputError(
                f"{source}, row {single.argmin() + 1}: the label is not one-hot. Give each image one class."
            )
        named = one_hot_names and not all(name.isdecimal() for name in one_hot_names)
        labels = np.array(one_hot_names)[labels.argmax(1)] if named else labels.argmax(1)
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(f"{source} has labels of shape {labels.shape}. Give each image one class.")
    return Labels(*parse_labels(labels.ravel(), source), source)


def read_truth(path: Path, ids: list[str] | None) -> tuple[Labels, list[str] | None]:
    """Labels and groups, in the order of `ids` if both files have them."""
    table = read_table(path)
    others = [name for name in table.columns if name not in (table.find(IDS), table.find(GROUP))]
    found = find_labels(table)
    if found is None and len(others) == 1:
        found = table.columns[others[0]], None
    if found is None:
        raise InputError(f"{path} has no labels among {some(table.columns, 10)}. Name them 'label'.")
    labels = as_labels(*found, table.name)
    own_ids = table.optional_texts(IDS, unique=True)
    groups = table.optional_texts(GROUP)
    if not ids or not own_ids:
        return labels, groups
    if len({len(column) for column in (labels.numbers, own_ids, groups) if column is not None}) > 1:
        raise InputError(f"{path} has columns of different lengths. Give each a value for every image.")
    rows = _join(ids, own_ids, path)
    return replace(labels, numbers=labels.numbers[rows]), groups and [groups[row] for row in rows]


def _stem(name: str) -> str:
    """Ids such as 1.2.840 have dots that start no suffix."""
    path = PurePosixPath(name_as_text(name).replace("\\", "/"))
    return path.stem if is_image(name) or path.suffix[1:].isalpha() else path.name


def _join(ids: list[str], truth_ids: list[str], path: Path) -> list[int]:
    """By id as written or, where that is still unique, by file name without its folder and extension."""
    for key in (str, _stem):
        rows = {key(name): row for row, name in enumerate(truth_ids)}
        wanted = [key(name) for name in ids]
        if len(rows) == len(truth_ids) and len(rows.keys() & wanted) == len(ids):
            return [rows[name] for name in wanted]
    missing = sorted(set(ids) - set(truth_ids))
    raise InputError(f"{path} has no label for {some(missing)}. Its ids look like {truth_ids[0]}; make them match.")
