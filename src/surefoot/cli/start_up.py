"""What keeps a command quick to start, and quick to refuse."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from surefoot.core.errors import InputError, reading


@contextmanager
def starting_up() -> Iterator[None]:
    """What imports make lives to the end. The garbage collector would spend a quarter of a short command on it."""
    with ExitStack() as afterwards:
        if "torch" not in sys.modules:  # otherwise the process is someone else's
            gc.disable()
            afterwards.callback(gc.enable)
            afterwards.callback(gc.freeze)
            atexit.register(gc.freeze)
        yield


def check_exist(*paths: str | Path) -> None:
    """A mistyped path need not wait for torch."""
    for path in paths:
        with reading(path):
            found = Path(path).expanduser().exists()
        if not found:
            raise InputError(f"{path} does not exist. Check the path.")
