"""Content hashes, which are the keys of the cache."""

import hashlib
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import Field, fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# The metadata of a dataclass field that is hashed only if it differs from its default. Adding such a field leaves
# existing keys valid, so cached trained weights are kept.
OPTIONAL = {"digest": "only where set"}

_CRC_BYTES = 1 << 21
_PLAIN = {str, int, float, bool, type(None)}


def digest(*parts: Any) -> str:
    """A hash of plain values, bytes, arrays and modules, in any nesting of sequences, mappings and dataclasses."""
    state = hashlib.sha256()
    _feed(parts, state.update)
    return state.hexdigest()[:32]


def checksums(values: Tensor) -> list[Any]:
    """Return a CRC of each 2 MB of a tensor. Hashing those is much quicker than hashing a large tensor itself."""
    data = as_bytes(values)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(zlib.crc32, (data[at : at + _CRC_BYTES] for at in range(0, len(data), _CRC_BYTES)))
        return [values.dtype, values.shape, list(sums)]


def as_bytes(values: Tensor) -> memoryview:
    try:
        array = values.cpu().contiguous().numpy(force=True)
    except TypeError:  # NumPy lacks some types, such as bfloat16. For the others it is quicker than torch.
        array = values.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return array.reshape(-1).view(np.uint8).data


def _feed(value: Any, add: Callable[[bytes | memoryview], None]) -> None:
    """Pass the bytes that stand for a value to `add`."""
    if type(value) in _PLAIN:  # the commonest values skip the slower tests below
        add(f"{value!r};".encode())
    elif isinstance(value, list | tuple):
        add(b"[%d" % len(value))
        for item in value:
            _feed(item, add)
    elif isinstance(value, Tensor):
        add(f"{value.dtype}{tuple(value.shape)}".encode())
        add(as_bytes(value))
    elif isinstance(value, np.ndarray):  # its repr rounds, and leaves out the middle
        _feed([value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()], add)
    elif isinstance(value, nn.Module):
        _feed([repr(value), value.state_dict()], add)
    elif isinstance(value, bytes):
        add(b"%d:" % len(value))
        add(value)
    elif is_dataclass(value):
        kind: type = type(value)
        held = ((field, getattr(value, field.name)) for field in _compared_fields(kind))
        _feed([(field.name, each) for field, each in held if field.metadata != OPTIONAL or each != field.default], add)
    elif isinstance(value, Mapping):
        _feed(sorted(value.items(), key=lambda item: str(item[0])), add)
    else:
        add(f"{value!r};".encode())


@cache
def _compared_fields(kind: Any) -> list[Field[Any]]:
    """Return the fields of a dataclass that are hashed, in the order that a mapping's keys would have."""
    return sorted((field for field in fields(kind) if field.compare), key=lambda field: field.name)
