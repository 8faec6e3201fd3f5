"""A table that lists images by their paths, names or ids, with a label and perhaps a group for each."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import multi_label_error, with_labels
from surefoot.data.files import Split, find_entry, is_image, listing, name_as_text, of_split, split_named_in
from surefoot.data.image_sets import set_of_files
from surefoot.data.label_sets import with_label_sets
from surefoot.data.metadata import is_declared_metadata, metadata_of
from surefoot.data.registry import Request
from surefoot.data.saved.columns import find_class_labels, find_labels
from surefoot.data.saved.truth import as_labels, read_label_sets
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import GROUP, ID, LABEL, NamedColumns, require_column

_USUAL_NAMES = ("manifest.csv", "metadata.csv", "labels.csv")

_DEEPEST = 3  # levels of folders below the table, as in train/images/cat
_NOT_PICTURES = re.compile(r"mask|label|annot|segmentation|thumb", re.IGNORECASE)


def locate(request: Request) -> Path | None:
    path = request.path
    if not path.is_dir():
        return path if path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx") else None
    # Several subfolders are classes or splits, whatever file lies beside them.
    return find_entry(path, *_USUAL_NAMES) if len(listing(path)[0]) <= 1 else None


def read(request: Request, path: Path) -> ImageSet:
    table = read_table(path)
    files = file_column(table)
    names = [posixpath.normpath(text.replace("\\", "/")) for text in table.texts(files)]
    rows = _rows_of_split(table, request.split)
    if request.labelled and request.label_separator is not None:  # an image may then have a row for each of its labels
        sets, columns = read_label_sets(table, [files], request.label_separator)
        return with_label_sets(listed_images(path, table, names, rows, [files, *columns]), sets.select(rows))
    labels = _labels(table, files, rows) if request.labelled else None
    if labels is not None and not labels[1]:
        _check_one_label_each(table, names, rows, labels[0])
    table.check_unique(files, names)
    images = listed_images(
        path, table, names, rows, [files, _lone_column(table, files), *((labels and labels[1]) or ())]
    )
    return images if labels is None else with_labels(images, *labels)


def listed_images(
    path: Path, table: NamedColumns, names: list[str], rows: list[int], used: list[str | None]
) -> ImageSet:
    """Open the images of these rows, without their labels. The columns that were not `used` are their metadata."""
    images = set_of_files(path, path.parent, locate_listed(path, [names[row] for row in rows]))
    groups = table.texts(group, rows=rows) if (group := table.find(GROUP)) else images.groups
    return replace(images, groups=groups, metadata=metadata_of(table, used).select(rows))


def file_column(table: NamedColumns) -> str:
    """Find the column that names the images: by its content if possible, since an `id` column may not hold paths."""
    holding = [name for name, column in table.columns.items() if is_image(str(column[0]).strip())]
    if len(holding) == 1:
        return holding[0]
    first = next(iter(table.columns))
    if not holding and not table.find(ID) and re.search("id|name|file|image", first, re.IGNORECASE):
        return first  # such as id_code or isic_id
    return require_column(holding or table.columns, ID, table.name)


def _labels(table: NamedColumns, files: str, rows: list[int]) -> tuple[list[Any], Sequence[str] | None]:
    """Return the labels of these rows. If each class has a column, they come with the classes' names."""
    if column := table.find(LABEL) or _lone_column(table, files):
        return table.texts(column, rows=rows), None
    if (found := find_labels(table) or find_class_labels(table, [files])) is None:
        return table.texts(table.require(LABEL), rows=rows), None
    labels = as_labels(*found, table.name)
    return labels.numbers[rows].tolist(), labels.names


def _lone_column(table: NamedColumns, files: str) -> str | None:
    """Return the only column that could hold the labels, where none is named so."""
    others = [name for name in table.columns if name not in (files, table.find(GROUP), table.find(["split"]))]
    others = [name for name in others if not is_declared_metadata(name)]
    return others[0] if len(others) == 1 and not table.find(LABEL) else None


def _check_one_label_each(table: NamedColumns, names: list[str], rows: list[int], labels: list[Any]) -> None:
    first: dict[str, Any] = {}
    for row, label in zip(rows, labels, strict=True):
        if (earlier := first.setdefault(names[row], label)) != label:
            raise multi_label_error(
                f"{table.name}, row {row + 1}: file {names[row]} comes twice, as {earlier} and {label}"
            )


def _rows_of_split(table: NamedColumns, split: Split) -> list[int]:
    column = table.find(["split"])
    if column is None or len(set(splits := table.texts(column))) == 1:
        return list(range(len(table)))
    try:
        wanted = of_split(Path(table.name), sorted(set(splits)), split)
    except InputError:
        raise InputError(f"{table.name} has no row whose {column} is {split}. Add some, or drop the column.") from None
    return [row for row, name in enumerate(splits) if name in wanted]


def locate_listed(table: Path, names: Sequence[str]) -> list[str]:
    """Find each listed image, and return its path from the table's folder.

    A name that is found nowhere is left as it is, and is reported when the images are read.
    """
    root = table.parent
    if all(is_image(name) for name in names) and any((root / name).exists() for name in names[:20]):
        return list(names)
    # A column of ids may have been read as numbers, which lost their leading zeros.
    are_numbers = all(name.isdecimal() and name == str(int(name)) for name in names)
    wanted = set(map(name_as_text, names))
    found: dict[str, list[str]] = defaultdict(list)
    for path in _images_below(root):
        endings = _endings(name_as_text(path))
        endings |= {str(int(each)) for each in endings if are_numbers and each.isdecimal()}
        for ending in endings & wanted:
            found[ending].append(path)
    if any(len(paths) > 1 for paths in found.values()):
        found = _in_one_folder(table, found)
    return [found[key][0] if found.get(key := name_as_text(name)) else name for name in names]


def _images_below(folder: Path, prefix: str = "", depth: int = 0) -> Iterator[str]:
    with suppress(PermissionError):
        folders, files = listing(folder)
        yield from (prefix + name for name in files if is_image(name))
        for name in folders if depth < _DEEPEST else ():
            yield from _images_below(folder / name, f"{prefix}{name}/", depth + 1)


def _endings(path: str) -> set[str]:
    """List all that a table might call this file: its path from any folder above it, with or without its suffix."""
    parts = path.split("/")
    endings = {"/".join(parts[start:]) for start in range(len(parts))}
    return endings | {posixpath.splitext(ending)[0] for ending in endings}


def _in_one_folder(table: Path, found: dict[str, list[str]]) -> dict[str, list[str]]:
    """Of folders that hold the same names, take one that has them all, is of the table's split, and has no masks."""
    by_folder: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, paths in found.items():
        for path in paths:
            for depth in range(1, path.count("/") + 1):
                by_folder["/".join(path.split("/")[:depth])][name].append(path)
    split = split_named_in(table.stem)
    whole = [folder for folder, held in by_folder.items() if list(map(len, held.values())) == [1] * len(found)]
    whole = [folder for folder in whole if not _NOT_PICTURES.search(folder)] or whole
    whole = [folder for folder in whole if split and split_named_in(folder) == split] or whole
    if len({frozenset(paths[0] for paths in by_folder[folder].values()) for folder in whole}) == 1:
        return by_folder[whole[0]]
    name, paths = next((name, paths) for name, paths in found.items() if len(paths) > 1)
    raise InputError(
        f"{table} lists {name}, which could be any of {some(paths)}. "
        "Put the table into the folder that is meant, or list each image by its path from the table's folder."
    )
