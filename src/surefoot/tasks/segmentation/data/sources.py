"""From whatever a user calls their data to images with masks."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.checking import checks_are_deferred
from surefoot.data.decode import read_image, upright_size
from surefoot.data.files import Split, existing_path, name_as_text
from surefoot.data.image_sets import set_of_files
from surefoot.data.sources import open_images
from surefoot.data.threads import in_threads
from surefoot.tasks.annotated.coco import locate
from surefoot.tasks.annotated.split_lists import listed_in
from surefoot.tasks.segmentation.data import coco
from surefoot.tasks.segmentation.data.cases import by_case, files_below, stem, with_channels
from surefoot.tasks.segmentation.data.dataset import DatasetMask, yields_masks
from surefoot.tasks.segmentation.data.layouts import Folders, find_folders, images_below, mask_files
from surefoot.tasks.segmentation.data.legend import Legend, legend_of_files
from surefoot.tasks.segmentation.data.masks import MaskFile, with_masks
from surefoot.tasks.segmentation.data.names import affix_joins, masks_for, same_named
from surefoot.tasks.segmentation.data.nifti import check_same_grid, is_nifti, read_volume

Cases = Mapping[str, tuple[Path, ...]]  # each case's file, or its files if there is one a channel


def holds_masks(source: Any) -> bool:
    if not isinstance(source, str | PathLike):
        return yields_masks(source)
    path = Path(source).expanduser()
    try:
        return find_folders(path, "test") is not None or coco.has_segmentations(locate(path, "test"))
    except InputError:  # about which of several sets to take
        return True


def open_labelled(source: Any, split: Split, masks: str, tag: str = "") -> ImageSet:
    if not isinstance(source, str | PathLike):
        images = open_unlabelled(source, split)
        return with_masks(images, [DatasetMask(source, position) for position in range(len(images))], Legend())[0]
    path = existing_path(source)
    if folders := find_folders(path, split, masks):
        return _paired(path, folders, tag)
    if not masks and (annotations := locate(path, split)):
        images, files, sizes = coco.read(path, annotations)
        in_threads(lambda entry: _check_fit([entry[0]], annotations, entry[1]), list(zip(files, sizes, strict=True)))
        return images
    raise InputError(
        f"{path} holds no images with masks{f' in {masks}' * bool(masks)}. Give a folder with images/ and masks/ in "
        "it (name another folder of masks with --set task.masks=NAME), or a VOC, COCO or nnU-Net folder."
    )


def open_unlabelled(source: Any, split: Split) -> ImageSet:
    """Where there are masks too, they must not be taken for images."""
    if isinstance(source, str | PathLike):
        path = existing_path(source)
        if folders := find_folders(path, split):
            return _images(path, folders.images, _cases(folders, mask_files(folders.candidates[0], folders.affixes)))
        cases = (
            by_case(files_below(path), path) if path.is_dir() and any(path.rglob("*.nii*")) else {stem(path.name): path}
        )
        if volumes := {name: file for name, file in cases.items() if is_nifti(file.name)}:
            return _images(path, path, with_channels(volumes))
    return open_images(source, split, labelled=False)


def open_folder(path: Path) -> ImageSet | None:
    """All the pictures or volumes below a folder, without their masks, for a guard to answer. None is read yet.

    They are named from the deepest folder that holds them all, as a run names the images beside a folder of masks.
    """
    if not path.is_dir() or not (files := images_below(path)):
        return None
    root = Path(os.path.commonpath([each.parent for each in files]))
    names = [name_as_text(file.relative_to(root).as_posix()) for file in files]
    stems = list(map(stem, names))
    cases = dict(zip(stems if len(set(stems)) == len(stems) else names, files, strict=True))
    volumes = with_channels({name: file for name, file in cases.items() if is_nifti(file.name)})
    found = {name: (file,) for name, file in cases.items() if not is_nifti(file.name)} | volumes
    return ImageSet(str(path), list(found), Lazy(_read_case, list(found.values()), file_of=itemgetter(0)), None, ())


def _read_case(files: Sequence[Path]) -> Any:
    return read_volume(files) if is_nifti(files[0].name) else read_image(files[0], str(files[0]))


def grouped(images: ImageSet, pattern: str) -> ImageSet:
    """By what the pattern, or its first group, finds in each name."""
    if not pattern:
        return images
    try:
        matches = [re.search(pattern, name) for name in images.ids]
    except re.error as error:
        raise InputError(f"task.groups is not a regular expression ({error}).") from error
    if unmatched := [name for name, match in zip(images.ids, matches, strict=True) if not match]:
        raise InputError(f"{images.name}: task.groups finds nothing in {some(unmatched)}. It should fit every name.")
    return replace(images, groups=[match[min(1, match.re.groups)] or "" for match in matches if match])


def _cases(folders: Folders, masks: Mapping[str, Path]) -> Cases:
    files = folders.image_files()
    if not files:
        raise InputError(f"{folders.images} holds no images. Give a set that has some.")
    if folders.listed:
        files = {name: files[name] for name in listed_in(folders.listed, files, folders.images)}
    # Slices are numbered like channels, but then the masks are numbered too.
    are_slices = same_named(files, masks) or (any("_0001" in name for name in files) and affix_joins(files, masks))
    return {name: (path,) for name, path in files.items()} if are_slices else with_channels(files)


def _paired(name: Path, folders: Folders, tag: str) -> ImageSet:
    folder = folders.masks()
    held = mask_files(folder, folders.affixes, tag)
    cases = _cases(folders, held)
    masks = masks_for(cases, held)
    if missing := [case for case in cases if case not in masks]:
        raise InputError(
            f"{folder} has no mask for {some(missing)}; it holds {some(held, 3)}. "
            "Give each image a mask of the same name, or move the images that have none."
        )
    files = [MaskFile(masks[case]) for case in cases]
    legend = legend_of_files(folder, *next(iter(masks.items())))
    images, sizes = with_masks(_images(name, folders.images, cases), files, legend)
    in_threads(lambda entry: _check_fit(*entry), list(zip(cases.values(), masks.values(), sizes, strict=True)))
    return images


def _images(name: Path, root: Path, cases: Cases) -> ImageSet:
    files = list(cases.values())
    if all(is_nifti(path.name) for paths in files for path in paths):
        volumes = Lazy(read_volume, files, file_of=itemgetter(0))  # the first channel's
        digests = [] if checks_are_deferred() else in_threads(_checked_digest, files)
        return ImageSet(str(name), list(cases), volumes, None, digests)
    for first, *others in files:
        if others or is_nifti(first.name):
            raise InputError(f"{first}: a set is either all NIfTI, or all pictures with one file for each image.")
    return replace(set_of_files(name, root, [str(path.relative_to(root)) for (path,) in files]), ids=list(cases))


def _checked_digest(paths: Sequence[Path]) -> bytes:
    read_volume(paths)  # so that a damaged volume is named now, and not deep into the run
    state = hashlib.sha256()
    for path in paths:
        state.update(path.read_bytes())
    return state.digest()[:16]


def _check_fit(files: Sequence[Path], mask: Path, size: tuple[int, ...]) -> None:
    """A picture's mask may be at another resolution, but not of another shape."""
    for file in files:
        if is_nifti(file.name) != is_nifti(mask.name):
            raise InputError(f"{file} and its mask {mask} must both be NIfTI, or both be pictures.")
        if is_nifti(file.name):
            check_same_grid(file, mask)
            continue
        width, height, turned = upright_size(file)
        if abs(width * size[0] - height * size[1]) > max(width, height, *size):
            own = f"{width}×{height}" + (" once turned as its EXIF says" if turned else "")
            theirs = f"{size[1]}×{size[0]}"
            raise InputError(f"{file} is {own}, but its mask in {mask} is {theirs}. Save both on the same grid.")
