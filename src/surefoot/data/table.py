"""Named columns from a CSV, Parquet or NumPy file, as people save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, some
from surefoot.data.classes import MAX_CLASSES
from surefoot.data.files import is_image


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# What columns are called, likeliest first, without case, spaces or punctuation.
ID = words("file filename filepath path imagepath imgpath image img imagename imageid imgid sampleid id")
LABEL = words(
    "truelabel truelabels trueclass groundtruth ytrue gt gtlabel truth actual actuallabel true label labels "
    "finelabel target targets class classid classindex classidx labelid classname labelname category y ytest yval"
)
PREDICTED = words(
    "predlabel predlabels predictedlabel predclass predictedclass ypred yhat "
    "predicted prediction predictions pred preds"
)
GROUP = words("group groups groupid patient patientid subject subjectid case caseid lesionid track trackid")

_TEXT = {*ID, *LABEL, *GROUP}  # never parsed as numbers, which would turn the id 007 into 7
_ROW_NUMBERS = re.compile(r"|unnamed0|index|idx|indexlevel0|row|rownumber|no")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_SEPARATORS = "\t;|,"  # a comma may be a decimal one, so it is the last resort
_LINES_TO_HEADER = 50


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    keyed = {column_key(name): name for name in names}
    return next((keyed[key] for key in wanted if key in keyed), None)


@dataclass(frozen=True)
class Table:
    """Each column is an array of numbers or of text; one of lists has more dimensions. Messages count rows from 1."""

    name: str
    columns: Mapping[str, Any]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def only(self, names: Iterable[str]) -> "Table":
        return Table(self.name, {name: self.columns[name] for name in names})

    def find(self, wanted: Sequence[str]) -> str | None:
        return find_column(self.columns, wanted)

    def require(self, wanted: Sequence[str]) -> str:
        if found := self.find(wanted):
            return found
        usual = "label" if "label" in wanted else wanted[0]
        raise InputError(f"{self.name} has no {usual} column among {some(self.columns, 10)}. Name one '{usual}'.")

    def texts(self, column: str, unique: bool = False, rows: Sequence[int] | None = None) -> list[str]:
        cells = self.columns[column].tolist()
        texts = ["" if cell is None or cell != cell else str(cell).strip() for cell in cells]
        rows = range(len(texts)) if rows is None else rows
        seen = set()
        for row in rows:
            if not texts[row]:
                raise InputError(f"{self.name}, row {row + 1}: {column} is empty. Fill it in or remove the row.")
            if unique and texts[row] in seen:
                raise InputError(
                    f"{self.name}, row {row + 1}: {column} {texts[row]} comes twice. List each image once."
                )
            seen.add(texts[row])
        return [texts[row] for row in rows]

    def numbers(self, column: str) -> NDArray[Any]:
        values = self.columns[column]
        if values.dtype.kind in "biuf":
            return values
        cells = values.ravel().tolist()
        row = next((row for row, cell in enumerate(cells) if not _NUMBER.fullmatch(str(cell).strip())), 0)
        raise InputError(f"{self.name}, row {row + 1}: {column} is '{cells[row] or ''}'. It must be a number.")


def read_table(path: Path) -> Table:
    """At least one row. Columns of a CSV file without a header are named 0, 1, ...; a .npy file's is `values`."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".npz", ".npy"):
            columns = _read_arrays(path)
        else:
            columns = _to_arrays(_read_parquet(path) if suffix in (".parquet", ".pq") else _read_csv(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error}). Check the path and the file.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, Parquet or .npz.") from error
    except Exception as error:  # zipfile, numpy and pyarrow each have many ways to refuse a damaged file
        raise InputError(f"{path} cannot be read: {str(error)[:300]}. Mend it or save it again.") from error
    columns = {name: values for name, values in columns.items() if values.ndim and values.size}
    if not columns:
        raise InputError(f"{path} is empty. It needs a row for each image.")
    return Table(str(path), columns)


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"values": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError as error:
            if "pickle" not in str(error):
                raise
            raise ValueError("it is not plain arrays of numbers or text, and pickles are never loaded") from error
    return {name: array.astype(str) if array.dtype.kind == "S" else array for name, array in arrays.items()}


def _read_parquet(path: Path) -> Any:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        return file.read()


def _read_csv(path: Path) -> Any:
    import pyarrow
    from pyarrow import csv as arrow_csv

    with path.open(encoding="utf-8", newline="") as text:
        lines = list(islice(text, _LINES_TO_HEADER))
    separator, names, skipped = _layout([line.removeprefix("\ufeff") for line in lines])
    start = len("".join(lines[:skipped]).encode())
    if not names or start == path.stat().st_size:
        return pyarrow.table({})
    with pyarrow.OSFile(str(path)) as file:
        file.seek(start)
        return arrow_csv.read_csv(
            file,
            arrow_csv.ReadOptions(column_names=names, block_size=16 << 20),
            arrow_csv.ParseOptions(
                delimiter=separator, invalid_row_handler=lambda row: "error" if row.text.strip(" \t;,") else "skip"
            ),
            arrow_csv.ConvertOptions(
                column_types={name: pyarrow.string() for name in names if column_key(name) in _TEXT},
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _layout(lines: list[str]) -> tuple[str, list[str], int]:
    """The separator, the column names, and how many lines come before the data."""
    for separator in _SEPARATORS:
        rows = {number: next(csv.reader([line], delimiter=separator), []) for number, line in enumerate(lines)}
        rows = {number: [cell.strip() for cell in row] for number, row in rows.items() if "".join(row).strip()}
        widths = Counter(len(row) for row in reversed(rows.values()))
        width = max(widths, key=widths.__getitem__, default=0)
        if width > 1:
            break
    known = (number for number, row in rows.items() if len(row) >= width and find_column(row, [*ID, *LABEL]))
    filled = (number for number, row in rows.items() if len(row) == width and sum(map(bool, row)) >= min(width, 2))
    first = next(known, next(filled, min(rows, default=None)))
    if first is None:
        return separator, [], 0
    if _is_header(rows[first], rows[max(rows)]):
        return separator, rows[first], first + 1
    return separator, [str(number) for number in range(len(rows[first]))], first


def _is_header(row: list[str], later: list[str]) -> bool:
    if find_column(row, [*ID, *LABEL]):
        return True
    if len(row) == 1 and later != row and not _NUMBER.fullmatch(later[0]):  # a bare list of class names
        return False
    cells = [cell for cell in row if cell]
    if len(cells) > 1 and cells == [str(number) for number in range(len(cells))]:  # a data frame's default
        return True
    return not any(is_image(cell) or _NUMBER.fullmatch(cell) for cell in cells)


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
        if _ROW_NUMBERS.fullmatch(column_key(name)) and values.dtype.kind != "f":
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
    if str(column.type) in ("string", "large_string") and len(column) and column_key(name) not in _TEXT:
        with suppress(pyarrow.ArrowInvalid):
            column = _parse_numbers(column)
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
    texts = compute.replace_substring(texts, ",", ".")
    if compute.all(compute.ends_with(texts, "%")).as_py():
        return compute.divide(compute.utf8_rtrim(texts, "% ").cast(pyarrow.float64()), 100)
    return texts.cast(pyarrow.float64())
