"""A Table from a CSV, Excel, Parquet, NumPy or torch file, or from a data frame."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.archives import opened_npz
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.tables.csv_files import read_csv
from surefoot.data.tables.spreadsheets import sheet_as_csv
from surefoot.data.tables.table import ID, TEXT_COLUMNS, Table, column_key
from surefoot.data.torch_files import TORCH_SUFFIXES, PickledArray, read_torch_file

_ROW_NUMBERS = re.compile(r"|unnamed0\d?|index|idx|indexlevel0|row|rownumber")


def read_table(path: Path) -> Table:
    """At least one row. Columns of a CSV file without a header are named 0, 1, ...; a .npy file's is `values`."""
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
    """Whether it is a data frame of pandas or Polars, or an Arrow table."""
    return hasattr(source, "columns") and hasattr(source, "shape")


def frame_as_table(frame: Any, name: str) -> Table:
    """A data frame's columns. An index of text becomes the ids. `name` is how messages refer to it."""
    import pyarrow

    try:
        with warnings.catch_warnings(action="ignore"):  # that column names are turned into text
            columns = _to_arrays(pyarrow.table(frame))
    except (ValueError, TypeError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} cannot be read as a table: {str(error)[:300]}.") from error
    # Ids, labels and groups are never fractions. In a frame of nothing else, "y" or "track" is the name of a class.
    fractions = [key for key, values in columns.items() if values.dtype.kind == "f" and (values % 1 > 0).any()]
    if len(columns) > 1 and len(fractions) == len(columns) and any(column_key(key) in TEXT_COLUMNS for key in columns):
        columns = {f"class:{key}": values for key, values in columns.items()}
    return _table(name, columns)


def _table(name: str, columns: dict[str, NDArray[Any]]) -> Table:
    columns = {key: values for key, values in columns.items() if values.ndim and values.size}
    if not columns:
        raise InputError(f"{name} is empty. It needs a row for each image.")
    return Table(name, columns)


def as_array(values: Any) -> NDArray[Any]:
    """From a tensor, an array, or a list of numbers, text or either of those. Uneven rows raise a ValueError."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, PickledArray):
        return values.array()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | PickledArray):
        values = [as_array(each) for each in values]
    return np.asarray(values)


def _read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """One tensor, a dict of them, or a pair of outputs and labels, which are named as np.savez would name them."""
    content = read_torch_file(path)
    if isinstance(content, list | tuple) and len(content) == 2 and as_array(content[1]).ndim == 1:
        content = {"arr_0": content[0], "arr_1": content[1]}
    elif isinstance(content, Tensor | PickledArray):
        content = {"values": content}
    if not isinstance(content, Mapping):
        raise ValueError("it should hold one tensor, a dict of them, or the pair (outputs, labels)")
    if any(str(key).endswith((".weight", "state_dict", "optimizer")) for key in content):
        raise InputError(f"{path} is a model's checkpoint, not its outputs. Use surefoot audit, with --weights {path}.")
    kinds = Tensor, PickledArray, list, tuple
    return {str(key): as_array(values) for key, values in content.items() if isinstance(values, kinds)}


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
    """Without empty rows, empty columns and columns that only number the rows."""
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
        counts = column_key(name) == "no" and values.dtype.kind in "iu" and (np.diff(values) == 1).all()  # or a class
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
        raise ValueError(f"{name} has {lengths[uneven[0]]} values in row {uneven[0] + 1}, but {lengths[0]} in row 1")
    values = _to_array(name, column.flatten())
    return values.reshape(len(column), lengths[0] if len(column) else 0, *values.shape[1:])


def _parse_numbers(texts: Any) -> Any:
    """Numbers with decimal commas or per cent signs, or lists of numbers in brackets."""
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
