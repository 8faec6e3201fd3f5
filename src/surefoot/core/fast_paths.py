"""The switch for the fast paths, and the log of their fallbacks.

A fast path gives the results of a plain reference, up to rounding, in less time. docs/speed.md describes each one.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from surefoot.core.errors import unknown_name

FAST_PATHS = (
    "folding",
    "channels-last",
    "replay",
    "winograd",
    "recording",
    "torchscript",
    "worker-threads",
    "cuda-graph",
    "mapped-tensors",
    "allocator",
)
VARIABLE = "SUREFOOT_NO_FAST_PATHS"

_switched_off: ContextVar[frozenset[str]] = ContextVar("switched_off", default=frozenset())


@contextmanager
def no_fast_paths(*names: str) -> Iterator[None]:
    """Take the plain reference instead of the fast paths, in this thread and on the cluster workers that it uses.

    The results stay the same up to rounding, and so do the dropout masks. The environment variable
    `SUREFOOT_NO_FAST_PATHS` does the same for a whole process: set it to 1, or to names with commas between them.

    Args:
        *names: The fast paths to switch off, such as "folding" or "replay". By default all are switched off.

    Example:
        >>> import torch, surefoot
        >>> network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.5), torch.nn.Linear(12, 3))
        >>> predict, images = surefoot.MCDropout(network), torch.rand(4, 3, 2, 2)
        >>> with surefoot.no_fast_paths():
        ...     plain = predict(images)
        >>> torch.allclose(predict(images).probs, plain.probs, atol=1e-5)
        True
    """
    token = _switched_off.set(_switched_off.get() | _checked(names or FAST_PATHS, "fast path"))
    try:
        yield
    finally:
        _switched_off.reset(token)


def switched_off() -> frozenset[str]:
    """Return the names of the fast paths that `no_fast_paths` or the environment has switched off."""
    value = os.environ.get(VARIABLE, "").strip().lower()
    if value in ("", "0", "false", "no"):
        return _switched_off.get()
    names = FAST_PATHS if value in ("1", "true", "yes", "all") else [name.strip() for name in value.split(",")]
    return _switched_off.get() | _checked(names, f"fast path in {VARIABLE}")


def is_on(name: str) -> bool:
    """Return whether the fast path with this name may be taken."""
    return name not in switched_off()


def log_fallback(name: str, reason: str | Exception) -> None:
    """Say on the logger "surefoot", at level INFO, why a fast path is not taken."""
    if isinstance(reason, Exception):
        reason = f"it raised {type(reason).__name__}: {' '.join(str(reason).split())[:200].rstrip('.')}"
    logging.getLogger("surefoot").info("Falling back from the fast path '%s', because %s.", name, reason)


def _checked(names: Iterable[str], kind: str) -> frozenset[str]:
    for name in (chosen := frozenset(names)):
        if name not in FAST_PATHS:
            raise unknown_name(kind, name, FAST_PATHS)
    return chosen
