"""The files of the images that annotations name."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from surefoot.core.errors import InputError, some
from surefoot.data.documents import read_lines
from surefoot.data.files import Split, files_in, find_entry, find_images, name_as_text, of_split, split_named_in


def find_files(names: Sequence[str], folders: Sequence[Path], source: object) -> tuple[Path, list[str]]:
    """One of the folders, and in it each image's file: by its path, or else by its name, with or without a suffix."""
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
