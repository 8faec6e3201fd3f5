"""Getting glibc's allocator to keep freed memory for reuse, but no more of it than a batch needs."""

import ctypes
import mmap
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

Item = TypeVar("Item")

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for the two settings
_CREEP, _LEFT_OVER = 64 << 20, 192 << 20
_trimmed_to = 0  # bytes


@cache
def reuse_freed_memory() -> None:
    """By default large blocks go back to the system, and each new tensor pays to fault its pages in again."""
    if glibc := _glibc():
        glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(_TRIM_THRESHOLD, 512 << 20)


def reuse_large_blocks() -> None:
    """The same without changing a setting: glibc keeps large blocks once it has seen one as large freed."""
    torch.empty(31 << 20, dtype=torch.uint8)


def releasing_memory_between(batches: Iterable[Item]) -> Iterator[Item]:
    """The few numbers kept of each batch land in the holes that its tensors left, so the next batch's no longer
    fit and the heap creeps up. Whenever it has, or earlier work has left many holes, their pages are handed back."""
    release_memory_if_grown()
    usual = 0
    for batch in batches:
        yield batch
        resident = _resident()
        usual = usual or resident
        if resident > usual + _CREEP:
            release_memory()
            usual = 0


def release_memory_if_grown() -> None:
    if _resident() > _trimmed_to + _LEFT_OVER:
        release_memory()


def release_memory() -> None:
    global _trimmed_to
    if glibc := _glibc():
        glibc.malloc_trim(0)
        _trimmed_to = _resident()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if _glibc() else 0


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and Path("/proc/self/statm").exists() else None
