"""Finished work, stored under a hash of everything that went into it."""

from pathlib import Path

import safetensors

from surefoot.core.storage import Entry, read_entry, write_entry


class Cache:
    """With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def get(self, key: str) -> Entry | None:
        """None also for a damaged entry, whose work is then done again."""
        try:
            return read_entry(self._path(key)) if self.folder else None
        except (OSError, safetensors.SafetensorError):
            return None

    def put(self, key: str, entry: Entry) -> None:
        if self.folder:
            write_entry(self._path(key), entry)

    def drop(self, key: str) -> None:
        if self.folder:
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{key}.safetensors"
