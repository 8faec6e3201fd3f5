"""PASCAL VOC's lists under ImageSets, each of which names the images of a split."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from surefoot.core.errors import InputError, some
from surefoot.data.documents import read_lines
from surefoot.data.files import Split, files_in, find_entry, name_as_text, of_split, split_named_in


def find_list(root: Path, kind: str, split: Split, annotated: Collection[str]) -> Path | None:
    """The split's list in ImageSets/KIND. A test list counts only if it is annotated, which VOC's own is not."""
    if not (sets := find_entry(root, "ImageSets")) or not (folder := find_entry(sets, kind)):
        return None
    files = files_in(folder, ".txt")
    names = [
        file.name
        for file in files
        if "_" not in file.name or folder / file.name.rpartition("_")[2] not in files  # as cat_val.txt is one class's
        if split_named_in(file.name) != "test" or any(_name(line, annotated) for line in read_lines(file)[:1])
    ]
    if len(names) != 1 and not any(map(split_named_in, names)):
        return None
    return folder / min(of_split(folder, names, split), key=len)


def listed_in(file: Path, known: Collection[str], folder: Path) -> list[str]:
    """The names that the file lists, each once. All must be `known`, as those of the files in `folder`."""
    names = {line: _name(line, known) for line in read_lines(file)}
    if missing := [line for line, name in names.items() if not name]:
        raise InputError(f"{file} lists {some(missing)}, which {folder} lacks. Add or unlist them.")
    if not names:
        raise InputError(f"{file} lists no images. Give a set that has some.")
    return list(dict.fromkeys(names.values()))


def _name(line: str, known: Collection[str]) -> str:
    """A line is a name or a path. A class's flag or a mask's path may follow it."""
    paths = [PurePosixPath(name_as_text(text).replace("\\", "/")) for text in (line, line.split()[0])]
    return next((name for path in paths for name in (str(path), path.name, path.stem) if name in known), "")
