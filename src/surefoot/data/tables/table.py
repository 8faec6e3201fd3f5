"""A table of named columns, and the names that people give to the columns of ids, labels and groups."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from surefoot.core.errors import InputError, some


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# What columns are called, likeliest first, without case, spaces or punctuation.
ID = words("file filename filepath path imagepath imgpath image img imagename imageid imgid sampleid id")
IDS = (*ID, *words("ids files filenames paths"))  # as an array's name may be
LABEL = words(
    "truelabel truelabels trueclass groundtruth ytrue gt gtlabel truth actual actuallabel true label labels "
    "finelabel target targets class classid classindex classidx labelid labelids classname labelname category "
    "y ytest yval"
)
LABEL_LIST = (*LABEL, *words("tags findinglabels"))  # a column with all of an image's labels
PREDICTED = words(
    "predlabel predlabels predictedlabel predclass predictedclass ypred yhat "
    "predicted prediction predictions pred preds"
)
GROUP = words("group groups groupid patient patientid subject subjectid case caseid lesionid track trackid")

TEXT_COLUMNS = {*ID, *LABEL_LIST, *GROUP}  # never parsed as numbers, which would turn the id 007 into 7
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


def column_key(name: str) -> str:
    """Return the form in which column names are compared: without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """Return the column that has the first of the `wanted` keys, as it is spelt in `names`."""
    keyed = {column_key(name): name for name in names}
    return next((keyed[key] for key in wanted if key in keyed), None)


def require_column(names: Collection[str], wanted: Sequence[str], source: object) -> str:
    if found := find_column(names, wanted):
        return found
    usual = "label" if "label" in wanted else wanted[0]
    raise InputError(f"{source} has no {usual} column among {some(names, 10)}. Name one '{usual}'.")


@dataclass(frozen=True)
class NamedColumns:
    """A user's table. Each column is an array of numbers or text, and a column of lists has more dimensions.

    Messages count its rows from 1.
    """

    name: str
    columns: Mapping[str, Any]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, wanted: Sequence[str]) -> str | None:
        return find_column(self.columns, wanted)

    def require(self, wanted: Sequence[str]) -> str:
        return require_column(self.columns, wanted, self.name)

    def texts(self, column: str, rows: Sequence[int] | None = None) -> list[str]:
        """Return a column's cells as text, in all rows or in those given. An empty cell is an error."""
        cells = self.columns[column].tolist()
        texts = ["" if cell is None or cell != cell else str(cell).strip() for cell in cells]
        rows = range(len(texts)) if rows is None else rows
        for row in rows:
            if not texts[row]:
                raise InputError(f"{self.name}, row {row + 1}: {column} is empty. Fill it in or remove the row.")
        return [texts[row] for row in rows]

    def check_unique(self, column: str, texts: Sequence[str], otherwise: str = "") -> None:
        seen = set()
        for row, text in enumerate(texts):
            if text in seen:
                place = f"{self.name}, row {row + 1}"
                raise InputError(f"{place}: {column} {text} comes twice. List each image once{otherwise}.")
            seen.add(text)

    def optional_texts(self, wanted: Sequence[str], unique: bool = False) -> list[str] | None:
        """Return the first of the `wanted` columns as text, or None if the table has none of them."""
        column = self.find(wanted)
        if not column or self.columns[column].ndim != 1:
            return None
        texts = self.texts(column)
        if unique:
            self.check_unique(column, texts)
        return texts

    def numbers(self, column: str) -> NDArray[Any]:
        """Return a column of numbers. The error for any other column names the first cell at fault."""
        values = self.columns[column]
        if values.dtype.kind in "biuf":
            return values
        cells = values.ravel().tolist()
        row = next((row for row, cell in enumerate(cells) if not NUMBER.fullmatch(str(cell).strip())), 0)
        raise InputError(f"{self.name}, row {row + 1}: {column} is '{cells[row] or ''}'. It must be a number.")
