"""Outputs on clean batches, kept from one step of a run for the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Pipeline
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.posthoc.scores.gate import Gate


def spooled_outputs(context: RunContext, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline]) -> dict[Any, Any]:
    """The outputs that fitting computed for this clean batch, for pipelines to share."""
    keys = {each.sampling: _spool_key(feed, batch, each) for each in pipelines}
    found = {sampling: context.spool.get(key) for sampling, key in keys.items()}
    return {sampling: output for sampling, output in found.items() if output is not None}


def spool_outputs(
    context: RunContext, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline], done: dict[Any, Any]
) -> None:
    """For `spooled_outputs` to find."""
    for pipeline in pipelines if batch.images is not None or context.task.merges_slowly else ():
        context.spool.put(_spool_key(feed, batch, pipeline), done[pipeline.sampling])


def run_with_spooled_gate(
    context: RunContext, feed: Feed, batch: Batch, pipeline: Pipeline, shared: dict[Any, Any]
) -> Output:
    """`pipeline(batch, shared)`. A guard goes over its images three times, but searches the gate's bank only once."""
    gate = pipeline.stages[-1] if pipeline.stages else None
    if not isinstance(gate, Gate) or not gate.tensors:
        return pipeline(batch, shared)
    key = _spool_key(feed, batch, pipeline), gate.tensors["offset"]  # a tensor is hashed by identity, and so names it
    if (found := context.spool.get(key)) is not None:
        return replace(replace(pipeline, stages=pipeline.stages[:-1])(batch, shared), **found)
    output = pipeline(batch, shared)
    context.spool.put(key, {"score": output.score, "novelty": output.novelty})
    return output


def _spool_key(feed: Feed, batch: Batch, pipeline: Pipeline) -> tuple[Any, ...]:
    return feed.whole or feed.key, tuple(feed.seeds[batch.positions].tolist()), pipeline.sampling
