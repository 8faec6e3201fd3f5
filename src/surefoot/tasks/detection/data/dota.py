"""DOTA's text files of oriented boxes, which are recognised only so that they can be refused by name."""

import re
from pathlib import Path
from typing import NoReturn

from surefoot.data.documents import read_lines
from surefoot.data.files import files_in, find_entry
from surefoot.data.registry import Request
from surefoot.tasks.detection.unsupported import oriented_error

_LINE = re.compile(r"(-?[\d.]+\s+){8}[^\W\d]\S*(\s+\d)?")  # four corners, the class's name, and whether it is difficult


def locate(request: Request) -> Path | None:
    """Return the folder of text files."""
    path = request.path
    if not path.is_dir():
        return None
    for folder in filter(None, (find_entry(path, "labelTxt", "annfiles", "labels"), path)):
        # Two lines about the image may come first.
        if any(_LINE.fullmatch(line) for file in files_in(folder, ".txt")[:20] for line in read_lines(file)[:3]):
            return folder
    return None


def read(request: Request, folder: Path) -> NoReturn:
    raise oriented_error(f"{folder} is in DOTA's format, which holds")
