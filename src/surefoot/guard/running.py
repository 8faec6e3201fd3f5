"""Running a guard's networks and stages on one batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline, apply_stages
from surefoot.core.predictions import Predictions
from surefoot.guard import drift
from surefoot.guard.folder import errors_as_damage
from surefoot.ood.gate import Gate
from surefoot.predictors.recording.recordings import Recordings, plain_call
from surefoot.tasks.answers import Answers
from surefoot.tasks.postprocessor import DensePostprocessor, Origin, Postprocessor, RowPostprocessor

_SIGNAL, _TOTAL = "signal/", "total"


def answer(
    pipeline: Pipeline,
    postprocessor: Postprocessor[Any],
    batch: Batch,
    origins: Sequence[Origin],
    wrapper_arguments: Mapping[str, Any],
    recordings: Recordings | None,
) -> Answers:
    """Answer a batch, or raise an InputError if the model gives NaN for any of it.

    Args:
        pipeline: The guard's networks and stages.
        postprocessor: The task's part of the guard.
        batch: Unnormalised images, or saved outputs.
        origins: Each image's file and its size before resizing.
        wrapper_arguments: The arguments that the guard stores for its network's wrapper.
        recordings: The guard's records of its own work, or None if that cannot be recorded.
    """
    if isinstance(postprocessor, DensePostprocessor):
        run = partial(_run_checked, pipeline, postprocessor, origins=origins)
        return postprocessor.answer(run, batch, pipeline.stages[-1], origins, wrapper_arguments)
    assert isinstance(postprocessor, RowPostprocessor)
    saved = batch.outputs

    def outputs_for(given: Any) -> dict[str, Tensor]:
        own = replace(batch, images=given) if saved is None else replace(batch, outputs=(given, *saved[1:]))
        output, signals, total = _run(pipeline, postprocessor, own)
        found = postprocessor.graph_outputs(output, pipeline.stages[-1], ())
        return found | {_TOTAL: total} | {_SIGNAL + name: values for name, values in signals.items()}

    # A record has one input: the images, or else the outputs of one model.
    has_one_input = saved is None or (len(saved) == 1 and batch.images is None)
    call = recordings if recordings and has_one_input else plain_call
    found = call(outputs_for, batch.images if saved is None else saved[0])
    _check(found.pop(_TOTAL), origins)
    signals = {name.removeprefix(_SIGNAL): found.pop(name) for name in list(found) if name.startswith(_SIGNAL)}
    return replace(postprocessor.answers_of(found, [each.file for each in origins]), signals=signals)


@torch.inference_mode()
def _run_checked(
    pipeline: Pipeline, postprocessor: Postprocessor[Any], batch: Batch, origins: Sequence[Origin]
) -> tuple[Predictions, dict[str, Tensor]]:
    output, signals, total = _run(pipeline, postprocessor, batch)
    _check(total, origins)
    return output, signals


def _run(
    pipeline: Pipeline, postprocessor: Postprocessor[Any], batch: Batch
) -> tuple[Predictions, dict[str, Tensor], Tensor]:
    """Return the predictions after all stages but the last, the signals of the drift test, and a sum for `_check`."""
    uncalibrated = pipeline.uncalibrated(batch, {})
    *stages, decider = pipeline.stages
    if "by_confidence" in decider.tensors:  # a gate without a bank would only compute a score that nothing reads
        stages = [stage for stage in stages if stage.tensors or not isinstance(stage, Gate)]
    output = apply_stages(stages, uncalibrated, _apply_stored_stage)
    total = _sum_of_highest(uncalibrated.logits) + _sum_of_highest(output.logits)
    return output, drift.signals_of(postprocessor, uncalibrated, output, len(batch)), total


def _apply_stored_stage(stage: Estimator, output: Predictions) -> Predictions:
    """Apply a stage. If it fails, the error says that the guard is damaged and names the stage."""
    with errors_as_damage(f"The guard's stage '{stage.name}'"):
        return stage(output)


def _sum_of_highest(logits: Tensor) -> Tensor:
    """It is finite if each answer's highest logit is. Any other may be minus infinity, which is a probability of 0."""
    return (logits.amax(1) if logits.numel() else logits).sum(dtype=torch.float32)


def _check(total: Tensor, origins: Sequence[Origin]) -> None:
    if not math.isfinite(total):
        raise InputError(f"The model gives NaN or infinity on {some(each.file for each in origins)}.")
