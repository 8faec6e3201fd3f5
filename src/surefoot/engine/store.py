"""A run's folder, and findings as files."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_type_hints

import pydantic
import safetensors
import torch

from surefoot.core.errors import InputError, some
from surefoot.core.storage import Entry, grouped, prefixed, read_entry, write_entry, write_whole
from surefoot.core.tally import Estimate, Evaluation
from surefoot.engine.cache import Cache
from surefoot.engine.findings import Condition, Findings

FORMAT = 1
_MARKER, _FINDINGS = "run.json", "findings.safetensors"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore"}


class RunFolder:
    """Refuses at once a folder that holds something else, and touches nothing until there is something to keep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            others = sorted({entry.name for entry in path.iterdir()} - _CLUTTER) if path.exists() else []
        except OSError as error:
            raise InputError(f"{path} cannot hold a run ({error.strerror}). Give --out a new folder.") from error
        if others and _marker(path) is None:
            raise InputError(f"{path} holds {some(others, 3)}, and is not a surefoot run. Give --out a new folder.")

    def open_cache(self) -> Cache:
        self._claim()
        (self.path / "cache").mkdir(exist_ok=True)
        return Cache(self.path / "cache")

    def write(self, findings: Findings, pages: Mapping[str, str]) -> None:
        """`pages` are text files by name. Those of an earlier run that this one lacks are removed."""
        earlier = self._claim()
        write_entry(self.path / _FINDINGS, _findings_entry(findings))
        for name, text in pages.items():
            write_whole(self.path / name, text.encode(errors="replace"))
        for entry in self.path.iterdir():
            if entry.name in earlier and entry.name not in pages:
                entry.unlink()
        self._mark(files=list(pages), command=findings.command, settings=json.loads(findings.settings or "{}"))

    def _claim(self) -> list[str]:
        if (marker := _marker(self.path)) is not None:
            return marker.get("files", [])
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._mark()
        except OSError as error:
            raise InputError(f"{self.path} cannot be written ({error.strerror}). Give --out another folder.") from error
        return []

    def _mark(self, **contents: Any) -> None:
        write_whole(self.path / _MARKER, json.dumps({"surefoot_format": FORMAT, **contents}, indent=1).encode())


def load_findings(path: str | Path) -> Findings:
    folder = Path(path)
    if _marker(folder) is None:
        raise InputError(f"{folder} is not a surefoot run. Give the folder that --out named.")
    try:
        tensors, info = read_entry(folder / _FINDINGS)
    except (OSError, safetensors.SafetensorError) as error:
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
