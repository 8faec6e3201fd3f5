"""Randomness that derives from (seed, purpose, image id), so batch size, order and device never change a result."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_SMALLEST_TABLE = 1 << 21
_POSITIVE = (1 << 62) - 1


def derive(seed: int, *purpose: object) -> int:
    """An independent, non-negative seed for one purpose."""
    return int.from_bytes(_hash(seed, *purpose).digest()) & _POSITIVE


def image_seeds(seed: int, ids: Iterable[str], *purpose: object) -> Tensor:
    """`derive(seed, *purpose, id)` for each id."""
    start, hashes = _hash(seed, *purpose, ""), bytearray()
    for name in ids:
        state = start.copy()
        state.update(name.encode(errors="replace"))
        hashes += state.digest()
    return torch.from_numpy(np.frombuffer(hashes, ">i8") & _POSITIVE)


def content_seeds(seed: int, images: Tensor) -> Tensor:
    """A seed for each image from its pixels alone, worked out where they are."""
    bits = images.float().contiguous().flatten(1).view(torch.int32)
    return reseed((bits * _place_weights(bits.shape[1], bits.device)).sum(1) & _POSITIVE, seed)


@lru_cache(maxsize=2)
def _place_weights(count: int, device: torch.device) -> Tensor:
    return reseed(torch.arange(count, device=device), "places") | 1


def _hash(*parts: object) -> hashlib.blake2b:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=8)


def reseed(seeds: Tensor, *purpose: object) -> Tensor:
    """Independent seeds for one purpose, one for each seed given (multiply and xor-shift mixing)."""
    mixed = seeds ^ derive(0, *purpose)
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        mixed = (mixed * multiplier) & _POSITIVE
        mixed = mixed ^ (mixed >> 31)
    return mixed


def normal(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal values, (len(seeds), *shape), on the seeds' device. Each row depends on its seed alone."""
    return _windows(torch.randn, seeds, shape)


def uniform(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Like `normal`, on [0, 1). Use `reseed` between two draws that must be independent."""
    return _windows(torch.rand, seeds, shape)


def _windows(draw: Callable[..., Tensor], seeds: Tensor, shape: Sequence[int]) -> Tensor:
    # Each image copies its own window of one long random table: a memory copy where a generator an image is slow.
    count = math.prod(shape)
    length = max(_SMALLEST_TABLE, 2 << count.bit_length())
    windows = _table(draw, length, seeds.device).unfold(0, count, 1)
    return windows.index_select(0, seeds % len(windows)).view(len(seeds), *shape)


@lru_cache(maxsize=4)
def _table(draw: Callable[..., Tensor], length: int, device: torch.device) -> Tensor:
    return draw(length, generator=torch.Generator().manual_seed(derive(length, draw.__name__))).to(device)
