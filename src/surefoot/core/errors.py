"""`InputError`, which means that the input is at fault, and helpers for wording its messages."""

import difflib
import errno
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """The input is at fault. The message names the file, the cause and the mend; the CLI exits with status 2."""


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names for a message, and say how many more there are."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, suggesting the nearest."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    mend = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from {some(choices, 20)}."
    return InputError(f"Unknown {kind} '{name}'. {mend}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {module}. Run: pip install 'surefoot[{extra}]'") from error


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn an OSError inside the block into an InputError that names the user's file."""
    try:
        yield
    except OSError as error:
        name = error.filename or source
        raise InputError(f"{name} cannot be read ({error.strerror or error}).") from error


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is a failure to allocate memory on the host or on a device."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    # On the host, torch raises a plain RuntimeError.
    said = f"{type(error).__name__} {error}" if isinstance(error, RuntimeError) else ""
    signs = "OutOfMemory|out of memory|can't allocate memory|not enough memory|bad_alloc"
    return bool(re.search(signs, said)) or is_out_of_memory(error.__cause__ or error.__context__)


def printable(text: str) -> str:
    """Replace the control characters in a user's text by spaces, so that it is safe to print in a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
