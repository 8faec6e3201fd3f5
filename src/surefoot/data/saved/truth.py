"""The labels that go with saved outputs: from a column, or from a file of their own."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import Metadata
from surefoot.data.classes import multi_label_error, parse_labels
from surefoot.data.files import is_image, name_as_text
from surefoot.data.label_sets import LabelSets, parse_label_sets
from surefoot.data.metadata import is_declared_metadata, metadata_of
from surefoot.data.saved.columns import CLASS_NAMES, find_class_labels, find_labels, find_multi_hot, label_columns
from surefoot.data.tables.files import as_array, frame_as_table, is_frame
from surefoot.data.tables.table import GROUP, IDS, LABEL_LIST, NamedColumns


@dataclass(frozen=True)
class ParsedLabels:
    """Class numbers, the names that they index if there are any, and how messages refer to them."""

    numbers: Tensor
    names: tuple[str, ...] | None
    source: str


def as_labels(labels: NDArray[Any], one_hot_names: list[str] | None, source: str) -> ParsedLabels:
    """Parse (N,) labels or (N, classes) one-hot rows. `one_hot_names` are the classes of the latter's columns."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        ones, binary = (labels == 1).sum(1), ((labels == 0) | (labels == 1)).all(1)
        if binary.all() and ones.max() > 1:
            row = int(ones.argmax())
            listed = some(np.array(one_hot_names or range(labels.shape[1]))[labels[row] == 1])
            raise multi_label_error(f"{source}, row {row + 1}: the image has the labels {listed}")
        if not binary.all():
            raise InputError(
                f"{source}, row {binary.argmin() + 1}: the label is neither one-hot nor multi-hot. "
                "Give 1 for each class that an image has, and 0 for the others."
            )
        if not ones.all():
            raise multi_label_error(f"{source}, row {ones.argmin() + 1}: the label is not one-hot, since it has no 1")
        if one_hot_names and not all(name.isdecimal() for name in one_hot_names):
            return ParsedLabels(torch.from_numpy(labels.argmax(1)), tuple(one_hot_names), source)
        labels = labels.argmax(1)
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(f"{source} has labels of shape {labels.shape}. Give each image one class.")
    if labels.dtype == object and any(isinstance(each, list | set | tuple) for each in labels.flat):
        raise multi_label_error(f"{source} has a list of labels for each image")
    return ParsedLabels(*parse_labels(labels.ravel(), source), source)


def labels_in_memory(labels: Any, name: str) -> ParsedLabels:
    """Parse the labels in an array, a tensor, a list, a series or a data frame."""
    if is_frame(labels):
        return read_truth(frame_as_table(labels, name), None)[0]
    try:
        values = as_array(labels)
    except ValueError as error:
        raise multi_label_error(f"{name}: the images have lists of labels, of different lengths") from error
    return as_labels(values, None, name)


def read_truth(table: NamedColumns, ids: list[str] | None) -> tuple[ParsedLabels, list[str] | None]:
    """Read a table's labels and groups. If it has ids, and the outputs' `ids` are given, they follow that order."""
    path = table.name
    others = _unassigned(table)
    found = find_labels(table) or find_class_labels(table)
    if found is None and len(others) == 1:
        found = table.columns[others[0]], None
    if found is None:
        raise InputError(f"{path} has no labels among {some(table.columns, 10)}. Name them 'label'.")
    labels = as_labels(*found, table.name)
    own_ids, groups = table.optional_texts(IDS), table.optional_texts(GROUP)
    table.check_unique(table.find(IDS) or "", own_ids or (), ", or give --task multilabel if it has several labels")
    if not ids or not own_ids:
        return labels, groups
    if len({len(column) for column in (labels.numbers, own_ids, groups) if column is not None}) > 1:
        raise InputError(f"{path} has columns of different lengths. Give each a value for every image.")
    rows = join_ids(ids, own_ids, path)
    return replace(labels, numbers=labels.numbers[rows]), groups and [groups[row] for row in rows]


def read_label_sets(table: NamedColumns, taken: Collection[str], separator: str) -> tuple[LabelSets, list[str]]:
    """Read a table's multi-label truth, and return it with the columns that it came from.

    Args:
        table: It has a column for each label, or one that lists each image's labels.
        taken: Columns that are known to hold something else.
        separator: What separates the labels in a cell, or "" to infer that.
    """
    if found := find_multi_hot(table, taken):
        return parse_label_sets(found.values, table.name, found.classes), found.columns
    others = [
        name for name in _unassigned(table) if name not in (*taken, table.find(["split"]), table.find(CLASS_NAMES))
    ]
    column = table.find([*LABEL_LIST, "arr1"]) or (others[0] if len(others) == 1 else None)
    if column is None:
        raise InputError(
            f"{table.name} has no labels among {some(table.columns, 10)}. Give a column of 0 and 1 for each label, "
            "or list each image's labels in a column named 'labels'."
        )
    return parse_label_sets(table.columns[column], table.name, separator=separator), [column]


def truth_metadata(table: NamedColumns, ids: list[str] | None, labels: ParsedLabels) -> Metadata:
    """Return the columns of the table that `read_truth` read these labels from, in the same order."""
    others = _unassigned(table)
    used = [*label_columns(table, labels.names), *(others if len(others) == 1 else ())]
    metadata, own_ids = metadata_of(table, used), table.optional_texts(IDS)
    return metadata.select(join_ids(ids, own_ids, table.name)) if ids and own_ids else metadata


def _unassigned(table: NamedColumns) -> list[str]:
    """List the columns that could hold the labels."""
    taken = table.find(IDS), table.find(GROUP)
    return [name for name in table.columns if name not in taken and not is_declared_metadata(name)]


def _stem(name: str) -> str:
    """Remove a name's folder and suffix. The dots in an id such as 1.2.840 start no suffix."""
    path = PurePosixPath(name_as_text(name).replace("\\", "/"))
    return path.stem if is_image(name) or path.suffix[1:].isalpha() else path.name


def join_ids(ids: list[str], truth_ids: list[str], path: str) -> list[int]:
    """Find each id's row: by the id as written or, if that is still unique, without its folder and suffix."""
    for key in (str, _stem):
        rows = {key(name): row for row, name in enumerate(truth_ids)}
        wanted = [key(name) for name in ids]
        if len(rows) == len(truth_ids) and len(rows.keys() & wanted) == len(ids):
            return [rows[name] for name in wanted]
    missing = sorted(set(ids) - set(truth_ids))
    raise InputError(f"{path} has no label for {some(missing)}. Its ids look like {truth_ids[0]}; make them match.")
