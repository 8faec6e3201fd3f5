"""Balanced dropout masks: over 20 passes at p = 0.1, each unit is dropped in exactly two, chosen at random.

Each pass on its own has dropout's usual distribution, and the mean over the passes has less Monte Carlo error.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from surefoot.core.seeds import derive, reseed

_TABLE_VALUES = 1 << 20
_LONGEST_WINDOW = 1 << 10


@dataclass(frozen=True, eq=False)
class Mask:
    """The mask of one dropout call, in every pass. The first axis of `shape` runs over the images, in order."""

    seeds: Tensor
    site: int  # how many dropout calls come before it
    shape: tuple[int, ...]
    p: float
    passes: int
    dtype: torch.dtype = torch.float32

    def draw(self, passes: range) -> Tensor:
        """(len(passes), *shape), holding 0 and 1 / (1 - p): copies of windows of a table, placed by the seeds."""
        units = math.prod(self.shape) // len(self.seeds)
        pieces = math.ceil(units / _LONGEST_WINDOW)
        table = _table(self.passes, self.p, self.seeds.device, self.dtype)
        length = table.shape[1]
        starts = reseed(reseed(self.seeds, "dropout", self.site)[:, None] + torch.arange(pieces, device=table.device))
        rows = torch.arange(passes.start, passes.stop, device=table.device)[:, None] * length
        windows = table.view(-1).unfold(0, math.ceil(units / pieces), 1)
        values = windows.index_select(0, (rows + starts.view(-1) % (length - _LONGEST_WINDOW)).view(-1))
        return values.view(len(passes), len(self.seeds), -1)[..., :units].reshape(len(passes), *self.shape)


@lru_cache(maxsize=8)
def _table(passes: int, p: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    strata = _strata(passes)
    return ((strata >= p) / ((1 - p) or 1)).to(device, dtype)


@lru_cache(maxsize=2)
def _strata(passes: int) -> Tensor:
    """(passes, units) of uniform values. Each column has one in each of `passes` equal intervals, in random order."""
    generator = torch.Generator().manual_seed(derive(passes, "strata"))
    units = max(_TABLE_VALUES // passes, 8 * _LONGEST_WINDOW)
    order = torch.rand(units, passes, generator=generator).argsort()
    return ((order + torch.rand(units, 1, generator=generator)) / passes).T.contiguous()
