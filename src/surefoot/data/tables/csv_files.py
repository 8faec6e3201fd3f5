"""A CSV file as people save it: finding its separator and its header, and then reading it."""

import csv
import io
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError
from surefoot.data.files import is_image
from surefoot.data.tables.table import ID, LABEL, NUMBER, TEXT_COLUMNS, column_key, find_column

_SEPARATORS = "\t;|,"  # a comma may be a decimal one, so it is the last resort
LINES_TO_HEADER = 50


def read_csv(path: Path, content: bytes | None = None) -> Any:
    """As an Arrow table. `content` stands in for the file's own."""
    import pyarrow
    from pyarrow import csv as arrow_csv

    with path.open(encoding="utf-8-sig") if content is None else io.StringIO(content.decode()) as text:
        lines = list(islice(text, LINES_TO_HEADER))
    try:
        separator, names, skipped = _layout(lines)
    except csv.Error as error:
        raise InputError(
            f"{path} has a cell of over {csv.field_size_limit():,} characters. If it holds run-length (RLE) instance "
            "masks, surefoot cannot judge those: give a detector's boxes as COCO results, or a segmenter's scores as "
            "arrays."
        ) from error
    if not names or skipped == len(lines) < LINES_TO_HEADER:
        return pyarrow.table({})
    return arrow_csv.read_csv(
        path if content is None else io.BytesIO(content),
        arrow_csv.ReadOptions(column_names=names, skip_rows=skipped, block_size=16 << 20),
        arrow_csv.ParseOptions(
            delimiter=separator, invalid_row_handler=lambda row: "error" if row.text.strip(" \t;,") else "skip"
        ),
        arrow_csv.ConvertOptions(
            column_types={name: pyarrow.string() for name in names if column_key(name) in TEXT_COLUMNS},
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _layout(lines: list[str]) -> tuple[str, list[str], int]:
    """The separator, the column names, and how many lines come before the data."""
    # numpy.savetxt and ImageNet's lists separate by spaces, but in a list of class names they are part of the text.
    last = next((line.split() for line in reversed(lines) if line.strip()), [])
    spaced = len(last) > 1 and all(NUMBER.fullmatch(cell) or is_image(cell) for cell in last)
    separators = _SEPARATORS + (" " if spaced else "")
    # One that does not occur is not tried, since a long line would then be one cell, too long for the csv module.
    for separator in [each for each in separators if any(each in line for line in lines)] or separators[-1]:
        rows = {number: next(csv.reader([line], delimiter=separator), []) for number, line in enumerate(lines)}
        rows = {number: [cell.strip() for cell in row] for number, row in rows.items() if "".join(row).strip()}
        widths = Counter(len(row) for row in reversed(rows.values()))
        width = max(widths, key=widths.__getitem__, default=0)
        if width > 1:
            break
    else:
        separator = separators[-1]
    known = (number for number, row in rows.items() if len(row) >= width and find_column(row, [*ID, *LABEL]))
    # A title fills one cell. So does the header of an index and one column, but that cell is the last.
    filled = (number for number, row in rows.items() if len(row) == width and (row[-1] or sum(map(bool, row)) > 1))
    first = next(known, next(filled, min(rows, default=None)))
    if first is None:
        return separator, [], 0
    if _is_header(rows[first], rows[max(rows)]):
        return separator, rows[first], first + 1
    names = [str(number) for number in range(len(rows[first]))]
    return separator, ["file", *names[:-1]] if is_image(rows[first][0]) else names, first


def _is_header(row: list[str], later: list[str]) -> bool:
    if find_column(row, [*ID, *LABEL]):
        return True
    if len(row) == 1 and later != row and not NUMBER.fullmatch(later[0]):  # a bare list of class names
        return False
    cells = [cell for cell in row if cell]
    if len(row) > 1 and cells == [str(number) for number in range(len(cells))]:  # a data frame's default
        return True
    return not any(is_image(cell) or NUMBER.fullmatch(cell) for cell in cells)
