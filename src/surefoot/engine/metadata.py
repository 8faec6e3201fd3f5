"""Finding the columns that `--by` names, wherever they are kept, and turning them into a run's slices."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, some
from surefoot.core.exhibits import RoutineNote
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet
from surefoot.data.documents import read_json
from surefoot.data.files import Split, existing_path, find_entry
from surefoot.data.metadata import table_of_records, with_table_joined
from surefoot.data.registry import Request
from surefoot.data.slicing import Slicing, has_column
from surefoot.data.tables.files import as_array, frame_as_table, is_frame, read_table
from surefoot.data.tables.table import NamedColumns
from surefoot.engine.options import CommonSettings
from surefoot.tasks.annotated import coco


def with_metadata(images: ImageSet, source: Any, split: Split, settings: CommonSettings) -> ImageSet:
    """Add to the test or validation set the columns that its own files do not have.

    Args:
        images: The whole set, as it was opened.
        source: Where its labels came from. A column that is still missing is looked for there: in a metadata.csv, or
            among the fields of COCO's images.
        split: Which set it is, or "train" if the test set will be cut from it. The user's table may leave out "val".
        settings: They give the columns that are wanted, and the user's table for both sets or for each.
    """
    if tables := settings.metadata:
        table = _read(tables[-1 if split == "val" else 0])
        is_meant = split != "val" or len(tables) > 1
        # Row numbers would join the test set's rows to other images.
        joined = with_table_joined(images, table) if is_meant or images.ids[0] != "0" else None
        if joined is None and is_meant:
            raise InputError(
                f"{table.name} names none of the {len(images):,} images of {images.name}, such as {images.ids[0]}. "
                "Give it a column 'file' with those names or, where images have no names, a row for each in order."
            )
        images = joined or images
    if isinstance(source, str | PathLike) and not all(has_column(images, column) for column in settings.by):
        for table in _tables_beside(Path(source).expanduser(), split):
            images = with_table_joined(images, table) or images
    return images


def make_slicings(test: ImageSet, by: Sequence[str]) -> tuple[list[Slicing], list[str]]:
    """Return the slices of each column, with notes on how columns were read and on those that were ignored."""
    slicings = list({(each := Slicing.of(test, column)).column: each for column in by}.values())
    notes: list[str] = [
        RoutineNote(f"The column '{each.column}' was read as a quantity, and cut at its quartiles.")
        for each in slicings
        if each.edges
    ]
    if ignored := [name for name in test.metadata.unused if all(name != each.column for each in slicings)]:
        columns, were = ("column", "was") if len(ignored) == 1 else ("columns", "were")
        notes.append(f"The {columns} {some(ignored, 8)} {were} ignored. --by COLUMN gives the figures for each value.")
    return slicings, notes


def _read(source: Any) -> NamedColumns:
    name = "The metadata"
    if is_frame(source):
        return frame_as_table(source, name)
    if isinstance(source, Mapping):
        with as_input_error(f"{name} should have a list of values for each column"):
            columns = {str(key): as_array(values) for key, values in source.items()}
        if len({values.shape for values in columns.values()}) != 1 or any(each.ndim != 1 for each in columns.values()):
            raise InputError(f"{name} should have a list for each column, with one value for each image.")
        return NamedColumns(name, columns)
    if not isinstance(source, str | PathLike):
        raise InputError(f"{name} should be a file, a data frame or a dict of columns, not {type(source).__name__}.")
    path = existing_path(Path(source))
    return _coco_images(path) if path.suffix.lower() == ".json" else read_table(path)


def _tables_beside(path: Path, split: Split) -> Iterator[NamedColumns]:
    if path.is_dir() and (file := find_entry(path, "metadata.csv")):
        yield read_table(file)
    with suppress(InputError):  # The set is in another format, and the missing column is reported later.
        if file := coco.locate(Request(path, split)):
            yield _coco_images(file)


def _coco_images(file: Path) -> NamedColumns:
    content = read_json(file)
    with as_input_error(f"{file} is not a COCO file, which has a list of images"):
        return table_of_records(str(file), content["images"])
