"""Reading in threads."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 256


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """In order. Chunks keep the pool's own cost low where each item is quick."""
    threads = min(8, os.cpu_count() or 1)
    size = min(_CHUNK, 1 + len(items) // threads)
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(threads) as pool:
        return [result for done in pool.map(lambda chunk: [work(item) for item in chunk], chunks) for result in done]


def ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, working on the next item while the caller works on this one."""
    with ThreadPoolExecutor(1) as worker:
        pending = None
        for item in items:
            pending, ready = worker.submit(function, item), pending
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()
