"""A lock for each guard, so that threads can share a guard, and a process can fork while one is in use."""

import os
from threading import RLock
from weakref import WeakKeyDictionary

import torch

_LOCKS: "WeakKeyDictionary[object, RLock]" = WeakKeyDictionary()
_REGISTRY = RLock()
_held_for_fork: list[RLock] = []


def lock_of(guard: object) -> RLock:
    """Return the guard's lock. Hold it while answering, since hooks record the features of one batch at a time."""
    with _REGISTRY:
        return _LOCKS.setdefault(guard, RLock())


def _before_fork() -> None:
    """Wait for the batches under way, so that the child inherits no guard that is in the middle of one."""
    _REGISTRY.acquire()
    for lock in list(_LOCKS.values()):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _REGISTRY.release()


def _in_child() -> None:
    """Limit torch to one thread, as DataLoader does: OpenMP's threads do not survive a fork, and torch would hang."""
    _after_fork()
    if _LOCKS:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
