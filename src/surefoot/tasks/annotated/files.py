"""Finding the images that annotations name, and PASCAL VOC's lists of the images in each split."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from surefoot.core.errors import InputError, some
from surefoot.data.documents import read_lines
from surefoot.data.files import (
    IMAGE_SUFFIXES,
    Split,
    files_in,
    find_entry,
    find_images,
    is_image,
    name_as_text,
    of_split,
    split_named_in,
)


def find_files(names: Sequence[str], folders: Sequence[Path], source: object) -> tuple[Path, list[str]]:
    """Find the first folder that holds all the named images, and return it with each image's path inside it.

    An image is found by its path, or else by its name, with or without a suffix. `source` names the annotations.
    """
    fewest, places = list(names), [folder for folder in folders if folder.is_dir()]
    for folder in places:
        if all((folder / name).is_file() for name in names):
            return folder, list(names)
        known = defaultdict(list)
        for file in find_images(folder):
            path = PurePosixPath(name_as_text(file))
            for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                known[key].append(file)
        matches = [known.get(name) or known.get(PurePosixPath(name).name, []) for name in map(name_as_text, names)]
        if not (missing := [name for name, found in zip(names, matches, strict=True) if len(found) != 1]):
            return folder, [found[0] for found in matches]
        fewest = min(fewest, missing, key=len)
    raise InputError(
        f"{source} annotates images that are missing from {some(places or folders, 3)}, or are there twice: "
        f"{some(fewest)}. Put each there once."
    )


def find_file(name: str, folders: Sequence[Path]) -> Path | None:
    """Find one image by its path, with or without a suffix, if it is there. No folder is searched or listed."""
    suffixes = [""] if is_image(name) else [case(each) for each in IMAGE_SUFFIXES for case in (str.lower, str.upper)]
    names = dict.fromkeys([name, PurePosixPath(name).name])
    files = (folder / (each + suffix) for folder in folders for each in names for suffix in suffixes)
    return next(filter(os.path.isfile, files), None)  # unlike `Path.is_file`, this raises for no name


def find_list(root: Path, kind: str, split: Split, annotated: Collection[str]) -> Path | None:
    """Find the split's list in ImageSets/KIND. A test list counts only if it is annotated, which VOC's own is not."""
    if not (sets := find_entry(root, "ImageSets")) or not (folder := find_entry(sets, kind)):
        return None
    files = files_in(folder, ".txt")
    names = [
        file.name
        for file in files
        if "_" not in file.name
        or folder / file.name.rpartition("_")[2] not in files  # cat_val.txt lists only one class
        if split_named_in(file.name) != "test" or any(_name(line, annotated) for line in read_lines(file)[:1])
    ]
    if len(names) != 1 and not any(map(split_named_in, names)):
        return None
    return folder / min(of_split(folder, names, split), key=len)


def listed_in(file: Path, known: Collection[str], folder: Path) -> list[str]:
    """Read the names in a list, each once. All must be among `known`, the names of the files in `folder`."""
    names = {line: _name(line, known) for line in read_lines(file)}
    if missing := [line for line, name in names.items() if not name]:
        raise InputError(f"{file} lists {some(missing)}, which {folder} lacks. Add or unlist them.")
    if not names:
        raise InputError(f"{file} lists no images. Give a set that has some.")
    return list(dict.fromkeys(names.values()))


def _name(line: str, known: Collection[str]) -> str:
    """Return the known name that a line gives, or "". The line starts with a name or a path, and more may follow."""
    paths = [PurePosixPath(name_as_text(text).replace("\\", "/")) for text in (line, line.split()[0])]
    return next((name for path in paths for name in (str(path), path.name, path.stem) if name in known), "")
