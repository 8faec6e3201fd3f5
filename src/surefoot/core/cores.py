"""Gives each core a whole piece of work, where torch would share each small operator among them all.

Torch's threads wait for each other after every operator, and stand idle during Python and during the operators that
have no parallel form. Pieces that are worked on side by side lose none of that time.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache, partial
from typing import TypeVar

import torch

from surefoot.core.fast_paths import is_on

Item = TypeVar("Item")
Result = TypeVar("Result")
Step = Callable[[], None]  # adds the result of some work to what is being collected

_MOST_WORKERS = 8  # more would mostly wait for the interpreter's lock
_LARGE_BYTES = 30 << 20

_lock = threading.Lock()
_this_thread = threading.local()


def worker_count() -> int:
    """Return how many threads `across_cores` may use."""
    return min(torch.get_num_threads(), _MOST_WORKERS) if is_on("worker-threads") else 1


def is_worker() -> bool:
    """Say whether this is one of the threads of `across_cores`, which keep all the cores busy already."""
    return hasattr(_this_thread, "is_worker")


def across_cores(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> Generator[Result, None, None]:
    """Do what `map` does, without gradients, on as many threads as torch may use. Few results are held at a time.

    Args:
        work: It must change nothing that its other calls read.
        items: Each should take some milliseconds.
        device: Where the work's tensors are. On an accelerator, the items simply take turns.
    """
    if device.type != "cpu" or torch.compiler.is_compiling() or min(workers := worker_count(), len(items)) < 2:
        yield from map(work, items)
        return
    is_inference, pending = torch.is_inference_mode_enabled(), deque[Future[Result]]()

    def in_worker(item: Item) -> Result:
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(item)

    try:
        for item in items:
            pending.append(_submit(workers, partial(copy_context().run, in_worker, item)))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([each for each in pending if not each.cancel()])


def side_by_side(work: Callable[[Item], Iterable[Step]], items: Sequence[Item]) -> Generator[Item, None, None]:
    """Work on several items at once on a CPU, and take the steps that the work returns one at a time, in order.

    The workers take the steps too, since an operator in the caller's thread would set torch's own threads against them.
    Each item is yielded once its steps have been taken.
    """
    ready, turn, lock = dict[int, Iterable[Step]](), 0, threading.Lock()

    def in_worker(number: int) -> Item:
        nonlocal turn
        ready[number] = work(items[number])
        with lock:  # No worker waits for its turn: whichever finds the next steps ready takes them.
            while turn in ready:
                for step in ready.pop(turn):
                    step()
                turn += 1
        return items[number]

    return across_cores(in_worker, range(len(items)), torch.device("cpu"))


def _submit(workers: int, work: Callable[[], Result]) -> Future[Result]:
    """Hand the work to the pool. Python closes pools when the main thread ends, and later callers do it themselves."""
    try:
        return _pool(workers).submit(work)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    done = Future[Result]()
    done.set_result(work())
    return done


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    # glibc returns freed pages to the system until it has seen a large block freed. Without this one, which is never
    # touched, faulting each piece's pages in again would take half as long as the work.
    torch.empty(_LARGE_BYTES, dtype=torch.uint8, device="cpu")
    return ThreadPoolExecutor(workers, "surefoot", _use_one_thread)


def _use_one_thread() -> None:
    """Limit torch in this thread alone. That also sets the default of new threads, so another thread restores it."""
    _this_thread.is_worker = True
    with _lock:
        restore = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restore.start()
        restore.join()


def _forget_threads() -> None:
    """A forked child has none of its parent's threads."""
    global _lock
    _lock = threading.Lock()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_forget_threads)
