"""Reading named columns from a CSV, Excel, Parquet, NumPy or torch file, or from a data frame."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, import_extra, some
from surefoot.core.process import ignoring_warnings
from surefoot.data.archives import opened_npz
from surefoot.data.files import is_image
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.tables.table import (
    ID,
    LABEL,
    LABEL_LIST,
    NUMBER,
    TEXT_COLUMNS,
    NamedColumns,
    column_key,
    find_column,
)
from surefoot.data.torch_files import TORCH_SUFFIXES, PickledArray, read_torch_file

_ROW_NUMBERS = re.compile(r"|unnamed0\d?|index|idx|indexlevel0|row|rownumber")

_SEPARATORS = "\t;|,"  # a comma may be a decimal one, so it is the last resort
_LINES_TO_HEADER = 50
_LONG_CODE = re.compile(r"(\d[\d ]{100})[\d ]+")


def read_table(path: Path) -> NamedColumns:
    """Read a file that has at least one row.

    The columns of a CSV file without a header are named 0, 1, and so on. A .npy file's one column is named `values`.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in (".npz", ".npy"):
            columns = _read_arrays(path)
        elif suffix in TORCH_SUFFIXES:
            columns = _read_tensors(path)
        elif suffix in (".xlsx", ".xlsm"):
            columns = _to_arrays(read_csv(path, sheet_as_csv(path)))
        else:
            columns = _to_arrays(_read_parquet(path) if suffix in (".parquet", ".pq") else read_csv(path))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error}). Check the path and the file.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, .xlsx, Parquet or .npz.") from error
    except Exception as error:  # zipfile, numpy and pyarrow each have many ways to refuse a damaged file
        raise InputError(f"{path} cannot be read: {str(error)[:300]}. Mend it or save it again.") from error
    return _table(str(path), columns)


def is_frame(source: object) -> bool:
    """Say whether this is a data frame of pandas or Polars, or an Arrow table."""
    return hasattr(source, "columns") and hasattr(source, "shape")


def frame_as_table(frame: Any, name: str) -> NamedColumns:
    """Read a data frame's columns. An index of text becomes the ids. `name` is how messages refer to it."""
    import pyarrow

    try:
        with ignoring_warnings():  # that column names are turned into text
            columns = _to_arrays(pyarrow.table(frame))
    except (ValueError, TypeError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} cannot be read as a table: {str(error)[:300]}.") from error
    # Ids, labels and groups are never fractions. In a frame of nothing else, "y" or "track" is the name of a class.
    fractions = [key for key, values in columns.items() if values.dtype.kind == "f" and (values % 1 > 0).any()]
    if len(columns) > 1 and len(fractions) == len(columns) and any(column_key(key) in TEXT_COLUMNS for key in columns):
        columns = {f"class:{key}": values for key, values in columns.items()}
    return _table(name, columns)


def _table(name: str, columns: dict[str, NDArray[Any]]) -> NamedColumns:
    columns = {key: values for key, values in columns.items() if values.ndim and values.size}
    if not columns:
        raise InputError(f"{name} is empty. It needs a row for each image.")
    return NamedColumns(name, columns)


def as_array(values: Any) -> NDArray[Any]:
    """Convert a tensor, an array, or a list of those or of numbers or text. Uneven rows raise a ValueError."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, PickledArray):
        return values.array()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | PickledArray):
        values = [as_array(each) for each in values]
    return np.asarray(values)


def _read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Read one tensor, a dict of them, or a pair of outputs and labels, which are named as np.savez would name them."""
    content = read_torch_file(path)
    if isinstance(content, list | tuple) and len(content) == 2 and _may_be_labels(as_array(content[1])):
        content = {"arr_0": content[0], "arr_1": content[1]}
    elif isinstance(content, Tensor | PickledArray):
        content = {"values": content}
    if not isinstance(content, Mapping):
        raise ValueError("it should hold one tensor, a dict of them, or the pair (outputs, labels)")
    if any(str(key).endswith((".weight", "state_dict", "optimizer")) for key in content):
        raise InputError(f"{path} is a model's checkpoint, not its outputs. Use surefoot audit, with --weights {path}.")
    kinds = Tensor, PickledArray, list, tuple
    return {str(key): as_array(values) for key, values in content.items() if isinstance(values, kinds)}


def _may_be_labels(values: NDArray[Any]) -> bool:
    return values.ndim == 1 or (values.ndim == 2 and bool(np.isin(values, (0, 1)).all()))


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return {"values": _read_array(file)}
    with opened_npz(path) as archive:
        return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in archive.namelist()}


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise ValueError("it is not plain arrays of numbers or text, and pickles are never loaded") from error
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _read_parquet(path: Path) -> Any:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        return file.read()


def _to_arrays(table: Any) -> dict[str, NDArray[Any]]:
    """Convert an Arrow table, and drop empty rows, empty columns and columns that only number the rows."""
    import pyarrow

    if table.num_columns > MAX_CLASSES:
        raise ValueError(f"it has more than {MAX_CLASSES:,} columns")
    if table.num_columns and all(column.null_count for column in table.columns):
        table = table.filter(pyarrow.array(np.any([column.is_valid().to_numpy() for column in table.columns], axis=0)))
    arrays: dict[str, NDArray[Any]] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count == len(column) and not name:
            continue
        values = _to_array(name, column.combine_chunks())
        # A column called "no" numbers the rows only if it counts up. Otherwise it is a class.
        counts = column_key(name) == "no" and values.dtype.kind in "iu" and (np.diff(values) == 1).all()
        if counts or (_ROW_NUMBERS.fullmatch(column_key(name)) and values.dtype.kind != "f" and values.ndim == 1):
            if values.dtype.kind in "iu" or any(column_key(other) in ID for other in table.column_names):
                continue
            name = "id"
        if name in arrays:
            raise ValueError(f"two columns are named '{name}'")
        arrays[name] = values
    return arrays


def _to_array(name: str, column: Any) -> NDArray[Any]:
    import pyarrow

    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if str(column.type) in ("string", "large_string") and len(column) and column_key(name) not in TEXT_COLUMNS:
        with suppress(pyarrow.ArrowInvalid):
            column = _parse_numbers(column)
    # `to_numpy` imports pandas where that is installed, which takes longer than scoring a small file.
    if str(column.type) in ("string", "large_string"):
        return np.array(column.to_pylist(), dtype=object)
    if str(column.type) in ("int64", "double") and not column.null_count:
        return np.from_dlpack(column)
    if not hasattr(column.type, "value_type"):
        return column.to_numpy(zero_copy_only=False)
    lengths = column.value_lengths().fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[:1])):
        if column_key(name) in LABEL_LIST:
            return np.fromiter(column.to_pylist(), dtype=object, count=len(column))
        raise ValueError(f"{name} has {lengths[uneven[0]]} values in row {uneven[0] + 1}, but {lengths[0]} in row 1")
    values = _to_array(name, column.flatten())
    return values.reshape(len(column), lengths[0] if len(column) else 0, *values.shape[1:])


def _parse_numbers(texts: Any) -> Any:
    """Parse numbers with decimal commas or per cent signs, or lists of numbers in brackets."""
    import pyarrow
    from pyarrow import compute

    texts = compute.utf8_trim_whitespace(texts)
    first = texts[0].as_py() or ""
    if first.startswith("["):
        spaced = compute.utf8_trim(compute.replace_substring(texts, ",", " "), "[] ")
        return compute.utf8_split_whitespace(spaced).cast(pyarrow.list_(pyarrow.float64()))
    texts = compute.replace_substring(compute.replace_substring(texts, ",", "."), "−", "-")
    if compute.all(compute.ends_with(texts, "%")).as_py():
        return compute.divide(compute.utf8_rtrim(texts, "% ").cast(pyarrow.float64()), 100)
    return texts.cast(pyarrow.float64())


def read_csv(path: Path, content: bytes | None = None) -> Any:
    """Read a CSV file as an Arrow table, finding its separator and header. `content` replaces the file's bytes."""
    import pyarrow
    from pyarrow import csv as arrow_csv

    with path.open(encoding="utf-8-sig") if content is None else io.StringIO(content.decode()) as text:
        lines = list(islice(text, _LINES_TO_HEADER))
    # A run-length code can be longer than the csv module allows, and the layout shows without its end.
    lines = [_LONG_CODE.sub(r"\1", line) if any(each in line for each in _SEPARATORS) else line for line in lines]
    try:
        separator, names, skipped = _layout(lines)
    except csv.Error as error:
        raise InputError(
            f"{path} has a cell of over {csv.field_size_limit():,} characters. If it holds run-length (RLE) instance "
            "masks, surefoot cannot judge those: give a detector's boxes as COCO results, or a segmenter's scores as "
            "arrays."
        ) from error
    if not names or skipped == len(lines) < _LINES_TO_HEADER:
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
    """Find the separator, the column names, and how many lines come before the data."""
    # numpy.savetxt and ImageNet's lists separate by spaces, but in a list of class names they are part of the text.
    last = next((line.split() for line in reversed(lines) if line.strip()), [])
    spaced = len(last) > 1 and all(NUMBER.fullmatch(cell) or is_image(cell) for cell in last)
    separators = _SEPARATORS + (" " if spaced else "")
    # One that does not occur is not tried, since a long line would then be one cell, too long for the csv module.
    occurring = [each for each in separators if any(each in line for line in lines)]
    # One that is missing from the header may separate the labels within a cell, so it is tried last.
    filled_lines = [line for line in lines if line.strip()]
    in_header = [each for each in occurring if all(each in line for line in filled_lines)]
    for separator in [*in_header, *occurring] or separators[-1]:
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


def sheet_as_csv(path: Path) -> bytes:
    """Return an Excel sheet as CSV text, so that its header and its numbers are found in the same way.

    The sheet is the one with a column of ids or labels, or else the one that is not empty.
    """
    openpyxl = import_extra("openpyxl", "excel")
    with opened_npz(path):  # a workbook is a zip archive too, and is held to the same limit
        pass
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: [list(map(_text, row)) for row in sheet.values] for sheet in book.worksheets}
    filled = [title for title, rows in sheets.items() if any(map(any, rows))]
    headed = [title for title in filled if find_column(chain(*sheets[title][:_LINES_TO_HEADER]), [*ID, *LABEL])]
    if len(chosen := headed or filled) > 1:
        raise InputError(f"{path} has the sheets {some(chosen)}. Save the one that is meant as a file of its own.")
    rows = sheets[chosen[0]] if chosen else []
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).replace("\n", " ").replace("\r", " ")
