"""Tensors with a little JSON, in files that are whole or absent."""

import errno
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, reading

AnyPath = str | os.PathLike[str]


class Entry(NamedTuple):
    tensors: dict[str, Tensor]
    info: Any = None  # JSON


def read_entry(path: Path) -> Entry:
    """Raises OSError for a file that is missing, cut short or altered."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copied, since a mapped tensor would hold the file open.
            tensors, notes = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
        if notes["checksum"] == digest(tensors, notes["info"]):
            return Entry(tensors, json.loads(notes["info"]))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise OSError(errno.EIO, "it is damaged", str(path))


def entry_bytes(entry: Entry) -> bytes:
    tensors, info = _storable(entry.tensors), json.dumps(entry.info)
    content = safetensors.torch.save(tensors, {"info": info, "checksum": digest(tensors, info)})
    del tensors  # copies, and the join below makes one more
    # safetensors writes those two in any order, and equal entries should be equal files.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def write_entry(path: Path, entry: Entry) -> None:
    write_whole(path, entry_bytes(entry))


def write_whole(path: Path, content: bytes) -> None:
    """The file is either as it was or complete, whenever the process dies."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes], outdated: Iterable[Path] = ()) -> None:
    """Nothing changes until all is on the disk, and no outdated file is ever seen beside a new one."""
    partials = {path: _partial(path) for path in contents}
    try:
        for path, partial in partials.items():
            partial.write_bytes(contents[path])
        for path in outdated:
            path.unlink(missing_ok=True)
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: str, flag: str) -> None:
    """A file that the user names may be new, empty, or one of surefoot's with this mark at its start."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a plain file. Give {flag} a file's name.")
    with reading(path), path.open("rb") as file:
        start = file.read(len(mark) + 16)
        if start and mark.encode() not in start:
            raise InputError(f"{path} exists, and surefoot did not write it for {flag}. Give a new file.")


@contextmanager
def replacing(path: Path, flag: str) -> Iterator[Path]:
    """Yields a file to write, which takes the place of the one that the user named only if all goes well."""
    partial = _partial(target := path.resolve())
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Give {flag} another file.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")


def is_partial(name: str) -> bool:
    """Whether a file is what a killed writer leaves behind."""
    return re.fullmatch(r"\..+\.\d+\.\d+\.partial", name) is not None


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
