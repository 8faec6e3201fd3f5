"""A CSV file that lists images by their paths from it, with a label and perhaps a group for each."""

import posixpath
from dataclasses import replace
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import with_labels
from surefoot.data.files import Split, find_entry, is_image, listing, of_split
from surefoot.data.image_sets import set_of_files
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import GROUP, ID, LABEL, Table, require_column

_USUAL_NAMES = ("manifest.csv", "metadata.csv", "labels.csv")


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".csv", ".tsv", ".txt")
    # Several subfolders are classes or splits, whatever lies beside them.
    return len(listing(path)[0]) <= 1 and find_entry(path, *_USUAL_NAMES) is not None


def read(path: Path, split: Split, labelled: bool) -> ImageSet:
    path = find_entry(path, *_USUAL_NAMES) or path
    table = read_table(path)
    files = _file_column(table)
    paths = [posixpath.normpath(text.replace("\\", "/")) for text in table.texts(files)]
    table.check_unique(files, paths)
    rows = _rows_of_split(table, split)
    labels = table.texts(_label_column(table, files), rows=rows) if labelled else None
    groups = table.texts(group, rows=rows) if (group := table.find(GROUP)) else None
    images = replace(set_of_files(path, path.parent, [paths[row] for row in rows]), groups=groups)
    return images if labels is None else with_labels(images, labels)


def _file_column(table: Table) -> str:
    """Told by what it holds where that is possible, since an `id` column may be a path or not."""
    holding = [name for name, column in table.columns.items() if is_image(str(column[0]).strip())]
    return holding[0] if len(holding) == 1 else require_column(holding or table.columns, ID, table.name)


def _label_column(table: Table, files: str) -> str:
    others = [name for name in table.columns if name not in (files, table.find(GROUP), table.find(["split"]))]
    return others[0] if len(others) == 1 and not table.find(LABEL) else table.require(LABEL)


def _rows_of_split(table: Table, split: Split) -> list[int]:
    column = table.find(["split"])
    if column is None or len(set(splits := table.texts(column))) == 1:
        return list(range(len(table)))
    try:
        wanted = of_split(Path(table.name), sorted(set(splits)), split)
    except InputError:
        raise InputError(f"{table.name} has no row whose {column} is {split}. Add some, or drop the column.") from None
    return [row for row, name in enumerate(splits) if name in wanted]
