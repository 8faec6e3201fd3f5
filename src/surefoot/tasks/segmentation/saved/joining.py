"""Saved outputs, in folders or in memory, joined to their masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Lazy
from surefoot.core.probabilities import in_unit_range
from surefoot.data.classes import numbered
from surefoot.data.files import Split
from surefoot.data.saved.logits import Kind
from surefoot.data.threads import in_threads
from surefoot.models.members import check_distinct
from surefoot.tasks.annotated.coco import locate
from surefoot.tasks.loader import saved_paths
from surefoot.tasks.segmentation.data import coco
from surefoot.tasks.segmentation.data.classes import joined
from surefoot.tasks.segmentation.data.layouts import find_folders, mask_files
from surefoot.tasks.segmentation.data.legend import Legend, find_legend, legend_of_files
from surefoot.tasks.segmentation.data.masks import Mask, MaskArray, MaskFile, with_masks
from surefoot.tasks.segmentation.data.names import masks_for
from surefoot.tasks.segmentation.data.one_hot import without_one_hot
from surefoot.tasks.segmentation.data.sources import grouped
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import shaped_for
from surefoot.tasks.segmentation.saved.arrays import SavedArray
from surefoot.tasks.segmentation.saved.checks import check_ras, check_size, choose_axes, class_count
from surefoot.tasks.segmentation.saved.folds import files_by_case, folds_in
from surefoot.tasks.tensors import as_logits


def open_folders(
    given: Sequence[Any], truth: Any, options: SegmentationOptions, like: ImageSet | None
) -> tuple[ImageSet, Kind, list[str]]:
    """The set, what its values are, and notes. `like` is the test set, if this is to validate it or has no `truth`."""
    folders = [fold for folder in saved_paths(given) for fold in folds_in(folder)]
    files = files_by_case(folders)
    name, cases = str(given[0]), list(files)
    members = [
        in_threads(partial(SavedArray.found_in, kind=options.kind), one) for one in zip(*files.values(), strict=True)
    ]
    kind = members[0][0].kind
    checksums = [[array.checksum for array in member] for member in members]
    check_distinct(list(map(digest, checksums)), some(folders))
    digests = [bytes.fromhex(digest(*pair)) for pair in zip(cases, checksums[0], strict=True)]
    images = ImageSet(name, cases, None, None, digests, target_digest=digest(checksums, kind))
    notes = [f"{name}: the values were read as {kind}."]
    if len(folders) > len(members):
        notes.append(f"{len(folders)} folders with different cases were pooled as one set.")
    if any(folder.parent.name == "fold_all" for folder in folders):
        notes.append("nnU-Net validates fold_all on its training cases, so these figures flatter it.")
    if truth is not None:
        return _with_truth(images, members, folders[0], truth, options, like, notes), kind, notes
    assert like is not None and like.targets is not None
    dimensions, tested = like.targets[0].dim(), like.outputs[0]
    class_count(members, dimensions, like)
    read = tested.read if isinstance(tested, Lazy) else partial(SavedArray.logits, dimensions=dimensions)
    outputs = tuple(Lazy(read, member) for member in members)
    return replace(images, classes=like.classes, outputs=outputs), kind, notes


def _with_truth(
    images: ImageSet,
    members: Sequence[Sequence[SavedArray]],
    folder: Path,
    truth: Any,
    options: SegmentationOptions,
    like: ImageSet | None,
    notes: list[str],
) -> ImageSet:
    masks, legend = _masks(images.ids, truth, "val" if like else "test", options)
    if like:
        images = _with_test_digests(images, masks, like)
    if (own := find_legend(folder)).reoriented:
        check_ras(masks)
    images, sizes = with_masks(
        images, masks, legend if legend.classes else replace(own, source=legend.source, known=legend.known)
    )
    dimensions = len(sizes[0])
    count = class_count(members, dimensions, like)
    classes = own.classes if own.classes and len(own.classes) == count else numbered(count)
    images, note = joined(images, classes, options)
    axes = choose_axes(members[0], images, sizes, options) if dimensions == 3 else "zyx"
    for member in members:
        for array, mask, size in zip(member, masks, sizes, strict=True):
            check_size(array, mask, size, axes)
    notes += [note, *([f"The saved volumes were read as (class, {', '.join(axes)})."] if dimensions == 3 else [])]
    read = partial(SavedArray.logits, dimensions=dimensions, axes=axes)
    outputs = tuple(Lazy(read, member, member[0].slow) for member in members)
    key = digest(images.target_digest, axes)
    return grouped(replace(images, outputs=outputs, target_digest=key), options.groups)


def open_tensors(values: Any, truth: Any, options: SegmentationOptions) -> tuple[ImageSet, Kind, list[str]]:
    """(N, classes, *spatial) outputs in memory."""
    if isinstance(truth, str | PathLike):
        raise InputError("Outputs in memory need their masks in memory: score(outputs, masks).")
    with as_input_error("Outputs and masks in memory should each be one array, with the images along its first axis"):
        values, truth = (each if each is None else torch.as_tensor(each).cpu() for each in (values, truth))
    truth = None if truth is None else without_one_hot(truth, values)
    kind: Kind = options.kind or ("probabilities" if in_unit_range(values) else "logits")
    logits = as_logits(values, truth, kind == "probabilities")
    classes, notes = numbered(logits.shape[1]), [f"The outputs were read as {kind}."]
    images = ImageSet("The outputs", numbered(len(logits)), None, None, (), classes, outputs=(logits,))
    if truth is None:
        return images, kind, notes
    masks = [MaskArray(mask, position) for position, mask in enumerate(shaped_for(truth, logits).numpy(force=True))]
    images, note = joined(with_masks(images, masks, Legend())[0], classes, options)
    return images, kind, [*notes, note]


def _with_test_digests(images: ImageSet, masks: Sequence[Mask], test: ImageSet) -> ImageSet:
    """A case with a test case's mask is that case, whatever its outputs. With its digest, it is never fitted on."""

    def place(mask: Mask) -> Path | str:
        return mask.path.resolve() if isinstance(mask, MaskFile) else str(mask)

    assert isinstance(test.targets, Lazy)
    tested = dict(zip(map(place, test.targets.keys), test.digests, strict=False))
    places = list(map(place, masks))
    if tested.keys() >= set(places):
        raise InputError(
            f"{images.name} joins only to masks of the test set, such as {masks[0]}. "
            "Give its own with --validation-truth, or leave --validation out, and the test set is cross-fitted."
        )
    return replace(images, digests=[tested.get(*pair) for pair in zip(places, images.digests, strict=True)])


def _masks(cases: Sequence[str], truth: Any, split: Split, options: SegmentationOptions) -> tuple[list[Mask], Legend]:
    if not isinstance(truth, str | PathLike):
        raise InputError("Outputs in a folder need their masks in files. Give the folder of masks as their truth.")
    if not (path := Path(truth).expanduser()).exists():
        raise InputError(f"{truth} does not exist. Give --truth the folder of masks.")
    found: dict[str, Any]
    held: dict[str, Any]
    folders = find_folders(path, split, options.masks)
    if not folders and (annotations := locate(path, split)):
        found, legend = coco.read_masks(annotations.resolve())
        found = held = coco.by_case(found)
    elif (folder := folders.masks() if folders else path).is_dir():
        held = mask_files(folder, folders.affixes if folders else (), options.mask_tag)
        files = masks_for(cases, held)
        found = {case: MaskFile(file) for case, file in files.items()}
        legend = legend_of_files(folder, *next(iter(files.items()))) if files else Legend()
    else:
        raise InputError(f"{path} is a file. Give --truth the folder of masks, or COCO annotations.")
    if missing := [case for case in cases if case not in found]:
        names = some(held, 3) or "none"
        raise InputError(f"{path} has no mask for {some(missing)}; it holds {names}. Name each mask as its outputs.")
    case_of = {str(found[case]): case for case in cases}
    if twins := next(((case, other) for case in cases if (other := case_of[str(found[case])]) != case), None):
        raise InputError(f"{some(twins)} are both outputs for {found[twins[0]]}. Keep one for each image in a folder.")
    return [found[case] for case in cases], legend
