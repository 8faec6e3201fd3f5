"""A run's folder: its lock, its marker, and its files, which are replaced as one set."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from surefoot.core.digest import digest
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
from surefoot.engine.run_history import FAILED, keep_copy, next_run, numbered_runs
from surefoot.guard.folder import IN_A_RUN, MANIFEST, is_part

FORMAT = 2
_MARKER, _FINDINGS, _LOCK = "run.json", "findings.safetensors", ".surefoot.lock"
_GUARD = f"{IN_A_RUN}/{MANIFEST}"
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
        if (others := sorted(names - _CLUTTER)) and _marker(path) is None and not _has_lost_marker(path):
            raise InputError(f"{path} holds {some(others, 3)}, and is not a surefoot run. Give --out a new folder.")

    def open_cache(self) -> Cache:
        self._held.enter_context(self.claimed())
        with writing_to(self.path):
            (self.path / "cache").mkdir(exist_ok=True)
        return Cache(self.path / "cache")

    def close(self) -> None:
        self._held.close()

    def folder_for_failure(self, findings: Findings) -> Path:
        """Where a run that failed a condition is saved: apart, in failed/N, if it would replace another's guard."""
        if not (self.path / _GUARD).is_file() or _holds_same_run(self.path, findings):
            return self.path
        for latest in numbered_runs(self.path / FAILED)[-1:]:
            if not (latest / _FINDINGS).exists() or _holds_same_run(latest, findings):
                return latest
        return next_run(self.path / FAILED)

    def write(self, findings: Findings, pages: Mapping[str, str | bytes]) -> Path | None:
        """Replace all the files of an earlier run as one set, and return the folder in which those are kept.

        `pages` are files by name. Nothing is kept where the earlier run had the same settings, tables and guard.
        """
        settings = json.loads(findings.settings or "{}")
        files = {
            _MARKER: _marked(files=list(pages), command=findings.command, settings=settings),
            **{name: page.encode(errors="replace") if isinstance(page, str) else page for name, page in pages.items()},
            _FINDINGS: entry_bytes(findings_entry(findings)),  # written last: if it is there, so is the rest
        }
        with self.claimed(), writing_to(self.path):
            listed = {*(_marker(self.path) or {}).get("files", []), *pages, _GUARD}
            held = (*self.path.glob("*"), *self.path.glob("*/*.json"))
            earlier = [each for each in held if each.relative_to(self.path).as_posix() in listed]
            kept = None if self._repeats(findings, files) else self._keep(earlier)
            outdated = [self.path / _FINDINGS, *earlier]
            write_together({self.path / name: content for name, content in files.items()}, outdated)
        return kept

    def _repeats(self, findings: Findings, files: Mapping[str, bytes]) -> bool:
        """Whether the folder holds this very run already. The page is not compared, since it holds timings."""
        compared = {self.path / name: each for name, each in files.items() if name.endswith((".csv", _GUARD))}
        unchanged = all(path.is_file() and path.read_bytes() == content for path, content in compared.items())
        return unchanged and _holds_same_run(self.path, findings)

    def _keep(self, pages: list[Path]) -> Path | None:
        if not ((self.path / _FINDINGS).is_file() or (self.path / _GUARD).is_file()):
            return None
        manifest = (self.path / _GUARD).read_text(errors="replace") if (self.path / _GUARD).is_file() else ""
        parts = [file for file in self.path.glob(f"{IN_A_RUN}/*") if is_part(file.name) and file.name in manifest]
        files = [self.path / _MARKER, self.path / _FINDINGS, *pages, *parts]
        return keep_copy(self.path, [file for file in files if file.is_file()])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, mark it as a run, and remove the partial files that killed writers left."""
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
        if _has_lost_marker(folder):
            raise InputError(f"{folder / _MARKER} is damaged. Copy it again, or repeat the run's command to mend it.")
        raise InputError(f"{folder} is not a surefoot run. Give the folder that --out named.")
    try:
        entry = read_entry(folder / _FINDINGS)
    except OSError as error:
        raise InputError(f"{folder} holds no finished run. Repeat its command, which resumes it.") from error
    return findings_from(entry)


def _holds_same_run(folder: Path, findings: Findings) -> bool:
    """Whether the run that is saved there had the same settings and figures."""

    def figures(run: Findings) -> str:
        values = {
            (method, where.dataset, where.shift, float(where.strength), name): float(estimate.value)
            for (method, where), evaluation in run.evaluations.items()
            for name, estimate in evaluation.metrics.items()
        }
        return digest(run.settings, values)

    try:
        return figures(load_findings(folder)) == figures(findings)
    except InputError:
        return False


def _has_lost_marker(folder: Path) -> bool:
    """Whether a folder without a readable run.json is a run all the same, which repeating its command will mend."""
    with suppress(OSError):
        if (folder / _FINDINGS).is_file():
            return True
        return b'"surefoot_format"' in (folder / _MARKER).read_bytes() or any(folder.glob("cache/*.safetensors"))
    return False


def _marker(folder: Path) -> dict[str, Any] | None:
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
        newer = marker["surefoot_format"] > FORMAT
        if not newer and not all(isinstance(name, str) for name in marker.get("files", [])):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if newer:
        raise InputError(f"{folder} was written by a newer surefoot. Upgrade to open it.")
    return marker
