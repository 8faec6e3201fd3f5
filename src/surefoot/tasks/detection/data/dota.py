"""DOTA's oriented boxes: a text file for each image, with a line of four corners, a class and a difficulty each."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import InputError
from surefoot.data.classes import name_key
from surefoot.data.documents import read_lines
from surefoot.data.files import files_in, find_entry, name_as_text
from surefoot.data.registry import Request
from surefoot.tasks.detection.boxes import DIFFICULT, Objects, as_table
from surefoot.tasks.detection.data.annotations import Annotations
from surefoot.tasks.detection.shapes import OrientedBoxes

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_LINE = re.compile(rf"((?:{_NUMBER}[\s,]+){{8}})([^\W\d].*?)(?:[\s,]+({_NUMBER}))?")
_HEADER = ("imagesource", "gsd", "acquisition")  # lines about the image, which may come first


class Line(NamedTuple):
    corners: list[float]
    name: str
    last: float | None  # how difficult the object is, or a detection's score


def locate(request: Request) -> Path | None:
    """Return the folder of text files."""
    path = request.path
    if not path.is_dir():
        return None
    for folder in filter(None, (find_entry(path, "labelTxt", "annfiles", "labels"), path)):
        if any(_LINE.fullmatch(line) for file in files_in(folder, ".txt")[:20] for line in read_lines(file)[:4]):
            return folder
    return None


def read(request: Request, folder: Path) -> Annotations:
    parsed = {name_as_text(file.stem): read_file(file) for file in label_files(folder)}
    spellings = {name_key(line.name): line.name for lines in parsed.values() for line in lines}
    numbers = {name: number for number, name in enumerate(sorted(spellings))}
    objects = []
    for lines in parsed.values():
        bounds = OrientedBoxes.of([line.corners for line in lines]).bounds
        rest = np.reshape([(numbers[name_key(line.name)], DIFFICULT * bool(line.last)) for line in lines], (-1, 2))
        objects.append(Objects(as_table(np.hstack([bounds, rest])), (0, 0)))
    homes = [find_entry(folder.absolute().parent, "images"), folder]
    return Annotations(
        tuple(spellings[name] for name in numbers),
        list(parsed),
        objects,
        list(filter(None, homes)),
        polygons=[[[line.corners] for line in lines] for lines in parsed.values()],
        oriented=True,
    )


def label_files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, ".txt") if file.name.lower() != "classes.txt"]


def read_file(file: Path) -> list[Line]:
    lines = []
    for text in read_lines(file):
        if found := _LINE.fullmatch(text):
            corners = list(map(float, found[1].replace(",", " ").split()))
            lines.append(Line(corners, found[2], float(found[3]) if found[3] else None))
        elif not text.lower().startswith(_HEADER):
            raise InputError(f"{file}: a line should be 'x1 y1 x2 y2 x3 y3 x4 y4 class', and one more number at most.")
    return lines
