"""Working through large arrays a tile at a time, so that all but the first step finds its numbers in the cache."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from surefoot.core.devices import round_size

LOG2_E = math.log2(math.e)  # on a CPU, `exp2` is nearly three times as quick as `exp`
LEAST_POWER = -125.99  # below this power of 2, floats are denormal and a CPU is many times slower

_VALUES = 1 << 18  # the most values in a tile


def tiles(*arrays: Tensor, narrowest: int = 1) -> Iterable[tuple[Tensor, ...]]:
    """Cut the arrays along their last axis, and yield matching (tiles, ..., width) views with one tile for each thread.

    The width is chosen so that a tile of the first array fits in the cache, and is at least `narrowest`. On an
    accelerator, or during an export, the whole arrays are yielded as one tile.
    """
    first, count = arrays[0], torch.get_num_threads()
    if not first.is_cpu or torch.compiler.is_exporting():
        return [tuple(each[None] for each in arrays)]
    width = max(narrowest, round_size(_VALUES / first.shape[:-1].numel()))
    steps, left = divmod(first.shape[-1], count * width)

    def views(array: Tensor) -> list[Tensor]:
        whole, rest = array.split([steps * count * width, left], dim=-1)
        return [*whole.unflatten(-1, (steps, count, width)).movedim((-3, -2), (0, 1)), *([rest[None]] if left else [])]

    return zip(*map(views, arrays), strict=True)
