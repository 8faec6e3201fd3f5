"""Random numbers that depend only on the run's seed, their purpose and the image's id.

The batch size, the order of the images and the device therefore never change a result.
"""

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
    """Return a non-negative seed for one purpose, independent of those for any other purpose."""
    return int.from_bytes(_hash(seed, *purpose).digest()) & _POSITIVE


def image_seeds(seed: int, ids: Iterable[str], *purpose: object) -> Tensor:
    """Return `derive(seed, *purpose, id)` for each id, as one int64 tensor."""
    start, hashes = _hash(seed, *purpose, ""), bytearray()
    for name in ids:
        state = start.copy()
        state.update(name.encode(errors="replace"))
        hashes += state.digest()
    return torch.from_numpy(np.frombuffer(hashes, ">i8") & _POSITIVE)


def content_seeds(seed: int, images: Tensor) -> Tensor:
    """Return a seed for each image that depends only on its pixels. It is computed on the images' device."""
    bits = images.float().contiguous().flatten(1).view(torch.int32)
    return reseed((bits * _place_weights(bits.shape[1], bits.device)).sum(1) & _POSITIVE, seed)


@lru_cache(maxsize=2)
def _place_weights(count: int, device: torch.device) -> Tensor:
    return reseed(torch.arange(count, device=device), "places") | 1


def _hash(*parts: object) -> hashlib.blake2b:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=8)


def reseed(seeds: Tensor, *purpose: object) -> Tensor:
    """Return a new seed for each given seed, independent of those for any other purpose (multiply and xor-shift)."""
    mixed = seeds ^ derive(0, *purpose)
    for multiplier in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        mixed *= multiplier
        mixed &= _POSITIVE
        mixed ^= mixed >> 31
    return mixed


def normal(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Return (len(seeds), *shape) standard normal values on the seeds' device. Each row depends on its seed alone."""
    return _windows(torch.randn, seeds, shape)


def uniform(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Like `normal`, but uniform on [0, 1). Use `reseed` between two draws that must be independent."""
    return _windows(torch.rand, seeds, shape)


def _windows(draw: Callable[..., Tensor], seeds: Tensor, shape: Sequence[int]) -> Tensor:
    # Each image copies its own window of one long random table, which is much quicker than a generator for each image.
    count = math.prod(shape)
    length = max(_SMALLEST_TABLE, 2 << count.bit_length())
    windows = _table(draw, length, seeds.device).unfold(0, count, 1)
    return windows.index_select(0, seeds % len(windows)).view(len(seeds), *shape)


@lru_cache(maxsize=4)
def _table(draw: Callable[..., Tensor], length: int, device: torch.device) -> Tensor:
    return draw(length, generator=torch.Generator().manual_seed(derive(length, draw.__name__))).to(device)
