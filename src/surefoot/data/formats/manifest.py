"""A table that lists images by their paths, names or ids, with a label and perhaps a group for each."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import with_labels
from surefoot.data.files import Split, find_entry, is_image, listing, of_split
from surefoot.data.formats.listed_images import locate_listed
from surefoot.data.image_sets import set_of_files
from surefoot.data.multi_label import multi_label_error
from surefoot.data.saved.columns import find_class_labels, find_labels
from surefoot.data.saved.truth import as_labels
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import GROUP, ID, LABEL, Table, require_column

_USUAL_NAMES = ("manifest.csv", "metadata.csv", "labels.csv")


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")
    # Several subfolders are classes or splits, whatever lies beside them.
    return len(listing(path)[0]) <= 1 and find_entry(path, *_USUAL_NAMES) is not None


def read(path: Path, split: Split, labelled: bool) -> ImageSet:
    path = find_entry(path, *_USUAL_NAMES) or path
    table = read_table(path)
    files = _file_column(table)
    names = [posixpath.normpath(text.replace("\\", "/")) for text in table.texts(files)]
    rows = _rows_of_split(table, split)
    labels = _labels(table, files, rows) if labelled else None
    if labels is not None and not labels[1]:
        _check_one_label_each(table, names, rows, labels[0])
    table.check_unique(files, names)
    groups = table.texts(group, rows=rows) if (group := table.find(GROUP)) else None
    paths = locate_listed(path, [names[row] for row in rows])
    images = replace(set_of_files(path, path.parent, paths), groups=groups)
    return images if labels is None else with_labels(images, *labels)


def _file_column(table: Table) -> str:
    """Told by what it holds where that is possible, since an `id` column may be a path or not."""
    holding = [name for name, column in table.columns.items() if is_image(str(column[0]).strip())]
    if len(holding) == 1:
        return holding[0]
    first = next(iter(table.columns))
    if not holding and not table.find(ID) and re.search("id|name|file|image", first, re.IGNORECASE):
        return first  # such as id_code or isic_id
    return require_column(holding or table.columns, ID, table.name)


def _labels(table: Table, files: str, rows: list[int]) -> tuple[list[Any], Sequence[str] | None]:
    """The labels of these rows; and the classes that they number, where each class has a column."""
    others = [name for name in table.columns if name not in (files, table.find(GROUP), table.find(["split"]))]
    if table.find(LABEL) or len(others) == 1:
        return table.texts(table.find(LABEL) or others[0], rows=rows), None
    if (found := find_labels(table) or find_class_labels(table, [files])) is None:
        return table.texts(table.require(LABEL), rows=rows), None
    labels = as_labels(*found, table.name)
    return labels.numbers[rows].tolist(), labels.names


def _check_one_label_each(table: Table, names: list[str], rows: list[int], labels: list[Any]) -> None:
    first: dict[str, Any] = {}
    for row, label in zip(rows, labels, strict=True):
        if (earlier := first.setdefault(names[row], label)) != label:
            raise multi_label_error(
                f"{table.name}, row {row + 1}: file {names[row]} comes twice, as {earlier} and {label}"
            )


def _rows_of_split(table: Table, split: Split) -> list[int]:
    column = table.find(["split"])
    if column is None or len(set(splits := table.texts(column))) == 1:
        return list(range(len(table)))
    try:
        wanted = of_split(Path(table.name), sorted(set(splits)), split)
    except InputError:
        raise InputError(f"{table.name} has no row whose {column} is {split}. Add some, or drop the column.") from None
    return [row for row, name in enumerate(splits) if name in wanted]
