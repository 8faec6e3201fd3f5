"""Plug-ins: the user's own scores, calibrators, metrics and shifts, registered under a name."""

import os
from collections.abc import Iterable
from pathlib import Path

from surefoot.core.errors import InputError, reading
from surefoot.core.storage import AnyPath
from surefoot.core.user_code import import_file


def load_plugins(files: AnyPath | Iterable[AnyPath] | None) -> None:
    """Run Python files, so that the scores, calibrators, metrics and shifts which they register can be named.

    `--plugin FILE.py` and `plugins=` call this. Each file is run every time, so its entries replace any others of the
    same names that were registered before.

    Args:
        files: One file, several, or None.
    """
    for file in [files] if isinstance(files, str | os.PathLike) else files or ():
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"plugins= takes Python files, not {file!r}. What you registered here needs no plugins=.")
        path = Path(file).expanduser()
        if path.suffix != ".py" or not path.is_file():
            fault = "is not a Python file" if path.exists() else "does not exist"
            raise InputError(f"The plug-in {file} {fault}. Give a FILE.py that registers something with surefoot.")
        with reading(path):
            import_file(path.resolve(), run_again=True)
