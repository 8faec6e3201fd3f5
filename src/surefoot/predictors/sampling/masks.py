"""Balanced dropout masks: over 20 passes at p = 0.1, each unit is dropped in exactly two, chosen at random.

Each pass on its own has dropout's usual distribution, and the mean over the passes has less Monte Carlo error.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from surefoot.core.seeds import derive, reseed

_TABLE_VALUES = 1 << 20
_LONGEST_WINDOW = 1 << 10


@dataclass(frozen=True, eq=False)
class DropoutMask:
    """The masks of one dropout call in all passes. The first axis of `shape` runs over the images, in order."""

    seeds: Tensor
    site: int  # which dropout call of the forward pass this is, from 1
    shape: tuple[int, ...]
    p: float
    passes: int
    dtype: torch.dtype = torch.float32

    def draw(self, passes: range) -> Tensor:
        """Return the (len(passes), *shape) masks of these passes, which hold 0 and 1 / (1 - p).

        They are copied from windows of one shared random table, and an image's seed decides where its windows start.
        """
        table = _table(self.passes, self.p, self.seeds.device, self.dtype)
        units = math.prod(self.shape) // len(self.seeds)
        windows = table.view(-1).unfold(0, math.ceil(units / self._starts.shape[1]), 1)
        rows = torch.arange(passes.start, passes.stop, device=table.device)[:, None] * table.shape[1]
        values = windows.index_select(0, (rows + self._starts.view(-1)).view(-1))
        return values.view(len(passes), len(self.seeds), -1)[..., :units].reshape(len(passes), *self.shape)

    @cached_property
    def _starts(self) -> Tensor:
        """The (images, windows) offsets. A large mask is made of several windows, so the table stays small."""
        count = math.ceil(math.prod(self.shape) / len(self.seeds) / _LONGEST_WINDOW)
        seeds = reseed(self.seeds, "dropout", self.site)[:, None] + torch.arange(count, device=self.seeds.device)
        return reseed(seeds) % (_strata(self.passes).shape[1] - _LONGEST_WINDOW)


@lru_cache(maxsize=8)
def _table(passes: int, p: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    return ((_strata(passes) >= p) / ((1 - p) or 1)).to(device, dtype)


@lru_cache(maxsize=2)
def _strata(passes: int) -> Tensor:
    """Return (passes, units) uniform values. A column has one in each of `passes` equal intervals, in random order."""
    generator = torch.Generator().manual_seed(derive(passes, "strata"))
    units = max(_TABLE_VALUES // passes, 8 * _LONGEST_WINDOW)
    order = torch.rand(units, passes, generator=generator).argsort()
    return ((order + torch.rand(units, 1, generator=generator)) / passes).T.contiguous()
