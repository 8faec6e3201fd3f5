"""Resizing masks and logits to one grid of pixels. A mask holds a class number for each pixel, or VOID."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.core.errors import InputError
from surefoot.core.images import Batch
from surefoot.core.predictions import Predictions
from surefoot.core.shift import Warp
from surefoot.predictors.mixture import entropy

VOID = -1
BAND_VALUES = 1 << 22  # how many of an image's logits are worked on at a time
_PIECE_PIXELS, _PIECE_VALUES = 1 << 17, 1 << 22

Maps = dict[str, Tensor]  # maps by name, such as "confidence"


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate (N, channels, *spatial) floats linearly to this spatial size."""
    if maps.shape[2:] == tuple(size):
        return maps
    return functional.interpolate(maps, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")


def finite(logits: Tensor) -> Tensor:
    """Clamp logits from below, since interpolation would turn the -inf of an impossible class into NaN."""
    return logits.clamp(min=-1e4)


def stretches_to(shape: Sequence[int], size: Sequence[int]) -> bool:
    """Whether outputs of shape (classes, *spatial) may be interpolated to a mask of this size.

    They must be no larger than the mask, and must not look transposed or have their classes last.
    """
    sides, size = tuple(shape[1:]), tuple(size)
    if sides == size:
        return True
    if len(sides) != len(size) or len(size) < 2 or tuple(shape[:-1]) == size or any(map(operator.gt, sides, size)):
        return False

    def in_proportion(height: int, width: int) -> bool:
        return abs(height * size[1] - width * size[0]) <= max(size)

    if len(size) > 2 or sides[0] == sides[1] or in_proportion(*sides):
        return True
    # A network of a fixed size changes the proportions too, so refuse only if another reading fits better.
    classes, height, width = shape
    classes_last = classes * size[1] == height * size[0] or classes == height > width or 2 * width < min(shape[:2])
    return not (classes_last or in_proportion(width, height))


def resized_mask(mask: Tensor, size: Sequence[int]) -> Tensor:
    """Resize one mask or a stack of them by nearest neighbour, so that no new class appears."""
    for axis, (have, want) in enumerate(zip(mask.shape[-len(size) :], size, strict=True), -len(size)):
        if have != want:
            mask = mask.index_select(axis, (torch.arange(want, device=mask.device) * 2 + 1) * have // (2 * want))
    return mask


def stacked_at(masks: Any, size: Sequence[int]) -> Tensor:
    """Return a batch's masks as one tensor of this size. They come as a list if their sizes differ."""
    if isinstance(masks, Tensor):
        return resized_mask(masks, size)
    return torch.stack([resized_mask(mask, size) for mask in masks])


def stacks(batch: Batch) -> list[tuple[slice, Tensor | None]]:
    """Return the places of a batch's images with their stacked masks: all at once, or one by one if sizes differ."""
    if batch.targets is None or isinstance(batch.targets, Tensor):
        return [(slice(0, len(batch)), batch.targets)]
    return [(slice(at, at + 1), mask[None]) for at, mask in enumerate(batch.targets)]


def has_void(masks: Tensor) -> bool:
    """Whether any pixel is void. On a GPU that is assumed, since looking would mean waiting for it."""
    return not masks.is_cpu or int(masks.aminmax().min) == VOID  # on a CPU, that is quicker than `amin`


def bands(logits: Tensor, size: Sequence[int], pixels: int) -> Iterator[tuple[slice, Tensor]]:
    """Interpolate one image's (classes, *spatial) logits to this size in bands, so that they never fill the memory.

    Each band has about `pixels` pixels. It is yielded as a slice of the flattened image, and its (classes, pixels)
    logits.
    """
    return ((run, band_at(logits, size, run)) for run in band_places(logits, size, pixels))


def band_places(logits: Tensor, size: Sequence[int], pixels: int) -> list[slice]:
    """Return the slices that `bands` yields. Where logits must be interpolated, they hold whole rows."""
    total, row = math.prod(size), math.prod(size[1:])
    step = pixels if logits.shape[1:] == tuple(size) else max(1, pixels // row) * row
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def band_at(logits: Tensor, size: Sequence[int], run: slice) -> Tensor:
    """Return the (classes, pixels) logits at one of the `band_places`."""
    if logits.shape[1:] == tuple(size):
        first, last = run.start // (row := math.prod(size[1:])), -(-run.stop // row)
        return logits[:, first:last].flatten(1)[:, run.start - first * row : run.stop - first * row]
    have, row = logits.shape[1], math.prod(size[1:])
    places = torch.arange(run.start // row, run.stop // row, dtype=torch.float64)
    centres = ((places + 0.5) * have / size[0] - 0.5).clamp(0, have - 1)
    first, last = int(centres[0]), math.ceil(centres[-1])
    source = finite(logits[None, :, first : last + 1]).contiguous()
    rows = resized(source, (last + 1 - first, *size[1:]))[0].flatten(2)
    edges = (to_device(edge.long() - first, rows.device) for edge in (centres.floor(), centres.ceil()))
    above, below = (rows.index_select(1, edge) for edge in edges)
    return above.lerp_(below, to_device(centres.frac().to(rows.dtype), rows.device)[:, None]).flatten(1)


class Span(NamedTuple):
    """Some whole images of a batch, or a band of one image: as much as is worked on at a time."""

    images: slice
    run: slice  # of each flattened image
    size: torch.Size  # at which the images are read

    def of(self, logits: Tensor) -> Tensor:
        """Return its (images, classes, pixels) part of the batch's logits, interpolated to its size."""
        own = logits[self.images]
        if self.run.stop - self.run.start < self.size.numel():
            return band_at(own[0], self.size, self.run)[None]
        return (own if own.shape[2:] == self.size else resized(finite(own), self.size)).flatten(2)

    def masks(self, batch: Batch) -> Tensor:
        """Return its (images, pixels) part of the batch's true classes."""
        targets = batch.targets
        masks = targets[self.images] if isinstance(targets, Tensor) else targets[self.images.start][None]
        return masks.flatten(1)[:, self.run]


def batch_spans(output: Predictions, batch: Batch) -> list[Span]:
    """Cut a batch into spans, which cover each image at the size at which it is evaluated."""
    groups = (range(len(batch))[images] for images, _ in stacks(batch))
    sized = ((_evaluated_size(output, batch, images.start), images) for images in groups if images)
    return [span for size, images in sized for span in _spans(output.logits, size, images)]


def _evaluated_size(output: Predictions, batch: Batch, index: int) -> torch.Size:
    """Return the size at which an image is evaluated: that of its mask, if it has one."""
    if batch.targets is not None:
        return batch.targets[index].shape
    return (output.logits if batch.images is None else batch.images).shape[2:]


def _spans(logits: Tensor, size: torch.Size, images: range) -> list[Span]:
    """Cut these images of (N, classes, *spatial) logits into spans, which cover them at this size in order."""
    most = piece_pixels(logits[0], size)
    step, runs = max(1, most // size.numel()), band_places(logits[0], size, most)
    return [Span(slice(at, min(at + step, images.stop)), run, size) for at in images[::step] for run in runs]


def piece_pixels(logits: Tensor, size: Sequence[int]) -> int:
    """Return how many pixels to work on at a time, for images like these (classes, *spatial) logits at this size.

    On a CPU they fit the cache. A larger image is cut evenly, and between its rows if those are short enough.
    """
    most = max(1, min(_PIECE_PIXELS, _PIECE_VALUES // len(logits))) << (0 if logits.is_cpu else 5)
    total, row = math.prod(size), size[-1]
    return most if total <= most or row > most else math.ceil(total / row / math.ceil(total / most)) * row


def pieces(logits: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Yield the `bands` of one image at this size, contiguous and small enough for the CPU's cache."""
    for run, band in bands(logits, size, piece_pixels(logits, size)):
        yield run, band.contiguous() if band.stride(1) > 1 else band


def maps_by_band(logits: Tensor, size: Sequence[int], of_band: Callable[[slice, Tensor], Maps]) -> Maps:
    """Compute one image's maps at this size on the CPU, by calling `of_band` on each band that `bands` yields.

    The last axis of each tensor that `of_band` returns is the band's pixels. Any axes before it are kept.
    """
    maps: Maps = {}
    most = BAND_VALUES // (4 if logits.is_cpu else 1)  # glibc would return the pages of larger bands after each call
    for run, band in bands(logits, size, max(1, most // len(logits))):
        for kind, values in of_band(run, band).items():
            if kind not in maps:
                maps[kind] = torch.empty(*values.shape[:-1], math.prod(size), dtype=values.dtype)
            maps[kind][..., run] = values
    return {kind: values.unflatten(-1, tuple(size)) for kind, values in maps.items()}


def entropy_share(logits: Tensor) -> Tensor:
    """Return the entropy of (N, classes, *spatial) logits, divided by its maximum so that it lies in [0, 1]."""
    return entropy(logits.log_softmax(1)) / math.log(logits.shape[1])


def warped_masks(masks: Tensor, warp: Warp, among: slice) -> Tensor:
    """Move the masks of the batch's images at `among` as those images were moved, at the masks' own resolution.

    Pixels that come from outside the image are void.
    """
    size, field = (masks.shape[-2], masks.shape[-1]), warp.displacement
    if field is not None:
        field = resized(field[among].movedim(3, 1), size).movedim(1, 3)
    own = replace(warp, affine=warp.affine[among], size=size, displacement=field)
    planes = (to_device(masks, warp.affine.device) - VOID).float().view(len(masks), -1, *size)
    return own.sample(planes, "nearest").add_(VOID).to(masks.dtype).view(masks.shape)


def shaped_for(labels: Tensor, logits: Tensor) -> Tensor:
    """Return masks as (N, *spatial), after checking that they fit the logits. They may be larger than the logits."""
    wanted = (len(logits), *logits.shape[2:])
    labels = labels[:, 0] if labels.dim() == logits.dim() and labels.shape[1] == 1 else labels
    if labels.shape[:1] != wanted[:1] or not stretches_to(logits.shape[1:], labels.shape[1:]):
        raise InputError(
            f"Outputs of shape {list(logits.shape)} need labels of {list(wanted)}, not {list(labels.shape)}."
        )
    return labels
