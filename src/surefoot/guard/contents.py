"""A guard's pipeline as the files of its folder, and back."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.pipeline import Pipeline, Predictor, SavedMember
from surefoot.core.storage import Entry, entry_bytes, read_entry
from surefoot.guard import architecture, weights
from surefoot.guard.folder import Commit, errors_as_damage, read_folder, write_folder
from surefoot.guard.manifest import Manifest
from surefoot.methods.network import NetworkPredictor
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.posthoc.stages import STAGES, stages_entry, stages_from
from surefoot.tasks.registry import SERVINGS
from surefoot.tasks.serving import Serving

_STAGES, _BASELINE, _GRAPH, _NETWORK = "stages.safetensors", "drift.safetensors", "model.onnx", "network-{}.safetensors"


def write(
    folder: Path,
    manifest: Manifest,
    pipeline: Pipeline,
    baseline: Mapping[str, Tensor],
    device: torch.device,
    commit: Commit,
) -> None:
    def parts() -> Iterator[tuple[str, bytes]]:
        yield _STAGES, entry_bytes(stages_entry(pipeline.stages))
        yield _BASELINE, entry_bytes(Entry(dict(baseline)))
        for number, predictor in enumerate(pipeline.predictors):
            if isinstance(predictor, NetworkPredictor):
                probe = weights.probe_for(manifest.inputs.shape, device)
                yield _NETWORK.format(number), entry_bytes(weights.network_entry(predictor, probe))
                if isinstance(predictor.network.module, OnnxModule):
                    yield _GRAPH, predictor.network.module.self_contained()

    write_folder(folder, manifest, parts(), commit)


def read(path: Path, given: Any, device: torch.device) -> tuple[Manifest, Serving[Any], Pipeline, dict[str, Tensor]]:
    folder, manifest, files = read_folder(path)
    with errors_as_damage(folder):
        task_type, serving_type = SERVINGS[manifest.task]
        task = TypeAdapter(task_type).validate_python(manifest.task_settings)
        serving = serving_type(task, manifest.inputs.reading)
        entry = read_entry(files[_STAGES])
        if unknown := [each["name"] for each in entry.info if each["name"] not in STAGES]:
            raise InputError(f"{folder} uses '{unknown[0]}', from surefoot {manifest.written_by}. Upgrade to open it.")
        stages = stages_from(entry, device)
        predictors = tuple(_predictors(folder, manifest, files, serving, given, device))
        pipeline = Pipeline(predictors, task.merge_apart if manifest.apart else task.merge, tuple(stages))
        return manifest, serving, pipeline, read_entry(files[_BASELINE]).tensors


def _predictors(
    folder: Path, manifest: Manifest, files: Mapping[str, Path], serving: Serving[Any], given: Any, device: torch.device
) -> Iterator[Predictor]:
    if manifest.architecture is None:
        if given is not None:
            raise InputError(f"{folder} was made by score, so it takes saved outputs. Leave the model out.")
        yield from map(SavedMember, range(len(manifest.members)))
        return
    bare = architecture.build(manifest.architecture, serving, given, files.get(_GRAPH), folder)
    model = architecture.model_of(manifest.architecture, serving, manifest.inputs.preprocess)
    probe = weights.probe_for(manifest.inputs.shape, device)
    for number, member in enumerate(manifest.members):
        yield weights.predictor_from(read_entry(files[_NETWORK.format(number)]), member, model, bare, probe)
