"""Where a set's images and masks lie: folders side by side, PASCAL VOC, or nnU-Net's and the Decathlon's layout."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.data.files import Split, is_image, listing, name_as_text, of_split, split_named_in
from surefoot.tasks.annotated.split_lists import find_list
from surefoot.tasks.segmentation.data.nifti import is_nifti

_IMAGES = re.compile(r"(?:jpeg|png)?(?:images?|imgs?)|volumes|scans", re.IGNORECASE)
_MASK_WORDS = ("masks?", "labels?", "segmentationclass", "segmentations?", "segs?", "ann(?:otations?)?", "gt", "truth")
_MASK_TAG = re.compile(rf"[_.-](?:{'|'.join(_MASK_WORDS)})$|^(?:{'|'.join(_MASK_WORDS)})[_-]", re.IGNORECASE)
_OUTPUT_TAG = re.compile(r"[_.-](?:probs?|probabilities|logits|softmax|pred)$", re.IGNORECASE)
_CHANNEL = re.compile(r"_00\d\d$")  # nnU-Net keeps a file for each
_OTHER_VOLUMES = (".hdr", ".img", ".img.gz", ".nrrd", ".mha", ".mhd", ".mgz")
_DEEPEST = 3


@dataclass(frozen=True)
class Folders:
    images: Path
    masks: Path
    listed: Path | None = None  # a file of the cases that make up the split


def find_folders(path: Path, split: Split, masks: str = "") -> Folders | None:
    """`path` is the set's folder, that of its images, or one of VOC's lists. `masks` names the masks' folder."""
    if path.is_file():
        root = path.absolute().parent.parent.parent
        is_list = path.suffix.lower() == ".txt"
        found = _masks_beside(root / "JPEGImages", masks or _voc_masks(path.parent.name)) if is_list else None
        return found and Folders(found.images, found.masks, path)
    if not path.is_dir():
        return None
    # A folder with its own images and masks is a whole set, even if it is called scans and lies beside other masks.
    found = None if _sets_below(path, masks, 0) else _masks_beside(path.absolute(), masks)
    candidates = [found] if found else _sets_below(path, masks, _DEEPEST)
    if not candidates and masks and (path.absolute().parent / masks).is_dir():
        candidates = [Folders(path, path.absolute().parent / masks)]
    candidates = [inner for each in candidates for inner in _by_split(each)]
    if len(candidates) > 1:
        names = [_split_label(each.images, path) for each in candidates]
        chosen = of_split(path, names, split)
        if len(chosen) > 1:
            sets = some(each.images for each, name in zip(candidates, names, strict=True) if name in chosen)
            raise InputError(f"{path} holds several sets of images with masks: {sets}. Give one of them.")
        candidates = [candidates[names.index(chosen[0])]]
    return _with_list(candidates[0], split) if candidates else None


def cases_in(folder: Path, prefix: str = "") -> dict[str, Path]:
    """The images and volumes at any depth, by their relative path without its suffix."""
    folders, files = listing(folder)
    cases: dict[str, Path] = {}
    for name in filter(_is_case, files):
        if (other := cases.setdefault(prefix + stem(name), folder / name)).name != name:
            raise InputError(
                f"{other} and {name} differ only in their suffix, so they cannot be told apart. Remove one."
            )
    if not cases and (other_volume := next(filter(_is_other_volume, files), None)):
        raise InputError(f"{folder / other_volume} is in a format that is not read. Convert the volumes to .nii.gz.")
    for name in folders:
        if (folder / name).resolve() not in (folder.resolve(), *folder.resolve().parents):
            cases |= cases_in(folder / name, f"{prefix}{name_as_text(name)}/")
    return cases


def stem(name: str) -> str:
    return name_as_text(re.sub(r"(\.nii)?\.[^./]+$", "", name, flags=re.IGNORECASE))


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


def masks_for(cases: Iterable[str], folder: Path) -> dict[str, Path]:
    """The mask of each case that has one: a file of the same name, perhaps with a tag such as _mask."""
    masks = cases_in(folder)
    loose = defaultdict(list)
    for name, path in masks.items():
        loose[_untagged(name)].append(path)
    found = {
        case: [masks[case]] if case in masks else loose.get(_untagged(_OUTPUT_TAG.sub("", case)), []) for case in cases
    }
    for case, paths in found.items():
        if len(paths) > 1:
            raise InputError(f"{some(paths)} could each be the mask of {case}. Keep one, or give it the image's name.")
    return {case: paths[0] for case, paths in found.items() if paths}


def _untagged(name: str) -> str:
    folder, _, file = name.casefold().rpartition("/")
    return f"{folder}/{re.sub(r'[_.-](image|img)$|^(image|img|volume)[_-]', '', _MASK_TAG.sub('', file))}"


def _is_case(name: str) -> bool:
    return is_image(name) or is_nifti(name)


def _is_other_volume(name: str) -> bool:
    return name.lower().endswith(_OTHER_VOLUMES)


def _holds_cases(folder: Path, depth: int = _DEEPEST) -> bool:
    folders, files = listing(folder)
    holds = any(_is_case(name) or _is_other_volume(name) for name in files)
    return holds or (depth > 0 and any(_holds_cases(folder / name, depth - 1) for name in folders))


def _masks_beside(images: Path, masks: str) -> Folders | None:
    """The masks of a folder of images, or of a split inside one: images/val goes with masks/val."""
    for folder, inner in ((images, ""), (images.parent, images.name)):
        if not (word := _IMAGES.search(folder.name)) or not images.is_dir():
            continue
        before, after = map(re.escape, (folder.name[: word.start()], folder.name[word.end() :]))
        siblings = listing(folder.parent)[0]
        usual = [name for each in _MASK_WORDS for name in siblings if re.fullmatch(f"(?i){before}{each}{after}", name)]
        if folder.name == "JPEGImages":
            usual += [name for name in siblings if name == "SegmentationClassAug"]
        for name in [masks] if masks else usual:
            if (found := folder.parent / name / inner).is_dir() and _holds_cases(found):
                return Folders(images, found)
    return None


def _sets_below(folder: Path, masks: str, depth: int) -> list[Folders]:
    names = listing(folder)[0]
    found = [each for name in names if _IMAGES.search(name) and (each := _masks_beside(folder / name, masks))]
    if found or not depth:
        return found
    inner = names if len(names) <= 2 else [name for name in names if split_named_in(name) or name == "VOC2012"]
    return [each for name in inner for each in _sets_below(folder / name, masks, depth - 1)]


def _by_split(found: Folders) -> list[Folders]:
    names = [name for name in listing(found.images)[0] if split_named_in(name) and (found.masks / name).is_dir()]
    return [Folders(found.images / name, found.masks / name) for name in names] or [found]


def _split_label(images: Path, root: Path) -> str:
    return re.sub("Tr$", " train", re.sub("Ts$", " test", str(images.absolute().relative_to(root.absolute()))))


def _voc_masks(lists: str) -> str:
    return lists.replace("Segmentation", "SegmentationClass") if lists.startswith("Segmentation") else ""


def _with_list(found: Folders, split: Split) -> Folders:
    kind = found.masks.name.replace("Class", "")
    masks = {stem(name) for name in listing(found.masks)[1]}
    return Folders(found.images, found.masks, find_list(found.images.parent, kind, split, masks))
