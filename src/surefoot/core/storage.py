"""Tensors with a little JSON, in files that are whole or absent."""

import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor


class Entry(NamedTuple):
    tensors: dict[str, Tensor]
    info: Any = None  # JSON


def read_entry(path: Path) -> Entry:
    with safetensors.safe_open(path, "pt") as file:
        # Copied, since a mapped tensor would hold the file open.
        return Entry({name: file.get_tensor(name).clone() for name in file.keys()}, json.loads(file.metadata()["info"]))  # noqa: SIM118


def write_entry(path: Path, entry: Entry) -> None:
    write_whole(path, safetensors.torch.save(_storable(entry.tensors), {"info": json.dumps(entry.info)}))


def write_whole(path: Path, content: bytes) -> None:
    """The file is either as it was or complete, whenever the process dies."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # safetensors refuses tensors that are strided or share memory.
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def grouped(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Undoes `prefixed`, for all prefixes."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        prefix, _, name = key.partition("/")
        groups.setdefault(prefix, {})[name] = tensor
    return groups
