"""What a table says about each image besides its label, such as its site or camera, and joining that to a set."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet, Metadata
from surefoot.data.files import VOLUME_SUFFIXES, is_image, name_as_text
from surefoot.data.tables.table import GROUP, IDS, LABEL, PREDICTED, NamedColumns, column_key, words

# These columns have a role in reading the table, or only restate the outputs. Passing over them is not worth a note.
_HAVE_A_ROLE = {*IDS, *LABEL, *GROUP, *PREDICTED, *words("split correct iscorrect loss nll entropy margin arr1")}
_DECLARED: ContextVar[frozenset[str]] = ContextVar("declared", default=frozenset())
_OTHER_SUFFIXES = (*VOLUME_SUFFIXES, ".npz", ".npy")


@contextmanager
def declaring_metadata(names: Iterable[str]) -> Iterator[None]:
    """Within this block, no reader guesses that a column of one of these names holds a class's outputs or labels."""
    token = _DECLARED.set(frozenset(map(column_key, names)))
    try:
        yield
    finally:
        _DECLARED.reset(token)


def is_declared_metadata(name: str) -> bool:
    return column_key(name) in _DECLARED.get()


def declared_metadata() -> list[str]:
    return sorted(_DECLARED.get())


def metadata_of(table: NamedColumns, used: Collection[str | None] = (), count: int | None = None) -> Metadata:
    """Collect the columns that have one value for each image.

    Args:
        table: A table that lists images.
        used: The columns that were read as ids, labels or outputs.
        count: The number of images, if the table's columns may differ in length, as those of an .npz file do.
    """
    shape = (len(table) if count is None else count,)
    columns = {name: values for name, values in table.columns.items() if values.shape == shape}
    unused = tuple(name for name in columns if name not in used and column_key(name) not in _HAVE_A_ROLE)
    return Metadata(columns, unused)


def with_table_joined(images: ImageSet, table: NamedColumns) -> ImageSet | None:
    """Add a table's columns to the set's metadata. Return None if the table lists none of these images.

    Rows are joined by file name. A table without names must have a row for each image, in order, which is allowed only
    where the images have an order of their own: in an array, a Dataset, a Parquet file or a table without ids.
    """
    naming = _naming_columns(table)
    tries = (_rows_by_name(images, table, column) for column in naming)
    rows = max(tries, key=lambda found: (found >= 0).sum(), default=None)
    if rows is None or rows.max() < 0:
        if list(images.ids) != list(map(str, range(len(images)))) or len(table) != len(images):
            return None
        rows = np.arange(len(images))
    if missing := [images.ids[position] for position in np.flatnonzero(rows < 0).tolist()]:
        raise InputError(f"{table.name} has no row for {some(missing)} of {images.name}. Give each image a row.")
    return replace(images, metadata=images.metadata | metadata_of(table, naming).select(rows))


def table_of_records(name: str, records: Iterable[Mapping[str, Any]]) -> NamedColumns:
    """Make a table of the plain fields of some JSON objects. A field that an object lacks is an empty cell."""
    rows = list(records)
    fields = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, str | int | float))
    return NamedColumns(name, {key: np.array([row.get(key) for row in rows], dtype=object) for key in fields})


def _naming_columns(table: NamedColumns) -> list[str]:
    """List the columns that may name the images: by their heading, by their content, or by coming first."""
    flat = {name: values for name, values in table.columns.items() if values.shape == (len(table),)}
    named = [name for name, values in flat.items() if column_key(name) in IDS or is_image(str(values[0]).strip())]
    first = [name for name, values in list(flat.items())[:1] if len(set(values.tolist())) == len(values)]
    return named or [name for name in first if flat[name].dtype.kind in "OU" or column_key(name).endswith("id")]


def _rows_by_name(images: ImageSet, table: NamedColumns, column: str) -> NDArray[Any]:
    """Find each image's row, or -1. As few of the path's folders are dropped as it takes for the names to agree."""
    listed = [_path_parts(str(cell)) for cell in table.columns[column].tolist()]
    whole: dict[tuple[str, ...], list[int]] = {}
    ending: dict[tuple[str, ...], list[int]] = {}
    for row, parts in enumerate(listed):
        for start in range(len(parts)):
            (ending if start else whole).setdefault(parts[start:], []).append(row)
    rows = np.full(len(images), -1)
    for position, parts in enumerate(map(_path_parts, images.ids)):
        # One path must be the end of the other: cat/1.png is not dog/1.png.
        shorter = (whole.get(parts[start:]) for start in range(1, len(parts)))
        found = whole.get(parts) or ending.get(parts) or next(filter(None, shorter), [-1])
        if len(found) > 1:
            raise InputError(
                f"{table.name}: rows {some(row + 1 for row in found)} could each be {images.ids[position]}. "
                "List each image once, by its path."
            )
        rows[position] = found[0]
    taken, times = np.unique(rows[rows >= 0], return_counts=True)
    if len(shared := taken[times > 1]):
        names = some(images.ids[position] for position in np.flatnonzero(rows == shared[0]).tolist())
        raise InputError(f"{table.name}, row {shared[0] + 1} could be any of {names}. List each image by its path.")
    return rows


def _path_parts(name: str) -> tuple[str, ...]:
    """Split a path, without its file's suffix. A number loses its leading zeros, as it may have in a spreadsheet."""
    *folders, file = PurePosixPath(name_as_text(name.strip()).replace("\\", "/")).parts or ("",)
    suffix = next((each for each in _OTHER_SUFFIXES if file.lower().endswith(each)), "")
    stem = file[: len(file) - len(suffix)] if suffix or not is_image(file) else file.rpartition(".")[0]
    return *folders, stem.lstrip("0") or "0" if stem.isdecimal() else stem
