"""Whether saved arrays fit their masks: in their classes, their size and the order of their axes."""

from collections.abc import Sequence

import torch

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.limits import MAX_MASK_CLASSES
from surefoot.tasks.segmentation.data.legend import find_legend
from surefoot.tasks.segmentation.data.masks import Mask, MaskFile
from surefoot.tasks.segmentation.data.nifti import Grid, check_same_grid, directions, is_nifti
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import VOID, stretches_to
from surefoot.tasks.segmentation.saved.arrays import SavedArray

_COMPARED_CASES = 8  # are compared with their masks, where only that can tell the order of the axes


def class_count(members: Sequence[Sequence[SavedArray]], dimensions: int, like: ImageSet | None) -> int:
    first = members[0][0]
    count, source = (len(like.classes or ()), like.name) if like else (max(2, first.shaped(dimensions)[0]), first.path)
    for array in (array for member in members for array in member):
        if max(2, array.shaped(dimensions)[0]) != count or count > MAX_MASK_CLASSES:
            raise InputError(
                f"{array.path} has the shape {list(array.shape)}, but {source} has {count} classes. "
                f"Save the same classes for every image, at most {MAX_MASK_CLASSES:,}, as the first axis."
            )
    return count


def check_size(array: SavedArray, mask: Mask, size: tuple[int, ...], axes: str) -> None:
    """A flat image's logits may be smaller than its mask. A volume's may have been cropped, so they must match."""
    if isinstance(mask, MaskFile) and is_nifti(mask.path.name) and is_nifti(array.path.name):
        check_same_grid(array.path, mask.path)
    shape = array.shaped(len(size))
    fits = stretches_to(shape, size) if len(size) == 2 else tuple(shape[1 + axes.index(axis)] for axis in "zyx") == size
    if not fits:
        raise InputError(
            f"{array.path} has the shape {list(array.shape)}, but {mask} is {list(size)}. "
            f"Save it as (classes, {', '.join(axes if len(size) == 3 else ('height', 'width'))}) on the mask's grid."
        )


def check_ras(masks: Sequence[Mask]) -> None:
    for grid, mask in ((Grid.of(mask.path), mask) for mask in masks if isinstance(mask, MaskFile)):
        if grid.affines and directions(grid.affines[0]) != "RAS":
            raise InputError(
                f"By its dataset.json, nnU-Net saved these probabilities turned to RAS, but {mask} is {grid}. "
                "Turn the masks too, as nibabel.as_closest_canonical does."
            )


def choose_axes(
    arrays: Sequence[SavedArray], images: ImageSet, sizes: Sequence[tuple[int, ...]], options: SegmentationOptions
) -> str:
    """nnU-Net and SimpleITK have (z, y, x), and nibabel (x, y, z). Where both fit, the one that matches the masks."""
    if is_nifti(arrays[0].path.name):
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
        mask, predicted = images.targets[position], array.logits(3).argmax(0)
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
