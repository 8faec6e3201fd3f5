"""Parquet files with the images inside, as Hugging Face stores them. Only a few row groups are in memory at a time."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic_core import from_json

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.bands import Bands
from surefoot.data.classes import multi_label_error, with_labels
from surefoot.data.decode import read_image
from surefoot.data.files import listing, of_split
from surefoot.data.image_sets import checked_digests
from surefoot.data.label_sets import parse_label_sets, with_label_sets
from surefoot.data.metadata import metadata_of
from surefoot.data.registry import Request
from surefoot.data.tables.table import GROUP, LABEL, LABEL_LIST, NamedColumns, find_column, require_column

_CACHED_ROW_GROUPS = 8
_reading = threading.Lock()  # so that threads that want the same row group wait for one read of it


@dataclass(frozen=True)
class _RowGroup:
    file: Path
    modified: int  # keeps a rewritten file from being served out of the cache
    number: int
    column: str


@dataclass(frozen=True)
class _Reader:
    row_groups: tuple[_RowGroup, ...]
    starts: tuple[int, ...]

    def encoded(self, position: int) -> tuple[bytes, str]:
        index = bisect_right(self.starts, position) - 1
        group = self.row_groups[index]
        with _reading:
            contents = _contents(group)
        return contents[position - self.starts[index]] or b"", f"{group.file}, image {position + 1}"

    def __call__(self, position: int) -> Image.Image | Bands:
        return read_image(*self.encoded(position))


def locate(request: Request) -> Path | None:
    path = request.path
    subfolders, files = listing(path) if path.is_dir() else ([], [path.name])
    return path if len(subfolders) <= 1 and any(name.lower().endswith(".parquet") for name in files) else None


def read(request: Request, path: Path) -> ImageSet:
    files = [path]
    if path.is_dir():
        shards = [name for name in listing(path)[1] if name.lower().endswith(".parquet")]
        files = [path / name for name in of_split(path, shards, request.split)]
    row_groups, starts, class_lists, labels, groups = [], [0], set(), [], []
    cells: dict[str, list[Any]] = {}
    for file in files:
        with _opened(file) as shard:
            schema = shard.schema_arrow
            images_in = _image_column(schema, file)
            if request.labelled:
                wanted = LABEL if request.label_separator is None else LABEL_LIST
                label = require_column(schema.names, wanted, file)
                class_lists.add(_class_names(schema, label))
                labels += shard.read([label])[0].to_pylist()
            if group := find_column(schema.names, GROUP):
                groups += [str(each) for each in shard.read([group])[0].to_pylist()]
            for name in filter(None, map(_plain_column, schema)):
                cells.setdefault(name, []).extend(shard.read([name])[0].to_pylist())
            for number in range(shard.num_row_groups):
                row_groups.append(_RowGroup(file.absolute(), file.stat().st_mtime_ns, number, images_in))
                starts.append(starts[-1] + shard.metadata.row_group(number).num_rows)
    rows = range(starts[-1])
    if len(class_lists) > 1 or len(groups) not in (0, len(rows)):
        raise InputError(f"The files in {path} differ in their classes or columns. Give one set's files only.")
    reader = _Reader(tuple(row_groups), tuple(starts))
    # A row group at a time, so that the threads do not push each other's out of the cache.
    digests = [one for start, end in pairwise(starts) for one in checked_digests(reader.encoded, rows[start:end])]
    images = ImageSet(str(path), [str(row) for row in rows], Lazy(reader, rows), None, digests, groups=groups or None)
    table = NamedColumns(str(path), {name: np.array(values, dtype=object) for name, values in cells.items()})
    images = replace(images, metadata=metadata_of(table, count=len(rows)))
    if not request.labelled:
        return images
    if request.label_separator is not None:
        return with_label_sets(
            images, parse_label_sets(labels, images.name, class_lists.pop(), request.label_separator)
        )
    if any(isinstance(each, list) for each in labels):
        raise multi_label_error(f"{path} has a list of labels for each image")
    return with_labels(images, labels, class_lists.pop())


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file) as shard:
            yield shard
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error}). Download or write it again.") from error


@lru_cache(_CACHED_ROW_GROUPS)
def _contents(group: _RowGroup) -> list[bytes | None]:
    with _opened(group.file) as shard:
        batches = shard.iter_batches(256, [group.number], [group.column], use_threads=False)
        columns = (batch[0].flatten()[0] if batch[0].type.num_fields else batch[0] for batch in batches)
        return [content for column in columns for content in column.to_pylist()]


def _image_column(schema: Any, file: Path) -> str:
    """Return the dotted path of the column of images: a column of bytes, or the `bytes` field of a struct."""
    leaves = [leaf for field in schema for leaf in (field.flatten() if field.type.num_fields else [field])]
    found = [leaf.name for leaf in leaves if str(leaf.type) in ("binary", "large_binary")]
    if len(found) > 1:
        found = [name for name in found if name.partition(".")[0].lower() in ("image", "img")]
    if len(found) != 1:
        raise InputError(f"{file} needs one column of encoded images, named image. It has {some(schema.names, 10)}.")
    return found[0]


def _plain_column(field: Any) -> str | None:
    """Return a column's name if each cell is a number, a date or text, rather than bytes or a list."""
    return None if field.type.num_fields or "binary" in str(field.type) else str(field.name)


def _class_names(schema: Any, label: str) -> tuple[str, ...] | None:
    try:
        feature = from_json(schema.metadata[b"huggingface"])["info"]["features"][label]
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # of a list of labels
        return tuple(str(name) for name in inner["names"])
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
