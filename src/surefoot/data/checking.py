"""Whether image files are read, checked and hashed when their set is opened, or only when each is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEFERRED = ContextVar("deferred", default=False)


@contextmanager
def deferring_checks() -> Iterator[None]:
    """Sets that are opened inside only list their images, and have no digests.

    A run must refuse a damaged image before it starts. A guard instead refers that image and answers the others.
    """
    token = _DEFERRED.set(True)
    try:
        yield
    finally:
        _DEFERRED.reset(token)


def checks_are_deferred() -> bool:
    return _DEFERRED.get()
