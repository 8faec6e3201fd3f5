"""The image and volume files below a folder, by the names of their cases."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.data.files import is_image, listing, name_as_text
from surefoot.tasks.segmentation.data.nifti import is_nifti

_CHANNEL = re.compile(r"_00\d\d$")  # nnU-Net keeps a file for each
_OTHER_VOLUMES = (".hdr", ".img", ".img.gz", ".nrrd", ".mha", ".mhd", ".mgz")


def is_case(name: str) -> bool:
    return is_image(name) or is_nifti(name)


def is_other_volume(name: str) -> bool:
    return name.lower().endswith(_OTHER_VOLUMES)


def is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def stem(name: str) -> str:
    return name_as_text(re.sub(r"(\.nii)?\.[^./]+$", "", name, flags=re.IGNORECASE))


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Each folder at any depth, with the names of its subfolders and its files. Links are followed, except back up.

    A caller may remove names from the list of subfolders, and those are then not entered.
    """
    folders, files = listing(folder)
    yield folder, folders, files
    above = (*above, folder.resolve(), *(() if above else folder.resolve().parents))
    for name in folders:
        if (folder / name).resolve() not in above:
            yield from walk(folder / name, above)


def files_below(folder: Path, wanted: Callable[[str], bool] = is_case) -> list[Path]:
    found = []
    for place, _, names in walk(folder):
        own = [place / name for name in names if wanted(name)]
        if not own and (other := next(filter(is_other_volume, names), None)):
            raise InputError(f"{place / other} is in a format that is not read. Convert the volumes to .nii.gz.")
        found += own
    return found


def by_case(files: Iterable[Path], root: Path) -> dict[str, Path]:
    """The files by their path below `root`, without its suffix."""
    cases: dict[str, Path] = {}
    for file in files:
        if (other := cases.setdefault(stem(file.relative_to(root).as_posix()), file)) != file:
            raise InputError(
                f"{other} and {file.name} differ only in their suffix, so they cannot be told apart. Remove one."
            )
    return cases


def with_channels(images: dict[str, Path]) -> dict[str, tuple[Path, ...]]:
    """nnU-Net's case_0000, case_0001, ... as one case, where every case has the same channels."""
    grouped = defaultdict(list)
    for name in sorted(images):
        grouped[_CHANNEL.sub("", name)].append(name)
    if all(names == [f"{case}_{number:04}" for number in range(len(names))] for case, names in grouped.items()):
        if len(counts := Counter(map(len, grouped.values()))) > 1:
            odd = next(names for names in grouped.values() if len(names) == counts.most_common()[-1][0])
            raise InputError(f"{images[odd[0]]} has {len(odd)} channel file(s), unlike other cases. Give all the same.")
        return {case: tuple(images[name] for name in names) for case, names in grouped.items()}
    return {name: (path,) for name, path in images.items()}
