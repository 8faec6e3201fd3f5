"""Reading files in several threads, and one batch ahead."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from surefoot.core.cores import is_worker

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGEST_CHUNK = 256
_TIMED_ITEMS, _FEWEST_TO_TIME, _QUICK_SECONDS = 3, 31, 3e-4


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `work(item)` for each item, in order, using several threads if the first few items turn out to be slow.

    Quick work is mostly Python, where threads would only wait for the interpreter's lock.
    """
    if len(items) < 2 or is_worker():
        return list(map(work, items))
    if len(items) < _FEWEST_TO_TIME:
        return _pooled(work, items)
    timed = []
    for item in items[:_TIMED_ITEMS]:
        start = time.perf_counter()
        timed.append(work(item))
        if time.perf_counter() - start < _QUICK_SECONDS:
            return [*timed, *map(work, items[len(timed) :])]
    return timed + _pooled(work, items[_TIMED_ITEMS:])


def _pooled(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    threads = min(8, os.cpu_count() or 1)
    size = min(_LARGEST_CHUNK, 1 + len(items) // (4 * threads))
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(threads) as pool:
        return [result for done in pool.map(lambda chunk: [work(item) for item in chunk], chunks) for result in done]


def ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but a thread works on the next item while the caller uses the current one."""
    with ThreadPoolExecutor(1) as worker:
        pending = None
        for item in items:
            pending, ready = worker.submit(copy_context().run, function, item), pending
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()
