"""Leaving the caller's process as it was found, also when several threads call surefoot at once."""

import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

# The environment variables that torch's compiler and scikit-learn set when they are imported.
_SET_ON_IMPORT = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")

_lock = threading.RLock()
_generator_lock = threading.RLock()
_added_to_path: list[str] = []


class SharedChange:
    """A temporary change to a process-wide setting. The first thread to enter makes it, and the last one undoes it.

    If each thread saved and restored the setting itself, one would undo the change while another still relied on it.

    Args:
        change: Returns a context manager that makes the change and undoes it.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change, self._undo, self._users = change, ExitStack(), 0

    def __enter__(self) -> None:
        with _lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def library_call() -> Iterator[None]:
    """Mark a public call, as a decorator or a `with` block. When the last one ends, what its imports did is undone.

    Libraries that are imported on demand add warning filters and environment variables, and a user's file.py adds its
    folder to `sys.path`.
    """
    with _IMPORTS:
        yield


def add_to_path(folder: Path) -> None:
    """Let the modules in this folder be imported until the current `library_call` ends."""
    with _lock:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            _added_to_path.append(str(folder))


@contextmanager
def _undoing_imports() -> Iterator[None]:
    filters: Any = warnings.filters
    known, modules, paths = list(filters), len(sys.modules), len(_added_to_path)
    unset = [name for name in _SET_ON_IMPORT if name not in os.environ]
    try:
        yield
    finally:
        while len(_added_to_path) > paths:
            with suppress(ValueError):
                sys.path.remove(_added_to_path.pop())
        for name in unset:
            os.environ.pop(name, None)
        # If nothing was imported, a new filter is the work of another of the caller's threads, and it stays.
        if len(sys.modules) != modules:
            filters[:] = [each for each in filters if each in known]


_IMPORTS = SharedChange(_undoing_imports)


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Ignore all warnings. If two threads overlap in `warnings.catch_warnings` instead, they stay ignored for ever."""
    filters: Any = warnings.filters
    ignore_all = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore_all)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ignore_all)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Restore the global random generators of Python, and of NumPy and torch (on the CPU) if they are imported.

    Threads take turns. Otherwise the second would save, and later restore, a state that the first had advanced.
    """
    with _generator_lock, ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _renew_locks() -> None:
    """A forked child lacks the threads that held the locks."""
    global _lock, _generator_lock
    _lock, _generator_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_renew_locks)
