"""Reporting the errors of code that is not ours: the user's own, or a library's on the user's input."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefoot.core.errors import InputError


def summarise(error: BaseException) -> str:
    """Return an error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@contextmanager
def as_input_error(failure: str) -> Iterator[None]:
    """Turn any error inside the block into an InputError that starts with the words in `failure`."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):  # for the latter, the caller tries a smaller batch
        raise
    except Exception as error:
        raise InputError(f"{failure} ({summarise(error)}).") from error
