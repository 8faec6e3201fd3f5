"""A run's folder, and findings as files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_type_hints

import filelock
import pydantic
import torch

from surefoot.core.errors import InputError, some
from surefoot.core.storage import (
    Entry,
    entry_bytes,
    grouped,
    is_partial,
    prefixed,
    read_entry,
    write_together,
    write_whole,
)
from surefoot.core.tally import Estimate, Evaluation
from surefoot.engine.cache import Cache, keeping
from surefoot.engine.findings import Condition, Findings
from surefoot.engine.progress import Progress

FORMAT = 1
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
        with keeping(self.path):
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
            _FINDINGS: entry_bytes(_findings_entry(findings)),  # the last to come and first to go: the rest is there
        }
        with self.claimed(), keeping(self.path):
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
        tensors, info = read_entry(folder / _FINDINGS)
    except OSError as error:
        raise InputError(f"{folder} holds no finished run. Repeat its command, which resumes it.") from error
    parts = grouped(tensors)
    evaluations = {
        (method, Condition(*condition)): evaluation_from(Entry(parts.get(str(number), {}), metrics))
        for number, (method, condition, metrics) in enumerate(info.pop("evaluations"))
    }
    plain = {name: adapter.validate_python(info[name]) for name, adapter in _adapters().items() if name in info}
    return Findings(evaluations=evaluations, **plain)


def evaluation_entry(evaluation: Evaluation) -> Entry:
    draws = {name: estimate.draws for name, estimate in evaluation.metrics.items() if estimate.draws is not None}
    metrics = {name: [estimate.value, estimate.low, estimate.high] for name, estimate in evaluation.metrics.items()}
    return Entry(prefixed("draws", draws) | prefixed("details", evaluation.details), metrics)


def evaluation_from(entry: Entry) -> Evaluation:
    parts = grouped(entry.tensors)
    draws: Mapping[str, torch.Tensor] = parts.get("draws", {})
    metrics = {name: replace(Estimate(*numbers), draws=draws.get(name)) for name, numbers in entry.info.items()}
    return Evaluation(metrics, parts.get("details", {}))


def _findings_entry(findings: Findings) -> Entry:
    info = {name: adapter.dump_python(getattr(findings, name)) for name, adapter in _adapters().items()}
    tensors: dict[str, torch.Tensor] = {}
    info["evaluations"] = []
    for number, ((method, condition), evaluation) in enumerate(findings.evaluations.items()):
        entry = evaluation_entry(evaluation)
        tensors |= prefixed(str(number), entry.tensors)
        info["evaluations"].append([method, condition, entry.info])
    return Entry(tensors, info)


def _adapters() -> dict[str, pydantic.TypeAdapter[Any]]:
    types = get_type_hints(Findings)
    return {
        field.name: pydantic.TypeAdapter(types[field.name]) for field in fields(Findings) if field.name != "evaluations"
    }


def _marker(folder: Path) -> dict[str, Any] | None:
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
        newer = marker["surefoot_format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if newer:
        raise InputError(f"{folder} was written by a newer surefoot. Upgrade to open it.")
    return marker
