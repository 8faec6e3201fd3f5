"""An Excel workbook, as the text of a CSV file, so that its header and its numbers are found in the same way."""

import csv
import io
from contextlib import closing
from itertools import chain
from pathlib import Path

from surefoot.core.errors import InputError, import_extra, some
from surefoot.data.archives import opened_npz
from surefoot.data.tables.csv_files import LINES_TO_HEADER
from surefoot.data.tables.table import ID, LABEL, find_column


def sheet_as_csv(path: Path) -> bytes:
    """The one sheet with a column of ids or labels, or else the one that is not empty."""
    openpyxl = import_extra("openpyxl", "excel")
    with opened_npz(path):  # a workbook is a zip archive too, and is held to the same limit
        pass
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: [list(map(_text, row)) for row in sheet.values] for sheet in book.worksheets}
    filled = [title for title, rows in sheets.items() if any(map(any, rows))]
    headed = [title for title in filled if find_column(chain(*sheets[title][:LINES_TO_HEADER]), [*ID, *LABEL])]
    if len(chosen := headed or filled) > 1:
        raise InputError(f"{path} has the sheets {some(chosen)}. Save the one that is meant as a file of its own.")
    rows = sheets[chosen[0]] if chosen else []
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).replace("\n", " ").replace("\r", " ")
