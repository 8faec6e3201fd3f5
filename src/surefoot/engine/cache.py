"""Finished work, stored under a hash of everything that went into it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from surefoot.core.errors import InputError
from surefoot.core.storage import Entry, read_entry, write_entry


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Around writing to a run that is under way, when the disk may fill."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written ({error.strerror or error}). Finished work is kept: "
            "make room there, or mend its permissions, and repeat the command."
        ) from error


class Cache:
    """With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def get(self, key: str) -> Entry | None:
        """None also for a damaged entry, whose work is then done again."""
        try:
            return read_entry(self._path(key)) if self.folder else None
        except OSError:
            return None

    def put(self, key: str, entry: Entry) -> None:
        if self.folder:
            with writing_to(self.folder):
                write_entry(self._path(key), entry)

    def get_or_make(self, key: str, make: Callable[[], Entry]) -> Entry:
        if (entry := self.get(key)) is None:
            self.put(key, entry := make())
        return entry

    def _path(self, key: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{key}.safetensors"
