"""Telling masks from images by their content, where their folders' names do not."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from surefoot.core.errors import InputError
from surefoot.tasks.segmentation.data.cases import is_case, stem, walk
from surefoot.tasks.segmentation.data.masks import MaskFile
from surefoot.tasks.segmentation.data.names import MASK_TAG, affix_joins, token_boundaries

_MOST_VALUES = 64  # in one mask; a photograph has more
_SAMPLED_NAMES, _SAMPLED_FILES = 200, 3


def are_masks(files: Sequence[Path]) -> bool:
    """Whether a few of these files, from first to last, each hold only a few whole numbers or colours."""
    try:
        values = (MaskFile(file).values() for file in _spread(files))
        return bool(files) and all(len(np.unique(each)) <= min(_MOST_VALUES, each.size / 4) for each in values)
    except InputError:
        return False


def mark_the_same(first: Sequence[Path], second: Sequence[Path]) -> bool:
    """Whether two lists of masks divide their images into the same regions, whatever values they give them."""
    pairs = set()
    for ours, theirs in zip(_spread(first, 12), _spread(second, 12), strict=True):
        one, other = (MaskFile(file).values().astype(np.int64) for file in (ours, theirs))
        if one.shape != other.shape:
            return False
        pairs |= {divmod(code, 1 << 32) for code in np.unique((one << 32) + other + (1 << 31)).tolist()}
    return len(pairs) == len({value for value, _ in pairs}) == len({value for _, value in pairs})


def mask_affixes(folder: Path) -> list[tuple[str, str]]:
    """The prefixes or suffixes of the masks that lie among a folder's images. It is empty if there are none.

    Such an affix is shared by a good part of the files, those files look like masks, and their names join the others'.
    """
    files: list[Path] = []
    for place, _, names in walk(folder):
        files += [place / name for name in names if is_case(name)]
        if len(files) >= _SAMPLED_NAMES:
            break
    uses = Counter(affixes for file in files for affixes in _affixes_of(file.name))
    families: dict[tuple[Path, ...], tuple[str, str]] = {}
    for affixes in sorted((each for each, count in uses.items() if 0.2 <= count / len(files) <= 0.8), key=_preference):
        families.setdefault(tuple(file for file in files if has_affixes(file, [affixes])), affixes)
    tagged = {members: affixes for members, affixes in families.items() if _is_usual_tag(affixes)}
    for candidates in (tagged, families):
        found = [affixes for members, affixes in candidates.items() if are_masks(members)]
        masks = {_case(file, folder): file for file in files if has_affixes(file, found)}
        if masks and affix_joins([_case(file, folder) for file in files if not has_affixes(file, found)], masks):
            return found
    return []


def has_affixes(file: Path, affixes: Iterable[tuple[str, str]]) -> bool:
    """Whether the file's name, in lower case and with its own suffix, has any of these pairs."""
    name = file.name.casefold()
    return any(name.startswith(prefix) and name.endswith(suffix) for prefix, suffix in affixes)


def _affixes_of(name: str) -> list[tuple[str, str]]:
    """Those that could mark a kind of file. One that starts or ends in a number marks a case."""
    name = name.casefold()
    inside = token_boundaries(name)[1:-1]
    prefixes = [(name[:at], "") for at in inside if not name[0].isdecimal() and not name[at - 1].isdecimal()]
    return prefixes + [("", name[at:]) for at in inside if not name[at].isdecimal()]


def _is_usual_tag(affixes: tuple[str, str]) -> bool:
    return MASK_TAG.search(f"{affixes[0]}0{stem(affixes[1])}") is not None


def _preference(affixes: tuple[str, str]) -> tuple[bool, int]:
    """Of those that pick the same files, a usual tag comes first, and then the shortest, which assumes the least."""
    return not _is_usual_tag(affixes), len("".join(affixes))


def _case(file: Path, folder: Path) -> str:
    return stem(file.relative_to(folder).as_posix())


def _spread(files: Sequence[Path], most: int = _SAMPLED_FILES) -> list[Path]:
    return [files[at] for at in np.unique(np.linspace(0, len(files) - 1, min(most, len(files))).astype(int))]
