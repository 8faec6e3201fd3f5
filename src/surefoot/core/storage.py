"""Storing tensors with a little JSON, in files that are either complete or absent."""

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
import safetensors.numpy
import safetensors.torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, reading

AnyPath = str | os.PathLike[str]


class Entry(NamedTuple):
    """The content of one safetensors file of a cache or a guard: named tensors, and some JSON."""

    tensors: dict[str, Tensor]
    info: Any = None  # JSON


def read_entry(path: Path) -> Entry:
    """Read a file that `write_entry` wrote. Raise OSError if it is missing, cut short or altered."""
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
    """Return the content of an entry's file, with a checksum. Equal entries give equal bytes."""
    tensors, info = {name: each.cpu().contiguous() for name, each in entry.tensors.items()}, json.dumps(entry.info)
    content = _serialised(tensors, {"info": info, "checksum": digest(tensors, info)})
    del tensors  # free any copies, since the join below makes another
    # safetensors writes the metadata in any order, so the header is sorted.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def write_entry(path: Path, entry: Entry) -> None:
    write_whole(path, entry_bytes(entry))


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically: whenever the process dies, the file is either as it was or complete."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes], outdated: Iterable[Path] = ()) -> None:
    """Write several files, and delete the outdated ones, once all the new content is on the disk.

    No outdated file is ever seen beside a new one.
    """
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
    """Refuse to overwrite a file unless it is empty or has `mark` at its start. `flag` is the option that named it."""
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
    """Yield a temporary file to write, which replaces `path` only if the block ends without an error."""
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
    """Whether a file's name is that of a temporary file, such as a killed process leaves behind."""
    return re.fullmatch(r"\..+\.\d+\.\d+\.partial", name) is not None


def _serialised(tensors: Mapping[str, Tensor], notes: dict[str, str]) -> bytes:
    """safetensors writes small arrays several times quicker than tensors, and takes them even if they share memory."""
    try:
        return safetensors.numpy.save({name: each.numpy(force=True) for name, each in tensors.items()}, notes)
    except TypeError:  # NumPy lacks some types, such as bfloat16
        return safetensors.torch.save({name: each.detach().clone() for name, each in tensors.items()}, notes)


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with "prefix/" before each name, so that several groups can share one file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def grouped(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Split tensors by the prefixes that `prefixed` added."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        prefix, _, name = key.partition("/")
        groups.setdefault(prefix, {})[name] = tensor
    return groups
