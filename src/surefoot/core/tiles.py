"""Working through large arrays a tile at a time, so that all but the first step finds its numbers in the cache."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from surefoot.core.devices import round_size

LOG2_E = math.log2(math.e)  # on a CPU, `exp2` is nearly three times as quick as `exp`
LEAST_POWER = -125.99  # of 2. Below it floats lose digits, and a CPU is many times slower.

_VALUES = 1 << 18  # in a tile, at most


def tiles(*arrays: Tensor, narrowest: int = 1) -> Iterable[tuple[Tensor, ...]]:
    """Views of the same stretch of each array's last axis, as (tiles, ..., width): a tile for each thread.

    The first array sets the width. An accelerator, or an exported graph, gets all at once.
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
