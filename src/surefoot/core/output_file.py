"""A file that the user names for a result, such as --csv, and when an existing one may be replaced."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from surefoot.core.errors import InputError, reading
from surefoot.core.storage import replacing

_MILLION = 10**6


@dataclass(frozen=True)
class OutputFile:
    """Unless asked to overwrite, it replaces only an unchanged file that surefoot wrote from the same inputs.

    A CSV file has no place for a checksum, so the checksum of the content and the inputs is kept as the microseconds
    of the file's modification time. If a copy or the file system drops those, the file counts as changed.

    Args:
        path: The file to write. Creating this object refuses one that may not be replaced.
        flag: The option that named the file, for messages.
        inputs: A digest of what the result is made from.
        overwrite: Replace the file whatever it holds.
    """

    path: Path
    flag: str
    inputs: str
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._check()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary file to write, which replaces the real one only once it is complete."""
        with replacing(self.path, self.flag) as partial:
            yield partial
            stamp = (int(time.time()) - 1) * _MILLION + self._checksum(partial)
            with suppress(OSError):
                os.utime(partial, ns=(time.time_ns(), stamp * 1000))
            self._check()  # someone may have edited it during the work

    def _check(self) -> None:
        with reading(self.path):
            if not self.path.exists():
                return
            if not self.path.is_file():
                raise InputError(f"{self.path} is not a plain file. Give {self.flag} a file's name.")
            status = self.path.stat()
            if self.overwrite or not status.st_size:
                return
            if status.st_mtime_ns // 1000 % _MILLION != self._checksum(self.path):
                raise InputError(
                    f"{self.path} exists, and was left as it is: it has been edited, it was made from other inputs, or "
                    "surefoot did not write it. "
                    f"Give {self.flag} a new file, or add --overwrite (in Python, overwrite=True) to replace it."
                )

    def _checksum(self, file: Path) -> int:
        """Return a number from 1 to 999,999. It is never 0, which would match any time in whole seconds."""
        with file.open("rb") as content:
            state = hashlib.file_digest(content, "sha256")
        state.update(self.inputs.encode())
        return 1 + int.from_bytes(state.digest()) % (_MILLION - 1)
