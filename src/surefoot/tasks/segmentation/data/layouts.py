"""Where a set's images and masks lie: side by side or in one folder, or as VOC, Cityscapes and nnU-Net have them."""

from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.data.files import Split, listing, of_split, split_named_in
from surefoot.tasks.annotated.split_lists import find_list
from surefoot.tasks.segmentation.data.cases import by_case, files_below, is_array, is_case, stem, walk
from surefoot.tasks.segmentation.data.mask_files import has_affixes, mask_affixes
from surefoot.tasks.segmentation.data.mask_folders import (
    IMAGES,
    candidates_beside,
    holds_cases,
    only_truth,
    split_of,
    usual_names,
)
from surefoot.tasks.segmentation.data.names import MASK_TAG, same_named

MAP_LIST = "surefoot-maps.txt"  # marks a folder of maps that surefoot wrote

_DEEPEST = 3
_CITYSCAPES_TAGS = ("_labelIds", "_labelTrainIds")  # of the several files that it has for each image


@dataclass(frozen=True)
class Folders:
    images: Path
    candidates: tuple[Path, ...]  # each may hold the masks, and the likeliest comes first
    listed: Path | None = None  # a file of the cases that make up the split
    affixes: tuple[tuple[str, str], ...] = ()  # of the masks' names, where they lie among the images

    def masks(self) -> Path:
        """Their folder. It is an error if several hold different masks of the same images."""
        return only_truth(self.images, self.candidates)

    def image_files(self) -> dict[str, Path]:
        return by_case((file for file in files_below(self.images) if not has_affixes(file, self.affixes)), self.images)


def find_folders(path: Path, split: Split, masks: str = "") -> Folders | None:
    """`path` is the set's folder, that of its images, or one of VOC's lists. `masks` names the masks' folder."""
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
    """The masks below a folder, by case. `affixes` tell them from images, and `tag` from other kinds of mask."""
    files = files_below(folder) or files_below(folder, is_array)
    files = [file for file in files if has_affixes(file, affixes)] if affixes else files
    tag = tag or next((each for each in _CITYSCAPES_TAGS if any(each in file.name for file in files)), "")
    if files and not (files := [file for file in files if tag in file.name]):
        raise InputError(f"No mask in {folder} has '{tag}' in its name. Check task.mask_tag.")
    return by_case(files, folder)


def images_below(folder: Path) -> list[Path]:
    """Every picture and volume at any depth, except maps, and masks that have a usual name beside their images."""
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
    """The masks of a folder of images, or of a split inside one: images/val goes with masks/val."""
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
