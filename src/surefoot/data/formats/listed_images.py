"""Finding the files that a table lists by bare names, or by ids without a suffix."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.data.files import is_image, listing, name_as_text, split_named_in

_DEEPEST = 3  # levels of folders below the table, as in train/images/cat
_NOT_PICTURES = re.compile(r"mask|label|annot|segmentation|thumb", re.IGNORECASE)


def locate_listed(table: Path, names: Sequence[str]) -> list[str]:
    """Each name's path from the table's folder. A name that is found nowhere is left as it is, to be reported."""
    root = table.parent
    if all(is_image(name) for name in names) and any((root / name).exists() for name in names[:20]):
        return list(names)
    # A column of ids may have been read as numbers, which lost their leading zeros.
    are_numbers = all(name.isdecimal() and name == str(int(name)) for name in names)
    wanted = set(map(name_as_text, names))
    found: dict[str, list[str]] = defaultdict(list)
    for path in _images_below(root):
        endings = _endings(name_as_text(path))
        endings |= {str(int(each)) for each in endings if are_numbers and each.isdecimal()}
        for ending in endings & wanted:
            found[ending].append(path)
    if any(len(paths) > 1 for paths in found.values()):
        found = _in_one_folder(table, found)
    return [found[key][0] if found.get(key := name_as_text(name)) else name for name in names]


def _images_below(folder: Path, prefix: str = "", depth: int = 0) -> Iterator[str]:
    with suppress(PermissionError):
        folders, files = listing(folder)
        yield from (prefix + name for name in files if is_image(name))
        for name in folders if depth < _DEEPEST else ():
            yield from _images_below(folder / name, f"{prefix}{name}/", depth + 1)


def _endings(path: str) -> set[str]:
    """All that a table might call this file: its path from any folder above it, with or without its suffix."""
    parts = path.split("/")
    endings = {"/".join(parts[start:]) for start in range(len(parts))}
    return endings | {posixpath.splitext(ending)[0] for ending in endings}


def _in_one_folder(table: Path, found: dict[str, list[str]]) -> dict[str, list[str]]:
    """Of several folders with these names, the one that has them all, is of the table's split and holds no masks."""
    by_folder: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, paths in found.items():
        for path in paths:
            for depth in range(1, path.count("/") + 1):
                by_folder["/".join(path.split("/")[:depth])][name].append(path)
    split = split_named_in(table.stem)
    whole = [folder for folder, held in by_folder.items() if list(map(len, held.values())) == [1] * len(found)]
    whole = [folder for folder in whole if not _NOT_PICTURES.search(folder)] or whole
    whole = [folder for folder in whole if split and split_named_in(folder) == split] or whole
    if len({frozenset(paths[0] for paths in by_folder[folder].values()) for folder in whole}) == 1:
        return by_folder[whole[0]]
    name, paths = next((name, paths) for name, paths in found.items() if len(paths) > 1)
    raise InputError(
        f"{table} lists {name}, which could be any of {some(paths)}. "
        "Put the table into the folder that is meant, or list each image by its path from the table's folder."
    )
