"""The job that fits calibrators: once on all the held-out images, and once without each fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from surefoot.core.digest import digest
from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline, Rows, Stage
from surefoot.data.splits import FOLDS
from surefoot.data.stream import Feed
from surefoot.engine.cache import Entry, grouped, prefixed
from surefoot.engine.roster import Entrant
from surefoot.engine.workbench import Workbench
from surefoot.posthoc.calibrators import CALIBRATORS, STAGES
from surefoot.posthoc.row_sample import RowSample


@dataclass(frozen=True)
class Method:
    """A method that is ready to be evaluated."""

    entrant: Entrant
    pipelines: tuple[Pipeline, ...]  # one for each of the entrant's versions
    key: str


def fit_methods(bench: Workbench, entrants: Sequence[Entrant], held_out: Feed) -> dict[str, Method]:
    """Without those for whose calibrator some fold leaves no answers to fit on."""
    methods = {entrant.recipe.name: _uncalibrated(bench, entrant, held_out) for entrant in entrants}
    calibrated = {name: method for name, method in methods.items() if method.entrant.recipe.calibrator}
    entries = {name: bench.cache.get(method.key) for name, method in calibrated.items()}
    missing = {name: calibrated[name] for name, entry in entries.items() if entry is None}
    samples = _collect(bench, missing, held_out) if missing else {}
    for name, method in calibrated.items():
        if (entry := entries[name]) is None:
            if len((samples[name].blocks % FOLDS).unique()) < 2:
                del methods[name]
                continue
            entry = _fit(method.entrant.recipe.calibrator, samples[name])
            bench.cache.put(method.key, entry)
        stages = zip(method.pipelines, _stages(entry), strict=True)
        methods[name] = replace(
            method, pipelines=tuple(replace(pipeline, stages=(stage,)) for pipeline, stage in stages)
        )
    return methods


def earlier_work(bench: Workbench, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline]) -> dict[Any, Any]:
    """The outputs that fitting computed for this clean batch, for pipelines to share."""
    found = {each.sampling: bench.spool.get(_spool_key(feed, batch, each)) for each in pipelines}
    return {sampling: output for sampling, output in found.items() if output is not None}


def _spool_key(feed: Feed, batch: Batch, pipeline: Pipeline) -> tuple[Any, ...]:
    return feed.key, tuple(batch.positions.tolist()), pipeline.sampling


def _uncalibrated(bench: Workbench, entrant: Entrant, held_out: Feed) -> Method:
    pipelines = tuple(Pipeline(predictors, bench.task.merge) for predictors in entrant.versions)
    calibrator = entrant.recipe.calibrator
    key = digest(bench.key, [each.sampling for each in pipelines], calibrator, held_out.key if calibrator else None)
    return Method(entrant, pipelines, key)


def _collect(bench: Workbench, methods: Mapping[str, Method], feed: Feed) -> dict[str, Rows]:
    """One pass over the held-out images for all methods. Those that differ only in calibrator share their rows."""
    sources = {name: tuple(each.sampling for each in method.pipelines) for name, method in methods.items()}
    distinct = {sources[name]: (method.pipelines, RowSample()) for name, method in methods.items()}
    with bench.progress.step("Held-out images, to calibrate on", len(feed)) as advance, torch.inference_mode():
        for fold, batch in feed.batches():
            shared: dict[Any, Any] = {}
            for pipelines, sample in distinct.values():
                output = bench.checked(pipelines[fold].uncalibrated(batch, shared), batch, feed)
                sample.add(bench.task.rows(output, batch))
                if batch.images is not None:
                    bench.spool.put(_spool_key(feed, batch, pipelines[fold]), output)
            advance(len(batch))
    rows = {source: sample.rows() for source, (_, sample) in distinct.items()}
    return {name: rows[source] for name, source in sources.items()}


def _fit(calibrator: str, rows: Rows) -> Entry:
    tensors: dict[str, torch.Tensor] = {}
    info = []
    for fold in range(FOLDS + 1):
        others = rows if fold == FOLDS else rows.select(rows.blocks % FOLDS != fold)
        stage = CALIBRATORS[calibrator](others)
        tensors |= prefixed(str(fold), stage.tensors)
        info.append([stage.name, stage.summary, stage.warning])
    return Entry(tensors, info)


def _stages(entry: Entry) -> list[Stage]:
    tensors = grouped(entry.tensors)
    return [STAGES[name](tensors[str(fold)], *words) for fold, (name, *words) in enumerate(entry.info)]
