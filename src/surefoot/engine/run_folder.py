"""A run's folder: its lock, its marker, and its files, which are replaced as one set."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from surefoot.core.errors import InputError, some
from surefoot.core.storage import (
    entry_bytes,
    is_partial,
    read_entry,
    write_together,
    write_whole,
)
from surefoot.engine.cache import Cache, writing_to
from surefoot.engine.entries import findings_entry, findings_from
from surefoot.engine.findings import Findings
from surefoot.engine.progress import Progress

FORMAT = 2
_MARKER, _FINDINGS, _LOCK = "run.json", "findings.safetensors", ".surefoot.lock"
_CLUTTER = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore"}


class RunFolder:
    """Refuses at once a folder that holds something else, and touches nothing until there is something to keep.

    From `open_cache` until `close`, any other run waits for the folder. The lock dies with its process.
    """

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path, self._progress, self._held = path, progress or Progress(), ExitStack()
        try:
            names = {entry.name for entry in path.iterdir() if not is_partial(entry.name)} if path.exists() else set()
        except OSError as error:
            raise InputError(f"{path} cannot hold a run ({error.strerror}). Give --out a new folder.") from error
        if (others := sorted(names - _CLUTTER)) and _marker(path) is None:
            raise InputError(f"{path} holds {some(others, 3)}, and is not a surefoot run. Give --out a new folder.")

    def open_cache(self) -> Cache:
        self._held.enter_context(self.claimed())
        with writing_to(self.path):
            (self.path / "cache").mkdir(exist_ok=True)
        return Cache(self.path / "cache")

    def close(self) -> None:
        self._held.close()

    def write(self, findings: Findings, pages: Mapping[str, str | bytes]) -> None:
        """`pages` are files by name. They replace all those of an earlier run, as one set."""
        settings = json.loads(findings.settings or "{}")
        files = {
            _MARKER: _marked(files=list(pages), command=findings.command, settings=settings),
            **{name: page.encode(errors="replace") if isinstance(page, str) else page for name, page in pages.items()},
            _FINDINGS: entry_bytes(findings_entry(findings)),  # the last to come and first to go: the rest is there
        }
        with self.claimed(), writing_to(self.path):
            earlier = {*(_marker(self.path) or {}).get("files", []), *pages}
            held = (*self.path.glob("*"), *self.path.glob("*/*.json"))
            outdated = [
                self.path / _FINDINGS,
                *(each for each in held if each.relative_to(self.path).as_posix() in earlier),
            ]
            write_together({self.path / name: content for name, content in files.items()}, outdated)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locked, marked as a run, and rid of what killed writers left."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self.path.resolve() / _LOCK, is_singleton=True)
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    with self._progress.step(f"Waiting for another run in {self.path}", 0):
                        held.enter_context(lock)
                for leftover in (*self.path.glob(".*.partial"), *self.path.glob("cache/.*.partial")):
                    if is_partial(leftover.name):
                        leftover.unlink()
                if _marker(self.path) is None:
                    write_whole(self.path / _MARKER, _marked())
            except OSError as error:
                raise InputError(
                    f"{self.path} cannot be written ({error.strerror}). Give --out another folder."
                ) from error
            yield


def _marked(**contents: Any) -> bytes:
    return json.dumps({"surefoot_format": FORMAT, **contents}, indent=1).encode()


def load_findings(path: str | Path) -> Findings:
    folder = Path(path)
    if _marker(folder) is None:
        raise InputError(f"{folder} is not a surefoot run. Give the folder that --out named.")
    try:
        entry = read_entry(folder / _FINDINGS)
    except OSError as error:
        raise InputError(f"{folder} holds no finished run. Repeat its command, which resumes it.") from error
    return findings_from(entry)


def _marker(folder: Path) -> dict[str, Any] | None:
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
        newer = marker["surefoot_format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if newer:
        raise InputError(f"{folder} was written by a newer surefoot. Upgrade to open it.")
    return marker
