"""Cutting a large image into overlapping tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple


class Tile(NamedTuple):
    """One tile of an image. Each field has a slice for each axis. The tiles' cores cover the image exactly once."""

    window: tuple[slice, ...]  # the part of the image that the network sees
    core: tuple[slice, ...]  # the pixels of the image that lie deeper in this tile than in its neighbours
    core_in_window: tuple[slice, ...]  # the same pixels, counted from the window's corner


def tiles_of(size: Sequence[int], tile: Sequence[int], overlap: float) -> Iterator[Tile]:
    """Yield evenly spaced tiles that overlap by at least this share of a side. None reaches outside the image."""
    axes = [list(_spans(side, min(side, window), overlap)) for side, window in zip(size, tile, strict=True)]
    return (Tile(*zip(*spans, strict=True)) for spans in product(*axes))


def _spans(side: int, window: int, overlap: float) -> Iterator[tuple[slice, slice, slice]]:
    steps = min(side - window, math.ceil((side - window) / (window * (1 - overlap))))
    starts = [(side - window) * step // max(steps, 1) for step in range(steps + 1)]
    borders = [0, *((start + window + following) // 2 for start, following in pairwise(starts)), side]
    for start, (first, last) in zip(starts, pairwise(borders), strict=True):
        yield slice(start, start + window), slice(first, last), slice(first - start, last - start)
