"""Finding a set's images and masks: in folders side by side, in one folder, or as VOC, Cityscapes and nnU-Net do.

Where the names of folders and files do not tell masks from images, a few files' content does.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from surefoot.core.errors import InputError, some
from surefoot.data.files import Split, listing, of_split, split_named_in
from surefoot.tasks.annotated.files import find_list
from surefoot.tasks.map_folder import MAP_LIST
from surefoot.tasks.segmentation.data.masks import MaskFile
from surefoot.tasks.segmentation.data.names import (
    MASK_TAG,
    MASK_WORDS,
    SeveralTruths,
    affix_joins,
    by_case,
    files_below,
    is_array,
    is_case,
    is_other_volume,
    same_named,
    stem,
    token_boundaries,
    walk,
    with_channels,
)

_DEEPEST = 3
_CITYSCAPES_TAGS = ("_labelIds", "_labelTrainIds")  # Cityscapes has several kinds of mask; these hold the classes

IMAGES = re.compile(r"(?:jpeg|png)?(?:images?|imgs?)|volumes|scans|originals?|inputs?", re.IGNORECASE)

_MASK_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(MASK_WORDS)})(?![a-z])", re.IGNORECASE)
_SPLIT = "[ _-]?(?:train(?:ing)?|test(?:ing)?|val(?:id|idation)?|tr|ts|dir)[ _-]?"
_ONLY_IMAGES = re.compile(f"(?:{_SPLIT})?(?:{IMAGES.pattern})(?:{_SPLIT})?", re.IGNORECASE)
_OUTPUTS = re.compile(r"pred|^out|result|prob|logit", re.IGNORECASE)
_OWN_NAMES = {"jpegimages": ("segmentationclassaug",), "leftimg8bit": ("gtfine", "gtcoarse")}  # VOC's and Cityscapes'

_MOST_VALUES = 64  # in one mask; a photograph has more
_SAMPLED_NAMES, _SAMPLED_FILES = 200, 3


@dataclass(frozen=True)
class Folders:
    """Where one set's images and masks lie."""

    images: Path
    candidates: tuple[Path, ...]  # the folders that may hold the masks, the likeliest first
    listed: Path | None = None  # a file of the cases that make up the split
    affixes: tuple[
        tuple[str, str], ...
    ] = ()  # (prefix, suffix) pairs that mark the masks, if they lie among the images

    def masks(self) -> Path:
        """Return the masks' folder. It is an error if several hold different masks of the same images."""
        return only_truth(self.images, self.candidates)

    def image_files(self) -> dict[str, Path]:
        """Return the images' files, by case."""
        return by_case((file for file in files_below(self.images) if not has_affixes(file, self.affixes)), self.images)


def find_folders(path: Path, split: Split, masks: str = "") -> Folders | None:
    """Find a set's images and masks, or return None if the path holds no such set.

    Args:
        path: The set's folder, the folder of its images, or one of VOC's lists.
        split: The split to take, if there are several.
        masks: The name of the masks' folder, or "" to find it.
    """
    if path.is_file():
        root = path.absolute().parent.parent.parent
        is_list = path.suffix.lower() == ".txt"
        found = _masks_beside(root / "JPEGImages", masks or _voc_masks(path.parent.name)) if is_list else None
        return found and replace(found, listed=path)
    if not path.is_dir():
        return None
    # A folder with its own images and masks is a whole set, even if it is called scans and lies beside other masks.
    found = None if _sets_below(path, masks, 0) else _masks_beside(path.absolute(), masks)
    sets = [found] if found else _sets_below(path, masks, _DEEPEST)
    if not sets and masks and (path.absolute().parent / masks).is_dir():
        sets = [Folders(path, (path.absolute().parent / masks,))]
    if not sets and not masks and (affixes := mask_affixes(path)):
        sets = [Folders(path, (path,), affixes=tuple(affixes))]
    sets = [inner for each in sets for inner in _by_split(each)]
    if len(sets) > 1:
        names = [_split_label(each.images, path) for each in sets]
        chosen = of_split(path, names, split)
        if len(chosen) > 1:
            several = some(each.images for each, name in zip(sets, names, strict=True) if name in chosen)
            raise InputError(f"{path} holds several sets of images with masks: {several}. Give one of them.")
        sets = [sets[names.index(chosen[0])]]
    return _with_list(sets[0], split) if sets else None


def mask_files(folder: Path, affixes: tuple[tuple[str, str], ...] = (), tag: str = "") -> dict[str, Path]:
    """List the masks below a folder, by case. `affixes` tell them from images, and `tag` from other kinds of mask."""
    files = files_below(folder) or files_below(folder, is_array)
    files = [file for file in files if has_affixes(file, affixes)] if affixes else files
    tag = tag or next((each for each in _CITYSCAPES_TAGS if any(each in file.name for file in files)), "")
    if files and not (files := [file for file in files if tag in file.name]):
        raise InputError(f"No mask in {folder} has '{tag}' in its name. Check task.mask_tag.")
    return by_case(files, folder)


def images_below(folder: Path) -> list[Path]:
    """List the pictures and volumes at any depth, except surefoot's own maps and masks that have a usual name."""
    found = []
    for place, folders, names in walk(folder):
        masks = {name for each in folders for name in usual_names(each)}
        masks |= {"segmentationobject"} if "segmentationclass" in masks else set()
        folders[:] = [
            each for each in folders if each.casefold() not in masks and not (place / each / MAP_LIST).exists()
        ]
        files = [place / name for name in names if is_case(name)]
        tagged = {stem(file.name): file for file in files if MASK_TAG.search(stem(file.name))}
        own_masks = set(
            same_named([stem(file.name) for file in files if stem(file.name) not in tagged], tagged).values()
        )
        found += [file for file in files if file not in own_masks]
    return found


def _masks_beside(images: Path, masks: str) -> Folders | None:
    """Find the masks of a folder of images, or of a split inside one: images/val goes with masks/val."""
    for folder, inner in ((images, ""), (images.parent, images.name)):
        if not images.is_dir() or not folder.name or (inner and not IMAGES.search(folder.name)):
            continue
        if not masks:
            found = candidates_beside(folder, inner)
        elif IMAGES.search(folder.name) or masks.casefold() in usual_names(folder.name):
            found = list(filter(holds_cases, [folder.parent / masks / inner]))
        else:
            found = []
        if found:
            return Folders(images, tuple(found))
    return None


def _sets_below(folder: Path, masks: str, depth: int) -> list[Folders]:
    names = listing(folder)[0]
    keys = {name.casefold() for name in names}
    of_images = [name for name in names if IMAGES.search(name) or not keys.isdisjoint(usual_names(name))]
    found = [each for name in of_images if (each := _masks_beside(folder / name, masks))]
    if found or not depth:
        return found
    inner = names if len(names) <= 2 else [name for name in names if split_named_in(name) or name == "VOC2012"]
    return [each for name in inner for each in _sets_below(folder / name, masks, depth - 1)]


def _by_split(found: Folders) -> list[Folders]:
    # Cityscapes publishes placeholders for the masks of its test split.
    hidden = "test" if found.images.name == "leftImg8bit" and (found.images / "val").is_dir() else None
    splits = [
        replace(found, images=found.images / name, candidates=candidates)
        for name in listing(found.images)[0]
        if split_named_in(name) and name != hidden
        if (candidates := tuple(each / name for each in found.candidates if (each / name).is_dir()))
    ]
    return splits or [found]


def _split_label(images: Path, root: Path) -> str:
    path = str(images.absolute().relative_to(root.absolute()))
    return path if split_named_in(path) else f"{path} {split_of(path) or ''}"


def _voc_masks(lists: str) -> str:
    return lists.replace("Segmentation", "SegmentationClass") if lists.startswith("Segmentation") else ""


def _with_list(found: Folders, split: Split) -> Folders:
    masks = found.candidates[0]
    names = {stem(name) for name in listing(masks)[1]}
    return replace(found, listed=find_list(found.images.parent, masks.name.replace("Class", ""), split, names))


def usual_names(images: str) -> list[str]:
    """List the usual names, in lower case, for the masks beside a folder of this name: "masks" for "images", say."""
    name = images.casefold()
    found = [name + separator + each for each in MASK_WORDS for separator in ("", "_", "-")]
    if word := IMAGES.search(name):
        found = [name[: word.start()] + each + name[word.end() :] for each in MASK_WORDS] + found
    return [*found, *_OWN_NAMES.get(name, ())]


def candidates_beside(folder: Path, inner: str) -> list[Path]:
    """List the folders that may hold the masks of `folder / inner`: first by usual names, and then by content."""
    siblings = {name.casefold(): name for name in listing(folder.parent)[0]}
    usual = [folder.parent / siblings[name] / inner for name in usual_names(folder.name) if name in siblings]
    usual = [each for each in usual if holds_cases(each)]
    if not _ONLY_IMAGES.fullmatch(folder.name) or (inner and not split_named_in(inner)):
        return usual  # any other name may be a project's, whose neighbours are other projects
    if usual and "segmentationclass" in siblings:  # VOC's other folders hold instances, or more of the same masks
        return usual[:1]
    taken = {name for sibling in siblings for name in usual_names(sibling)}
    others = [
        folder.parent / name / inner
        for key, name in siblings.items()
        if key not in taken and _may_hold_masks(name, folder.name)
    ]
    return usual + [each for each in others if are_masks(list(_first_masks(folder / inner, each).values()))]


def only_truth(images: Path, candidates: Sequence[Path]) -> Path:
    """Return the first candidate. If another holds different masks of the same images, ask the user to choose."""
    if len(candidates) == 1:
        return candidates[0]
    masks = {folder: found for folder in candidates if (found := _first_masks(images, folder))}
    if not masks or (candidates[0] not in masks and not any(_MASK_WORD.search(each.name) for each in masks)):
        return candidates[0]
    first, *others = masks
    for other in others:
        shared = sorted(masks[first].keys() & masks[other].keys())
        if not mark_the_same(*([masks[folder][case] for case in shared] for folder in (first, other))):
            names = sorted(_own_part(folder, images) for folder in masks)
            raise SeveralTruths(
                f"{images} has different masks in several folders: {some(names)}. "
                f"Say which is the truth, as in --set task.masks={names[0]}."
            )
    return first


def holds_cases(folder: Path) -> bool:
    """Say whether a folder holds pictures, volumes or arrays, at any depth."""
    kinds = is_case, is_other_volume, is_array
    return folder.is_dir() and any(kind(name) for _, _, names in walk(folder) for name in names for kind in kinds)


def split_of(folder: str) -> str | None:
    """Return the split that a folder is named for. nnU-Net's endings Tr and Ts count too."""
    return split_named_in(re.sub("Tr$", " train", re.sub("Ts$", " test", folder)))


def _may_hold_masks(name: str, images: str) -> bool:
    holds_images = IMAGES.search(name) and not _MASK_WORD.search(name)
    return not (holds_images or _OUTPUTS.search(name)) and split_of(name) == split_of(images)


def _first_masks(images: Path, masks: Path) -> dict[str, Path]:
    """Find the masks of the first folder of images only, so that a large unrelated folder costs one listing."""
    with suppress(InputError, OSError, StopIteration):
        place, names = next((place, names) for place, _, names in walk(images) if any(map(is_case, names)))
        folder = masks / place.relative_to(images)
        files = {stem(name): folder / name for name in listing(folder)[1] if is_case(name)}
        cases = {stem(name): place / name for name in names if is_case(name)}
        return next(iter(affix_joins(cases, files) or affix_joins(with_channels(cases), files)), {})
    return {}


def _own_part(masks: Path, images: Path) -> str:
    """Return what `task.masks` calls a folder: the first part of its path that differs from that of the images."""
    return next(part for part, other in zip(masks.parts, images.parts, strict=True) if part != other)


def are_masks(files: Sequence[Path]) -> bool:
    """Say whether a sample of these files each hold only a few whole numbers or colours."""
    try:
        values = (MaskFile(file).values() for file in _evenly_spaced(files))
        return bool(files) and all(len(np.unique(each)) <= min(_MOST_VALUES, each.size / 4) for each in values)
    except InputError:
        return False


def mark_the_same(first: Sequence[Path], second: Sequence[Path]) -> bool:
    """Say whether two lists of masks divide their images into the same regions, whatever values they give them."""
    pairs = set()
    for ours, theirs in zip(_evenly_spaced(first, 12), _evenly_spaced(second, 12), strict=True):
        one, other = (MaskFile(file).values().astype(np.int64) for file in (ours, theirs))
        if one.shape != other.shape:
            return False
        pairs |= {divmod(code, 1 << 32) for code in np.unique((one << 32) + other + (1 << 31)).tolist()}
    return len(pairs) == len({value for value, _ in pairs}) == len({value for _, value in pairs})


def mask_affixes(folder: Path) -> list[tuple[str, str]]:
    """Find the prefixes or suffixes that mark the masks among a folder's images. The list is empty if there are none.

    An affix counts if a good part of the files have it, they look like masks, and their names match the others'.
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
    """Say whether the file's full name, in lower case, has any of these (prefix, suffix) pairs."""
    name = file.name.casefold()
    return any(name.startswith(prefix) and name.endswith(suffix) for prefix, suffix in affixes)


def _affixes_of(name: str) -> list[tuple[str, str]]:
    """List the affixes of a name that could mark a kind of file. One that starts or ends in a number marks a case."""
    name = name.casefold()
    inside = token_boundaries(name)[1:-1]
    prefixes = [(name[:at], "") for at in inside if not name[0].isdecimal() and not name[at - 1].isdecimal()]
    return prefixes + [("", name[at:]) for at in inside if not name[at].isdecimal()]


def _is_usual_tag(affixes: tuple[str, str]) -> bool:
    return MASK_TAG.search(f"{affixes[0]}0{stem(affixes[1])}") is not None


def _preference(affixes: tuple[str, str]) -> tuple[bool, int]:
    """Rank affixes that select the same files: a usual tag first, and then the shortest, which assumes the least."""
    return not _is_usual_tag(affixes), len("".join(affixes))


def _case(file: Path, folder: Path) -> str:
    return stem(file.relative_to(folder).as_posix())


def _evenly_spaced(files: Sequence[Path], most: int = _SAMPLED_FILES) -> list[Path]:
    return [files[at] for at in np.unique(np.linspace(0, len(files) - 1, min(most, len(files))).astype(int))]
