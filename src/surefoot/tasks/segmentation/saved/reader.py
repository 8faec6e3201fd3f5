"""The reader of a segmenter's saved outputs, for `score` and for the guard that it makes.

Both read files through `SavedArray` and arrays through `_set_of_tensor`. `score` then joins them to their masks, and
checks that the classes, sizes and axes fit. A guard checks new outputs against the shape that `score` found.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from surefoot.core.arrays import as_log_odds, as_logits
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.exhibits import RoutineNote
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Lazy
from surefoot.core.probabilities import in_unit_range
from surefoot.data.classes import numbered
from surefoot.data.files import Split
from surefoot.data.limits import MAX_MASK_CLASSES
from surefoot.data.saved.logits import Kind
from surefoot.data.threads import in_threads
from surefoot.models.weights import check_distinct
from surefoot.tasks.loader import as_numbers, kind_for_guard, saved_paths
from surefoot.tasks.segmentation.data.classes import joined, regions_in
from surefoot.tasks.segmentation.data.legend import Legend, find_legend
from surefoot.tasks.segmentation.data.masks import (
    MaskArray,
    MaskFile,
    MaskSource,
    reader_of,
    with_masks,
    without_one_hot,
)
from surefoot.tasks.segmentation.data.names import stem
from surefoot.tasks.segmentation.data.sources import find_masks, grouped
from surefoot.tasks.segmentation.data.volumes import Grid, check_same_grid, directions, is_volume
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import VOID, shaped_for, stretches_to
from surefoot.tasks.segmentation.regions import binary_mask, channels_in_masks, check_channels, regions_of
from surefoot.tasks.segmentation.saved.arrays import SavedArray, arrays_in, files_by_case, folds_in

_MOST_ENLARGED = 64  # a mask's pixels over its map's
_COMPARED_CASES = 8  # how many are compared with their masks, if only that can tell the order of the axes


def open_folders(
    given: Sequence[Any], truth: Any, options: SegmentationOptions, like: ImageSet | None
) -> tuple[ImageSet, Kind, list[str]]:
    """Open outputs that are saved as a file for each image.

    Args:
        given: A folder for each member or fold.
        truth: The path of the masks, or None for an out-of-distribution set.
        options: The user's settings.
        like: The test set, if this is a validation or out-of-distribution set that goes with it.

    Returns:
        The set, whether its values are logits or probabilities, and notes on how it was read.
    """
    folders = [fold for folder in saved_paths(given) for fold in folds_in(folder)]
    files = files_by_case(folders)
    name, cases = str(given[0]), list(files)
    members = [_find_arrays(one, options.kind) for one in zip(*files.values(), strict=True)]
    kind = members[0][0].kind
    checksums = [[array.checksum for array in member] for member in members]
    check_distinct(list(map(digest, checksums)), some(folders))
    digests = [bytes.fromhex(digest(*pair)) for pair in zip(cases, checksums[0], strict=True)]
    images = ImageSet(name, cases, None, None, digests, target_digest=digest(checksums, kind))
    notes: list[str] = [RoutineNote(f"{name}: the values were read as {kind}.")]
    if len(folders) > len(members):
        notes.append(f"{len(folders)} folders with different cases were pooled as one set.")
    if any(folder.parent.name == "fold_all" for folder in folders):
        notes.append("nnU-Net validates fold_all on its training cases, so these figures flatter it.")
    if truth is not None:
        return _with_truth(images, members, folders[0], truth, options, like, notes), kind, notes
    assert like is not None and like.targets is not None
    dimensions, tested = like.targets[0].dim(), like.outputs[0]
    regions = regions_in(like, options)
    members = [_of_regions(member, len(regions or ())) for member in members]
    class_count(members, dimensions, like)
    read = tested.read if isinstance(tested, Lazy) else _logit_reader(dimensions)
    outputs = tuple(_column_of_maps(read, member, dimensions) for member in members)
    key = digest(images.target_digest, regions) if regions else images.target_digest
    return replace(images, classes=like.classes, outputs=outputs, target_digest=key), kind, notes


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
    legend = legend if legend.classes else replace(own, source=legend.source, known=legend.known)
    listed = own.regions or legend.regions or (reader_of(like).legend.regions if like else None)
    regions = regions_of(options, listed)
    members = [_of_regions(member, len(regions or ())) for member in members]
    images, sizes = with_masks(images, masks, replace(legend, regions=listed))
    dimensions = len(sizes[0])
    count = class_count(members, dimensions, like)
    classes = own.classes if own.classes and len(own.classes) == count else numbered(count)
    if dimensions == 2:  # with the axes in another order, the masks would seem to hold the wrong classes
        check_size(members[0][0], masks[0], sizes[0], "zyx")
    images, note = joined(images, classes, options)
    axes = choose_axes(members[0], images, sizes, options) if dimensions == 3 else "zyx"
    for member in members:
        for array, mask, size in zip(member, masks, sizes, strict=True):
            check_size(array, mask, size, axes)
    notes += [note, *([f"The saved volumes were read as (class, {', '.join(axes)})."] if dimensions == 3 else [])]
    read = _logit_reader(dimensions, axes)
    outputs = tuple(
        _column_of_maps(read, member, dimensions, member[0].slow, max(map(math.prod, sizes))) for member in members
    )
    key = digest(images.target_digest, axes, *([regions] if regions else []))
    return grouped(replace(images, outputs=outputs, target_digest=key), options.groups)


def open_tensors(values: Any, truth: Any, options: SegmentationOptions) -> tuple[ImageSet, Kind, list[str]]:
    """Open (N, classes, *spatial) outputs in memory, with their masks if given. The result is as `open_folders`'s."""
    if isinstance(truth, str | PathLike):
        raise InputError("Outputs in memory need their masks in memory: score(outputs, masks).")
    with as_input_error("Outputs and masks in memory should each be one array, with the images along its first axis"):
        values, truth = (each if each is None else torch.as_tensor(each).cpu() for each in (values, truth))
    regions, channels = regions_of(options), channels_in_masks(options)
    truth = truth if truth is None or regions else without_one_hot(truth, values)
    kind: Kind = options.kind or ("probabilities" if in_unit_range(values) else "logits")
    images = _set_of_tensor(values, kind, truth, len(regions or ()))
    logits = cast(Tensor, images.outputs[0])
    notes: list[str] = [RoutineNote(f"The outputs were read as {kind}.")]
    if truth is None:
        return replace(images, classes=regions.classes) if regions else images, kind, notes
    if channels:
        check_channels(truth.shape[1:], channels, "Each of the masks")
        shaped_for(truth[:, 0], logits)
    arrays = (truth if channels else shaped_for(truth, logits)).numpy(force=True)
    masks = [MaskArray(mask, position, channels) for position, mask in enumerate(arrays)]
    images, note = joined(with_masks(images, masks, Legend())[0], numbered(logits.shape[1]), options)
    return images, kind, [*notes, note]


def open_for_guard(
    source: Any, kind: Kind | None, classes: int, dimensions: int, reading: Mapping[str, Any], regions: int
) -> ImageSet:
    """Open new outputs, and check that they are shaped like those that the guard was made from.

    Args:
        source: A file, a folder of files, or an (N, classes, *spatial) array.
        kind: Whether the values are logits or probabilities, if the caller has said.
        classes: How many classes the guard has.
        dimensions: How many axes one of its masks has.
        reading: The `Saved.reading` of the guard's run.
        regions: How many overlapping regions the guard has, or 0 if its classes exclude each other.
    """
    if not isinstance(source, str | PathLike):
        values = as_numbers(source)
        _check_shape(values.shape[1:], classes, dimensions, "The outputs", regions)
        as_read = values[:, None] if regions else values  # each region is a sigmoid of its own
        return _set_of_tensor(values, kind_for_guard(as_read, kind, reading), regions=regions)
    path = Path(source).expanduser()
    files = arrays_in(path) if path.is_dir() else {stem(path.name): path}
    if not files:
        raise InputError(
            f"{path} holds no .npz, .npy or NIfTI files. This guard has no model, so it takes saved outputs."
        )
    arrays = _of_regions(_find_arrays(list(files.values()), kind or reading.get("stated")), regions)
    for array in arrays:
        _check_shape(array.shaped(dimensions), classes, dimensions, str(array.path), regions)
    column = _column_of_maps(_logit_reader(dimensions), arrays, dimensions)
    return ImageSet(str(path), list(files), None, None, (), outputs=(column,))


def _find_arrays(files: Sequence[Path], kind: Kind | None) -> list[SavedArray]:
    return in_threads(partial(SavedArray.found_in, kind=kind), files)


def _of_regions(arrays: Sequence[SavedArray], regions: int) -> list[SavedArray]:
    return [replace(array, regions=regions) for array in arrays]


def _column_of_maps(
    read: Callable[[SavedArray], Tensor],
    arrays: Sequence[SavedArray],
    dimensions: int,
    slow: bool = False,
    mask_pixels: int = 0,
) -> Lazy:
    """Make a column of saved maps. They are batched only if all have one shape, and no mask is far larger."""
    shape, *others = {array.shaped(dimensions) for array in arrays}
    can_batch = not others and mask_pixels <= _MOST_ENLARGED * math.prod(shape[1:])
    return Lazy(read, arrays, slow, map_shape=shape if can_batch else ())


def _logit_reader(dimensions: int, axes: str = "zyx") -> Callable[[SavedArray], Tensor]:
    return partial(SavedArray.logits, dimensions=dimensions, axes=axes)


def _set_of_tensor(values: Tensor, kind: Kind, masks: Tensor | None = None, regions: int = 0) -> ImageSet:
    """Make a set of outputs in memory. The masks, if there are any, only help to tell which axis has the classes."""
    if regions:
        check_channels(values.shape[1:], regions, "Each of the outputs")
        logits = as_log_odds(values, kind == "probabilities", "If they are logits, give --kind logits.")
    else:
        logits = as_logits(values, masks, kind == "probabilities")
    return ImageSet("The outputs", numbered(len(logits)), None, None, (), numbered(logits.shape[1]), outputs=(logits,))


def _check_shape(shape: Sequence[int], classes: int, dimensions: int, name: str, regions: int) -> None:
    if len(shape) != dimensions + 1 or (shape[0] != regions if regions else max(2, shape[0]) != classes):
        channels = f"{regions} regions" if regions else f"{classes} classes"
        raise InputError(
            f"{name}: an image's outputs have the shape {list(shape)}, but the guard takes "
            f"{channels} and then {dimensions} axes. Give a batch of the same model's."
        )


def _with_test_digests(images: ImageSet, masks: Sequence[MaskSource], test: ImageSet) -> ImageSet:
    """Give each case that has a test case's mask that case's digest, so that nothing is ever fitted on it."""

    def place(mask: MaskSource) -> Path | str:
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


def _masks(
    cases: Sequence[str], truth: Any, split: Split, options: SegmentationOptions
) -> tuple[list[MaskSource], Legend]:
    if not isinstance(truth, str | PathLike):
        raise InputError("Outputs in a folder need their masks in files. Give the folder of masks as their truth.")
    if not (path := Path(truth).expanduser()).exists():
        raise InputError(f"{truth} does not exist. Give --truth the folder of masks.")
    found, held, legend = find_masks(path, cases, split, options)
    if missing := [case for case in cases if case not in found]:
        names = some(held, 3) or "none"
        raise InputError(f"{path} has no mask for {some(missing)}; it holds {names}. Name each mask as its outputs.")
    case_of = {str(found[case]): case for case in cases}
    if pair := next(((case, other) for case in cases if (other := case_of[str(found[case])]) != case), None):
        raise InputError(f"{some(pair)} are both outputs for {found[pair[0]]}. Keep one for each image in a folder.")
    masks, channels = [found[case] for case in cases], channels_in_masks(options)
    return [replace(mask, regions=channels) if isinstance(mask, MaskFile) else mask for mask in masks], legend


def class_count(members: Sequence[Sequence[SavedArray]], dimensions: int, like: ImageSet | None) -> int:
    """Return the number of classes, after checking that every array has the same, and as many as `like`."""
    first = members[0][0]
    if first.regions:  # each array's `shaped` checks those
        return first.regions + 1
    count, source = (len(like.classes or ()), like.name) if like else (max(2, first.shaped(dimensions)[0]), first.path)
    for array in (array for member in members for array in member):
        if max(2, array.shaped(dimensions)[0]) != count or count > MAX_MASK_CLASSES:
            raise InputError(
                f"{array.path} has the shape {list(array.shape)}, but {source} has {count} classes. "
                f"Save the same classes for every image, at most {MAX_MASK_CLASSES:,}, as the first axis."
            )
    return count


def check_size(array: SavedArray, mask: MaskSource, size: tuple[int, ...], axes: str) -> None:
    """Refuse outputs that do not fit their mask.

    A flat image's may be smaller, and are then resized. A volume's must match, since a smaller one may be a crop.
    """
    if isinstance(mask, MaskFile) and is_volume(mask.path) and is_volume(array.path):
        check_same_grid(array.path, mask.path)
    shape = array.shaped(len(size))
    fits = stretches_to(shape, size) if len(size) == 2 else tuple(shape[1 + axes.index(axis)] for axis in "zyx") == size
    if not fits:
        raise InputError(
            f"{array.path} has the shape {list(array.shape)}, but {mask} is {list(size)}. "
            f"Save it as (classes, {', '.join(axes if len(size) == 3 else ('height', 'width'))}) on the mask's grid."
        )


def check_ras(masks: Sequence[MaskSource]) -> None:
    """Refuse masks that are not in RAS orientation, to which nnU-Net has turned these probabilities."""
    for grid, mask in ((Grid.of(mask.path), mask) for mask in masks if isinstance(mask, MaskFile)):
        if grid.affines and directions(grid.affines[0]) != "RAS":
            raise InputError(
                f"By its dataset.json, nnU-Net saved these probabilities turned to RAS, but {mask} is {grid}. "
                "Turn the masks too, as nibabel.as_closest_canonical does."
            )


def choose_axes(
    arrays: Sequence[SavedArray], images: ImageSet, sizes: Sequence[tuple[int, ...]], options: SegmentationOptions
) -> str:
    """Decide whether volumes were saved as (z, y, x), like nnU-Net's and SimpleITK's, or (x, y, z), like nibabel's.

    If the shapes fit both ways, the order whose predictions match the masks better is taken.
    """
    if is_volume(arrays[0].path):
        return "zyx"
    if len(options.axes) == 3:
        return options.axes
    shapes = [array.shaped(3)[1:] for array in arrays]
    if shapes != [size[::-1] for size in sizes] or arrays[0].path.with_suffix(".pkl").exists():
        return "zyx"
    if shapes != list(sizes):
        return "xyz"
    assert images.targets is not None
    errors = torch.zeros(2)
    for position, array in enumerate(arrays[:_COMPARED_CASES]):
        mask, logits = images.targets[position], array.logits(3)
        mask, predicted = (binary_mask(mask, 0), logits[0] > 0) if array.regions else (mask, logits.argmax(0))
        errors += torch.stack(
            [((each != mask) & (mask != VOID)).sum() for each in (predicted, predicted.permute(2, 1, 0))]
        )
    if errors[0] == errors[1] or errors[0] < 0.8 * errors[1]:
        return "zyx"
    if errors[1] < 0.8 * errors[0]:
        return "xyz"
    if find_legend(arrays[0].path.parent).classes:
        return "zyx"
    raise InputError(
        f"{arrays[0].path} fits its mask with the axes in either order. "
        "Give --set task.axes=zyx for nnU-Net's and SimpleITK's order, or task.axes=xyz for nibabel's."
    )
