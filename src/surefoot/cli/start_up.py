"""Starting a command quickly. Lasting changes are made only if the process is surefoot's own."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from surefoot.core.allocator import keep_freed_memory
from surefoot.core.errors import InputError, reading
from surefoot.core.process import keeping_generators


@contextmanager
def starting_up() -> Iterator[None]:
    """Wrap a command's imports. In surefoot's own process, this also tunes the allocator and the garbage collector.

    The objects that imports make live until the end, and searching them for cycles takes a quarter of a short command.
    """
    with ExitStack() as afterwards:
        if _is_own_process():
            keep_freed_memory()
            gc.disable()
            afterwards.callback(gc.enable)
            afterwards.callback(gc.freeze)
            atexit.register(gc.freeze)
        with keeping_generators():  # importing rich draws from Python's generator
            yield


def _is_own_process() -> bool:
    """Return whether Python was started as `surefoot` or `python -m surefoot`, not by a program that calls `main`."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return (script.parent if script.name == "__main__.py" else script).name in ("surefoot", "surefoot.exe")


def check_exist(*paths: str | Path) -> None:
    """Refuse a mistyped path at once, before the seconds that importing torch takes."""
    for path in paths:
        with reading(path):
            found = Path(path).expanduser().exists()
        if not found:
            raise InputError(f"{path} does not exist. Check the path.")
