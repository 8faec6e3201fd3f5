"""Finding images that are a training image again, but encoded anew or resized, so that their bytes differ.

Each image is reduced to a small grey thumbnail, and thumbnails are compared by their correlation. Two images are
near-copies if they correlate almost perfectly, far better than the image does with its other neighbours, and still do
so when they are read again and compared in more detail and in colour. The second condition matters where all images
look alike, as digits, X-rays and the parts on a production line do.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.data.decode import as_floats, prepare
from surefoot.data.threads import in_threads

_SIDE, _DETAILED_SIDE, _COLOUR_SIDE = 16, 64, 4
_MOST_DISTANCE, _MOST_DETAILED_DISTANCE = 0.02, 0.03  # a distance is 1 less the correlation
_NEIGHBOUR, _NEIGHBOUR_RATIO = 10, 5  # the tenth nearest image must be five times as far as a copy
_CHUNK, _MOST_PAIRS = 1024, 1 << 23
_LUMA = (0.299, 0.587, 0.114)


class NearCopy(NamedTuple):
    """The position of an image in its set, that of its original in the training set, and their correlation."""

    position: int
    original: int
    similarity: float


def has_pictures(images: ImageSet) -> bool:
    """Say whether a set's images have a height and a width. A Dataset may hold signals or flat vectors instead."""
    return images.images is not None and _pixels(images.images[0]).dim() >= 3


def fingerprints(images: ImageSet, advance: Callable[[int], None]) -> Tensor:
    """Return each image's thumbnail as a row with a mean of 0 and a length of 1. A blank image gives zeros."""
    column, rows = images.images, []
    assert column is not None
    for start in range(0, len(images), _CHUNK):
        positions = range(start, min(len(images), start + _CHUNK))
        if isinstance(column, Tensor):
            rows.append(_thumbnails(column[start : positions.stop].cpu()))
        else:
            rows.append(torch.cat(in_threads(partial(_thumbnail_at, column), positions)))
        advance(len(positions))
    return _standardised(torch.cat(rows))


def near_copies(images: ImageSet, prints: Tensor, train: ImageSet, train_prints: Tensor) -> list[NearCopy]:
    """Find the images that nearly copy a training image, the closest first. The prints are the sets' `fingerprints`."""
    neighbour = min(_NEIGHBOUR, (len(train) + 3) // 2, len(train))
    shortlist: list[tuple[int, int]] = []
    coarse, train_coarse = _halved(prints), _halved(train_prints)
    chunk = max(1, _MOST_PAIRS // len(train))
    closest = torch.cat([(rows @ train_coarse.T).amax(1) for rows in coarse.split(chunk)])
    for positions in (closest > 1 - _MOST_DISTANCE).nonzero()[:, 0].split(chunk):
        nearest, originals = (prints[positions] @ train_prints.T).topk(neighbour)
        apart = (1 - nearest[:, -1]) > _NEIGHBOUR_RATIO * (1 - nearest[:, 0]).clamp(min=1e-5)
        shortlist += zip(positions[apart].tolist(), originals[apart, 0].tolist(), strict=True)

    def compared(pair: tuple[int, int]) -> NearCopy:
        return NearCopy(*pair, _correlation(pixels_at(images, pair[0]), pixels_at(train, pair[1])))

    found = (each for each in in_threads(compared, shortlist) if each.similarity > 1 - _MOST_DETAILED_DISTANCE)
    return sorted(found, key=lambda each: -each.similarity)


def pixels_at(images: ImageSet, position: int) -> Tensor:
    """Read an image as (channels, height, width) floats, without any preprocessing. A volume gives its middle slice."""
    assert images.images is not None
    return _planes(_pixels(images.images[position])[None].cpu())[0]


def _pixels(image: Any) -> Tensor:
    return image if isinstance(image, Tensor) else prepare(image, Preprocess(any_range=True))


def _thumbnail_at(column: Any, position: int) -> Tensor:
    """A JPEG file can be decoded at a fraction of its size. Any fault in one is left for its usual reader to name."""
    if isinstance(column, Lazy) and column.file_of:
        file = column.file_of(column.keys[position])
        if file.suffix.lower() in (".jpg", ".jpeg"):
            with suppress(OSError), Image.open(file, formats=["JPEG"]) as image:
                image.draft(None, (_DETAILED_SIDE, _DETAILED_SIDE))
                return _thumbnail(ImageOps.exif_transpose(image))
    return _thumbnail(column[position])


def _thumbnail(image: Any) -> Tensor:
    if isinstance(image, Image.Image) and image.mode in ("RGB", "L"):  # Pillow is quicker than torch on one image
        small = image.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.asarray(small).reshape(1, -1) / 255)
    return _thumbnails(_pixels(image)[None].cpu())


def _planes(pixels: Tensor) -> Tensor:
    return as_floats(pixels if pixels.dim() == 4 else pixels[:, :, pixels.shape[2] // 2])


def _grey(planes: Tensor) -> Tensor:
    if planes.shape[1] != 3:
        return planes.mean(1, keepdim=True)
    return (planes * planes.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)


def _thumbnails(pixels: Tensor) -> Tensor:
    return _shrunk(_grey(_planes(pixels)), (_SIDE, _SIDE))


def _shrunk(planes: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(planes, size, mode="bilinear", antialias=True).flatten(1)


def _standardised(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(1, keepdim=True), eps=1e-3)


def _halved(prints: Tensor) -> Tensor:
    """Return fingerprints of half the side, which rule most images out at a quarter of the cost."""
    return _standardised(functional.avg_pool2d(prints.view(-1, 1, _SIDE, _SIDE), 2).flatten(1))


def _correlation(first: Tensor, second: Tensor) -> float:
    """Compare two images in grey, as finely as both allow, and coarsely in colour, which JPEG blurs. Give the lower."""
    height, width = (min(_DETAILED_SIDE, first.shape[axis], second.shape[axis]) for axis in (1, 2))
    views = [[_shrunk(_grey(each[None]), (height, width)) for each in (first, second)]]
    if len(first) == len(second):
        views.append([_shrunk(each[None], (_COLOUR_SIDE, _COLOUR_SIDE)) for each in (first, second)])
    return min(1.0, *(float(_standardised(torch.cat(view)).prod(0).sum()) for view in views))
