"""Which of the folders beside a folder of images hold its masks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.data.files import listing, split_named_in
from surefoot.tasks.segmentation.data.cases import is_array, is_case, is_other_volume, stem, walk, with_channels
from surefoot.tasks.segmentation.data.mask_files import are_masks, mark_the_same
from surefoot.tasks.segmentation.data.names import MASK_WORDS, SeveralTruths, affix_joins

IMAGES = re.compile(r"(?:jpeg|png)?(?:images?|imgs?)|volumes|scans|originals?|inputs?", re.IGNORECASE)

_MASK_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(MASK_WORDS)})(?![a-z])", re.IGNORECASE)
_SPLIT = "[ _-]?(?:train(?:ing)?|test(?:ing)?|val(?:id|idation)?|tr|ts|dir)[ _-]?"
_ONLY_IMAGES = re.compile(f"(?:{_SPLIT})?(?:{IMAGES.pattern})(?:{_SPLIT})?", re.IGNORECASE)
_OUTPUTS = re.compile(r"pred|^out|result|prob|logit", re.IGNORECASE)
_OWN_NAMES = {"jpegimages": ("segmentationclassaug",), "leftimg8bit": ("gtfine", "gtcoarse")}  # VOC's and Cityscapes'


def usual_names(images: str) -> list[str]:
    """What the masks beside a folder of this name are usually called, in lower case: masks for images, and so on."""
    name = images.casefold()
    found = [name + separator + each for each in MASK_WORDS for separator in ("", "_", "-")]
    if word := IMAGES.search(name):
        found = [name[: word.start()] + each + name[word.end() :] for each in MASK_WORDS] + found
    return [*found, *_OWN_NAMES.get(name, ())]


def candidates_beside(folder: Path, inner: str) -> list[Path]:
    """The folders that may hold the masks of `folder / inner`: those of a usual name, and then any others that fit."""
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
    """The first of the folders, unless another holds different masks of the same images, and the user has to choose."""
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
    """Whether there are pictures, volumes or arrays in it, at any depth."""
    kinds = is_case, is_other_volume, is_array
    return folder.is_dir() and any(kind(name) for _, _, names in walk(folder) for name in names for kind in kinds)


def split_of(folder: str) -> str | None:
    """The split that a folder is named for, also in nnU-Net's way."""
    return split_named_in(re.sub("Tr$", " train", re.sub("Ts$", " test", folder)))


def _may_hold_masks(name: str, images: str) -> bool:
    holds_images = IMAGES.search(name) and not _MASK_WORD.search(name)
    return not (holds_images or _OUTPUTS.search(name)) and split_of(name) == split_of(images)


def _first_masks(images: Path, masks: Path) -> dict[str, Path]:
    """The masks of the first images that lie together, by case. A large folder of something else costs one listing."""
    with suppress(InputError, OSError, StopIteration):
        place, names = next((place, names) for place, _, names in walk(images) if any(map(is_case, names)))
        folder = masks / place.relative_to(images)
        files = {stem(name): folder / name for name in listing(folder)[1] if is_case(name)}
        cases = {stem(name): place / name for name in names if is_case(name)}
        return next(iter(affix_joins(cases, files) or affix_joins(with_channels(cases), files)), {})
    return {}


def _own_part(masks: Path, images: Path) -> str:
    """What `task.masks` calls a folder: the first part of its path that differs from that of the images."""
    return next(part for part, other in zip(masks.parts, images.parts, strict=True) if part != other)
