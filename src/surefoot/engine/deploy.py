"""Turns the pipeline that a run settled on into a `Guard`, which can be saved and used without the run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from surefoot.core.columns import join_on_host
from surefoot.core.cores import Step
from surefoot.core.digest import digest
from surefoot.core.pipeline import Predictor
from surefoot.core.storage import Entry
from surefoot.core.version import __version__
from surefoot.engine.context import RunContext
from surefoot.engine.fit_guard import FittedGuard
from surefoot.engine.rounding import too_coarse
from surefoot.engine.store import BatchPredictions
from surefoot.guard import drift
from surefoot.guard.architecture import describe
from surefoot.guard.class_mix import ClassMix, class_weights
from surefoot.guard.guard import Guard
from surefoot.guard.manifest import Inputs, Manifest, Member
from surefoot.guard.weights import member_of
from surefoot.predictors.network import NetworkPredictor
from surefoot.tasks.postprocessor import Postprocessor, decide
from surefoot.tasks.registry import TASKS, stored_name

# The drift baseline reads saved outputs again, so it takes only a part of them.
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_LOGITS = 100, 5000, 1 << 24
_MOST_SCREENED = 100_000  # a larger part, since a positive class may be rare


def deploy(
    context: RunContext, fitted: FittedGuard, reading: Mapping[str, Any] | None = None, like: Manifest | None = None
) -> Guard:
    """Make the run's guard.

    Args:
        context: The run.
        fitted: The guard's pipeline and promises.
        reading: How the run's saved outputs were read, so that new ones are read alike.
        like: An earlier guard with the same networks. The new one is to take the same inputs.
    """
    name, pipeline, loader = stored_name(context.task), fitted.pipeline, fitted.held_out
    requirement, checks = context.task.input_requirements(loader.images, pipeline)
    settled = TASKS[name].label_reader.settled(loader.images)
    reading = {**(reading or {}), **checks, **settled}
    if "precision" in reading:
        reading["refused"] = too_coarse(fitted, reading)
    postprocessor = TASKS[name].postprocessor(context.task, reading)
    key = digest("drift baseline", fitted.method.key)
    entry = context.cache.get_or_make(key, lambda: _drift_baseline(context, fitted, postprocessor))
    first, own = pipeline.predictors[0], loader.images.preprocess  # a Dataset's, if it prepared its images itself
    network = first.network if isinstance(first, NetworkPredictor) else None
    inputs = Inputs(
        preprocess=loader.preprocess,
        shape=entry.info[0],
        normalised=own is not None and own.normalises,
        one_size=own is not None and len(entry.info) == 1 and postprocessor.sensitive_to_size,
        reading=dict(postprocessor.reading),
    )
    if like is None:
        architecture = network and describe(context.settings.model, network.model, network.module)
    else:
        architecture, inputs = like.architecture, like.inputs.model_copy(update={"reading": inputs.reading})
    manifest = Manifest(
        written_by=__version__,
        method=fitted.info.method,
        promise=f"{fitted.info.promise} {requirement}".strip(),
        task=name,
        task_settings=TypeAdapter(type(context.task)).dump_python(postprocessor.portable_task, mode="json"),
        seed=context.settings.seed,
        inputs=inputs,
        architecture=architecture,
        encoder=None if pipeline.embedder is None else context.embedder.encoder.description,
        apart=pipeline.merge == context.task.merge_with_members,
        members=tuple(map(_member, pipeline.predictors)),
    )
    return Guard(manifest, postprocessor, pipeline, entry.tensors, context.device)


def _member(predictor: Predictor) -> Member:
    return member_of(predictor) if isinstance(predictor, NetworkPredictor) else Member()


@torch.inference_mode()
def _drift_baseline(context: RunContext, fitted: FittedGuard, postprocessor: Postprocessor[Any]) -> Entry:
    """The drift test's baseline, from out-of-fold predictions. The entry's info is the two commonest input shapes."""
    loader, signals, shapes = fitted.held_out, list[dict[str, Tensor]](), Counter[tuple[int, ...]]()
    task, screening, answers = context.task, context.task.profile.screening, list[dict[str, Tensor]]()
    if loader.images.images is None:
        values = fitted.pipeline.uncalibrated(loader.first(), {}).logits.numel()
        most = _MOST_SCREENED if screening else _MOST_IMAGES
        loader = loader.random_part(min(most, max(_FEWEST_IMAGES, _MOST_LOGITS // max(1, values))))
        if not task.small_outputs:  # masks are slow to read, and no signal depends on them
            loader = replace(loader, images=replace(loader.images, targets=None))

    def work(found: BatchPredictions) -> Iterator[Step]:
        pipeline, batch = fitted.method.pipelines[found.fold], found.batch
        output = found.undivided(pipeline)
        yield partial(signals.append, drift.signals_of(postprocessor, found.uncalibrated(pipeline), output, len(batch)))
        given = batch.images if batch.images is not None and batch.outputs is None else output.logits
        yield partial(shapes.update, {tuple(given.shape[1:]): len(batch)})
        if task.classifies_images:
            decision = decide(fitted.pipeline.stages[-1], output)
            own = {"label": decision.label, "confidence": decision.confidence, "truth": batch.targets}
            yield partial(answers.append, own)

    context.store.go_through(loader, work)
    columns, mix, weights = join_on_host(signals), None, None
    if answers:
        if loader.images.outputs:
            columns["confidence"] = columns["confidence"].clamp(max=drift.SUREST_SAVED)
        label, confidence, truth = join_on_host(answers).values()
        mix = ClassMix.fit(label, confidence, truth, len(task.classes), loader.groups, screening)
        weights = class_weights(truth, screening) if screening and screening.prevalence else None
    # Each fold's fit has a scale of its own, so the full fit's sample is better. But it has no labels to weigh it by.
    if weights is None and len(novelty := fitted.pipeline.familiar_novelty):
        columns["novelty"] = novelty
    baseline = drift.baseline_of(columns, loader.groups, weights) | (mix.stored() if mix else {})
    return Entry(baseline, [shape for shape, _ in shapes.most_common(2)])
