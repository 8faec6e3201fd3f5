"""Content hashes, which are the keys of the cache."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# The metadata of a dataclass field that is hashed only if it differs from its default. Adding such a field leaves
# existing keys valid, so cached trained weights are kept.
OPTIONAL = {"digest": "only where set"}

_CRC_BYTES = 1 << 21


def digest(*parts: Any) -> str:
    """A hash of plain values, bytes, arrays and modules, in any nesting of sequences, mappings and dataclasses."""
    state = hashlib.sha256()
    for piece in _pieces(parts):
        state.update(piece)
    return state.hexdigest()[:32]


def checksums(values: Tensor) -> list[Any]:
    """Return a CRC of each 2 MB of a tensor. Hashing those is much quicker than hashing a large tensor itself."""
    data = _bytes(values)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(zlib.crc32, (data[at : at + _CRC_BYTES] for at in range(0, len(data), _CRC_BYTES)))
        return [values.dtype, values.shape, list(sums)]


def _bytes(values: Tensor) -> memoryview:
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield _bytes(value)
    elif isinstance(value, np.ndarray):  # its repr rounds, and leaves out the middle
        yield from _pieces([value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()])
    elif isinstance(value, nn.Module):
        yield from _pieces([repr(value), value.state_dict()])
    elif isinstance(value, bytes):
        yield b"%d:" % len(value)
        yield value
    elif is_dataclass(value):
        counted = [field for field in fields(value) if field.compare]
        unset = [
            field for field in counted if field.metadata == OPTIONAL and getattr(value, field.name) == field.default
        ]
        yield from _pieces({field.name: getattr(value, field.name) for field in counted if field not in unset})
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _pieces(item)
    else:
        yield f"{value!r};".encode()
