"""Decoding images and putting them into batches. Runs and guards both do so here."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from surefoot.core.columns import join
from surefoot.core.devices import to_device
from surefoot.core.errors import InputError
from surefoot.core.images import Batch, Column, Lazy
from surefoot.data.decode import as_floats
from surefoot.data.threads import ahead, in_threads

Chunk = TypeVar("Chunk")
Loaded = TypeVar("Loaded")


def decode_and_stack(
    decode: Callable[[int], Tensor], positions: Sequence[int]
) -> list[tuple[list[int], Tensor | InputError]]:
    """Decode images in threads, and stack the neighbours that have the same shape and dtype.

    Args:
        decode: Returns the (channels, *spatial) pixels of the image at a position, or raises an InputError.
        positions: The images to decode.

    Returns:
        Pairs of positions and their (N, channels, *spatial) pixels, in the order given. An image that cannot be
        decoded has a pair of its own, with the error in place of the pixels: a run raises it, and a guard refers
        that image and answers the others.
    """

    def attempt(position: int) -> Tensor | InputError:
        try:
            return decode(position)
        except InputError as error:
            return error

    def stacking_key(pair: tuple[int, Tensor | InputError]) -> object:
        position, image = pair
        return (image.shape, image.dtype) if isinstance(image, Tensor) else position

    stacks: list[tuple[list[int], Tensor | InputError]] = []
    for _, neighbours in groupby(zip(positions, in_threads(attempt, positions), strict=True), stacking_key):
        places, images = zip(*neighbours, strict=True)
        stacks.append((list(places), torch.stack(images) if isinstance(images[0], Tensor) else images[0]))
    return stacks


def prefetched(load: Callable[[Chunk], Loaded], chunks: Sequence[Chunk], is_slow: bool = True) -> Iterator[Loaded]:
    """Load each chunk in turn. If loading is slow, the next one is loaded in a thread while this one is being used."""
    return ahead(load, chunks) if is_slow and len(chunks) > 1 else map(load, chunks)


def gather(column: Column | None, positions: Tensor) -> Any:
    """Return a column's entries at these positions: stacked if they are tensors of one shape, and else as a list."""
    if column is None or isinstance(column, Tensor):
        return None if column is None else column.index_select(0, to_device(positions, column.device))
    items = (in_threads if isinstance(column, Lazy) else map)(column.__getitem__, positions.tolist())
    return join([item[None] if isinstance(item, Tensor) else [item] for item in items])


def make_batch(
    device: torch.device,
    positions: Tensor,
    blocks: Tensor,
    seeds: Tensor,
    *,
    pixels: Tensor | None = None,
    outputs: Sequence[Any] = (),
    targets: Any = None,
) -> Batch:
    """Move a batch's columns to the device, and turn its pixels into floats. `Batch` describes each column."""

    def moved(column: Any) -> Any:
        return to_device(column, device) if isinstance(column, Tensor) else column

    images = None if pixels is None else as_floats(moved(pixels))
    targets = moved(targets) if isinstance(targets, Tensor) and targets.dim() == 1 else targets
    return Batch(images, targets, positions, moved(blocks), moved(seeds), tuple(map(moved, outputs)) or None)
