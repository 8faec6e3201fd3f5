"""Outputs on clean batches, kept from one step of a run for the next."""

from collections.abc import Sequence
from typing import Any

from surefoot.core.images import Batch
from surefoot.core.pipeline import Pipeline
from surefoot.data.stream import Feed
from surefoot.engine.workbench import Workbench


def earlier_work(bench: Workbench, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline]) -> dict[Any, Any]:
    """The outputs that fitting computed for this clean batch, for pipelines to share."""
    keys = {each.sampling: _spool_key(feed, batch, each) for each in pipelines}
    found = {sampling: bench.spool.get(key) for sampling, key in keys.items()}
    return {sampling: output for sampling, output in found.items() if output is not None}


def keep_work(bench: Workbench, feed: Feed, batch: Batch, pipelines: Sequence[Pipeline], done: dict[Any, Any]) -> None:
    """For `earlier_work` to find."""
    for pipeline in pipelines if batch.images is not None or bench.task.merges_slowly else ():
        bench.spool.put(_spool_key(feed, batch, pipeline), done[pipeline.sampling])


def _spool_key(feed: Feed, batch: Batch, pipeline: Pipeline) -> tuple[Any, ...]:
    return feed.whole or feed.key, tuple(feed.seeds[batch.positions].tolist()), pipeline.sampling
