"""A number for each image, by which it is known again in another set on another day."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.images import ImageSet, Lazy
from surefoot.core.seeds import content_seeds, image_seeds, reseed
from surefoot.data.copies import VARIED_ROW, is_rounded

_SAMPLED = 4096  # values of a map
_SATURATED = 9.0  # beyond this logit, float32 probabilities are so coarse that different images share them
_FIRST_ROWS = 32


def fingerprints(images: ImageSet) -> Tensor:
    """Return (N,) int64 numbers that are equal for copies of an image. No image can be recovered from them.

    An image is known by its content, and saved outputs by their values. Names and labels may change.
    """
    column = images.outputs[0] if images.outputs else None
    if isinstance(column, Tensor) and column.dim() == 2:
        return _of_rows(images, column.cpu())
    if isinstance(column, Tensor):
        values = column.flatten(1)
        return content_seeds(0, values[:, :: 1 + values.shape[1] // _SAMPLED]).cpu()
    if isinstance(column, Lazy) and hasattr(column.keys[0], "checksum"):  # a map in a file of its own
        return image_seeds(0, (f"{name} {key.checksum}" for name, key in zip(images.ids, column.keys, strict=True)))
    return of_digests(images.digests)


def of_digests(digests: Sequence[bytes]) -> Tensor:
    """Return the fingerprints of the images that have these content digests."""
    return image_seeds(0, (each.hex() for each in digests))


def _of_rows(images: ImageSet, logits: Tensor) -> Tensor:
    """Rounded or saturated outputs are shared by different images, so those rows are told apart by their names.

    A row without a name is known by all the rows up to it. That still recognises a file to which rows were added.
    """
    rows = logits[:, : 2 * VARIED_ROW].float()
    own, ordered = content_seeds(0, rows), torch.from_numpy(np.sort(rows.numpy()))  # NumPy sorts more quickly
    is_new = torch.cat([torch.ones(len(rows), 1, dtype=torch.bool), ordered.diff() != 0], 1)
    fractions = (is_new & (ordered != ordered.round())).sum(1)
    is_telling = fractions >= VARIED_ROW
    if not is_telling.all() and not is_rounded(_largest_fractions(logits[:1000])):
        is_moderate = rows.abs().where(rows != rows.round(), 0).amax(1) < _SATURATED
        is_telling = (fractions > 2) | ((fractions > 0) & is_moderate)
    if is_telling.all():
        return own
    if images.ids[0] != "0":
        return own.where(is_telling, own ^ image_seeds(0, images.ids))
    so_far = reseed(own ^ reseed(torch.arange(len(own)), "row"), "rows").cumsum(0)
    return own.where(is_telling, reseed(so_far ^ reseed(so_far[:_FIRST_ROWS][-1], "start"), "rows"))


def _largest_fractions(logits: Tensor) -> NDArray[np.float64]:
    """Each row's three largest values, without the columns of whole numbers, which are a class or a constant."""
    logits = logits[:, (logits != logits.round()).any(0)]
    return logits.topk(min(3, logits.shape[1])).values.double().numpy()
