"""Tuning glibc's allocator in surefoot's own processes, and handing unused pages back to the system.

With another C library, these functions do nothing.
"""

import ctypes
import mmap
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

from surefoot.core.fast_paths import is_on

Item = TypeVar("Item")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_GROWTH_IN_A_LOOP, _GROWTH_BETWEEN_STEPS = 64 << 20, 192 << 20  # the bytes of growth after which pages are released
_resident_after_release = 0


def keep_freed_memory() -> None:
    """Make glibc keep up to 512 MB of freed memory, so that new tensors need not fault their pages in again.

    This cannot be undone. Only the command and the workers of a local cluster call it; a library call never does.
    """
    if is_on("allocator") and (glibc := _glibc()):
        glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def releasing_memory_between(batches: Iterable[Item]) -> Iterator[Item]:
    """Yield the batches, and release unused pages whenever the process has grown since the first one.

    The small results of a batch land in the gaps that its large tensors left. The next batch's tensors then no longer
    fit there, so the heap grows although little of it is in use.
    """
    release_memory_if_grown()
    usual = 0
    for batch in batches:
        yield batch
        resident = _resident_bytes()
        usual = usual or resident
        if resident > usual + _GROWTH_IN_A_LOOP:
            release_memory()
            usual = 0


def release_memory_if_grown() -> None:
    """Release unused pages if the process has grown much since they were last released."""
    if _resident_bytes() > _resident_after_release + _GROWTH_BETWEEN_STEPS:
        release_memory()


def release_memory() -> None:
    """Hand the heap's unused pages back to the system. This changes none of the allocator's settings."""
    global _resident_after_release
    if glibc := _glibc():
        glibc.malloc_trim(0)
        _resident_after_release = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if _glibc() else 0


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and Path("/proc/self/statm").exists() else None
