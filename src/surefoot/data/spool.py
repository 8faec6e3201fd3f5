"""A scratch file for things that are dear to make, wanted again soon, and too many to hold in memory."""

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

_MOST_BYTES = 8 << 30


class Spool:
    """Takes things until its budget is spent; the rest are simply made again.

    The file has no name and dies with the process, so only this process's own pickles are ever read from it.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._budget = min(_MOST_BYTES, shutil.disk_usage(folder or tempfile.gettempdir()).free // 4)
        self._offsets: dict[Hashable, int] = {}
        self._end = 0
        self._lock = Lock()

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            if self._end >= self._budget or key in self._offsets:
                return
            try:
                self._file.seek(self._end)
                pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
                self._offsets[key], self._end = self._end, self._file.tell()
            except OSError:  # the disk is full, and results need the room more
                self._offsets, self._budget = {}, 0
                with suppress(OSError):
                    self._file.close()

    def get(self, key: Hashable) -> Any:
        """None if it was never taken."""
        with self._lock:
            if key not in self._offsets:
                return None
            self._file.seek(self._offsets[key])
            return pickle.load(self._file)
