"""One setting of the C allocator, which matters as much as any kernel when tensors are small."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for the two settings


@cache
def reuse_freed_memory() -> None:
    """By default glibc hands large blocks back to the system, and each new tensor pays to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 512 << 20)
