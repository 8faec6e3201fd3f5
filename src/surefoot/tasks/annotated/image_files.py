"""The files of the images that annotations name."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from surefoot.core.errors import InputError, some
from surefoot.data.files import find_images, name_as_text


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
