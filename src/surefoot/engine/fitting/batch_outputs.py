"""The outputs of pipelines on one batch. They share their work, with each other and with other steps of the run."""

from dataclasses import replace
from typing import Any

from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Pipeline, Stage
from surefoot.data.stream import Feed
from surefoot.engine.context import RunContext
from surefoot.posthoc.scores.gate import Gate


class BatchOutputs:
    def __init__(self, context: RunContext, feed: Feed, batch: Batch, shifted: bool = False) -> None:
        """A shifted batch comes only once, so nothing of it is looked for in the spool."""
        self._context, self._batch, self._shifted = context, batch, shifted
        self._key = feed.whole or feed.key, tuple(feed.seeds[batch.positions].tolist())
        self._shared: dict[Any, Any] = {}
        self._made: dict[tuple[str, ...], Output] = {}  # by sampling

    def uncalibrated(self, pipeline: Pipeline) -> Output:
        if (sampling := pipeline.sampling) not in self._made:
            spooled = None if self._shifted else self._context.spool.get((self._key, sampling))
            self._made[sampling] = spooled or pipeline.uncalibrated(self._batch, self._shared)
        return self._made[sampling]

    def calibrated(self, pipeline: Pipeline) -> Output:
        """After all of its stages."""
        output = self.uncalibrated(pipeline)
        for stage in pipeline.stages:
            searches_bank = isinstance(stage, Gate) and stage.tensors
            output = self._gated(stage, output) if searches_bank and not self._shifted else stage(output)
        return output

    def spool(self) -> None:
        """Keeps the uncalibrated outputs for later steps, unless they are as quick to read from the user's files."""
        if self._batch.images is not None or self._context.task.merges_slowly:
            for sampling, output in self._made.items():
                self._context.spool.put((self._key, sampling), output)

    def _gated(self, gate: Stage, output: Output) -> Output:
        """A guard goes over its images three times, but searches the gate's bank only once."""
        key = self._key, gate.tensors["offset"]  # a tensor is hashed by identity, and so names the fitted gate
        if (found := self._context.spool.get(key)) is not None:
            return replace(output, **found)
        output = gate(output)
        self._context.spool.put(key, {"score": output.score, "novelty": output.novelty})
        return output
