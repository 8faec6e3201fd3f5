"""The one place where the engine runs a network over a set of images, and keeps the predictions for later steps."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from surefoot.core.allocator import releasing_memory_between
from surefoot.core.cores import Step, side_by_side, worker_count
from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch
from surefoot.core.odds import top_class
from surefoot.core.pipeline import Embedder, Pipeline, apply_stages
from surefoot.core.predictions import Embedded, Predictions
from surefoot.core.task import Task
from surefoot.data.loader import Loader
from surefoot.data.spool import Spool

# Saved maps between these sizes are worked on side by side. Smaller ones are mostly Python's work, and
# several larger ones would take too much memory.
_FEWEST_VALUES, _MOST_VALUES = 1 << 19, 1 << 24
_VALUES_OF_A_PIXEL = 16  # a pixel's outcomes take about as much room as so many logits
_PLUGINS_TURN = RLock()  # a user's code need not be safe in several threads at once


@dataclass(frozen=True)
class PredictionStore:
    """Predictions by batch and by network, in a scratch file. What does not fit there is simply predicted again."""

    task: Task
    spool: Spool
    # By the key that an image would have as a batch of its own: the key of its stored batch, and its place in that.
    places: dict[Any, tuple[Any, int]] = field(default_factory=dict, compare=False)

    def predict(
        self,
        loader: Loader,
        advance: Callable[[int], None] | None = None,
        keep: bool = False,
        only: Tensor | None = None,
    ) -> Iterator["BatchPredictions"]:
        """Go through a set, a batch at a time. A network runs only when its predictions are asked for.

        Args:
            loader: The images.
            advance: Is called with the number of images in each finished batch.
            keep: Whether a later step will want these predictions again.
            only: Booleans that mark the images to take. By default all are taken.
        """
        for fold, batch in loader.batches(only):
            yield (predictions := BatchPredictions(self, loader, fold, batch))
            # Saved outputs are as quick to read from the user's files, unless merging them is slow.
            if keep and (batch.images is not None or self.task.merges_slowly):
                for sampling, output in predictions.by_sampling.items():
                    self.spool.put((predictions.key, sampling), output)
                if batch.images is not None and self.task.merges_slowly:
                    whole, seeds = key = predictions.key
                    self.places.update({(whole, (seed,)): (key, place) for place, seed in enumerate(seeds)})
            if advance:
                advance(len(batch))

    def go_through(
        self,
        loader: Loader,
        work: Callable[["BatchPredictions"], Iterable[Step]],
        advance: Callable[[int], None] | None = None,
        keep: bool = False,
        only: Tensor | None = None,
    ) -> None:
        """Call `work` on each batch, and take the steps that it yields, in order. The other arguments are `predict`'s.

        With saved maps, each core may work on a batch of its own. So only the steps may change anything shared.
        """
        are_saved_maps = loader.images.images is None and not self.task.small_outputs
        chunks = loader.chunks(only) if are_saved_maps and loader.device.type == "cpu" else []
        if not _suit_cores(loader, chunks):
            for found in self.predict(loader, advance, keep, only):
                for step in work(found):
                    step()
                    del step  # so that the next one's tensors can take its room
            return

        def steps_of(chunk: tuple[int, Tensor]) -> Iterable[Step]:
            (batch,) = loader.load(chunk[1])
            is_ahead = _size(batch) <= _MOST_VALUES  # the work on a larger one waits for its turn
            steps = work(BatchPredictions(self, loader, chunk[0], batch, is_ahead=is_ahead))
            return list(steps) if is_ahead else steps

        with closing(side_by_side(steps_of, chunks)) as done:
            for _, positions in releasing_memory_between(done):
                if advance:
                    advance(len(positions))


def _suit_cores(loader: Loader, chunks: list[tuple[int, Tensor]]) -> bool:
    """Whether to give each core one of these chunks of saved maps, to judge by the first image."""
    if worker_count() < 2 or len(chunks) < 2 * worker_count():
        return False
    return _FEWEST_VALUES <= len(chunks[0][1]) * _size(loader.first()) <= _MOST_VALUES


def _size(batch: Batch) -> int:
    """A measure of the memory that the work on a batch of saved maps takes."""
    assert batch.outputs is not None
    pixels = sum(each.numel() for each in (batch.outputs[0][:, 0] if batch.targets is None else batch.targets))
    return sum(each.numel() for each in batch.outputs) + _VALUES_OF_A_PIXEL * pixels


@dataclass(frozen=True)
class BatchPredictions:
    """What any pipeline says about one batch. Pipelines with the same networks share their forward passes."""

    store: PredictionStore
    loader: Loader
    fold: int  # all of a batch's images lie in one
    batch: Batch
    is_shifted: bool = False  # a shifted batch comes only once, so nothing of it is stored
    is_ahead: bool = False  # its steps will wait for their turn, so they should be left with little to do
    by_sampling: dict[tuple[str, ...], Predictions] = field(default_factory=dict)
    _shared: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return self.loader.whole or self.loader.key, tuple(self.loader.seeds[self.batch.positions].tolist())

    def shifted_to(self, batch: Batch) -> "BatchPredictions":
        """The predictions for a shifted copy of the batch."""
        return BatchPredictions(self.store, self.loader, self.fold, batch, is_shifted=True)

    def uncalibrated(self, pipeline: Pipeline) -> Predictions:
        """Before any of the pipeline's stages."""
        if (sampling := pipeline.sampling) not in self.by_sampling:
            stored = None if self.is_shifted else self._stored(sampling)
            self.by_sampling[sampling] = stored or pipeline.merged(self.batch, self._shared)
        output, embedder = self.by_sampling[sampling], pipeline.embedder
        return output if embedder is None else embedder.attach(output, self.embedded(embedder), self.batch)

    def _stored(self, sampling: tuple[str, ...]) -> Predictions | None:
        """The stored predictions of this batch. Those of a single image may be taken from the batch that it was in."""
        key, place = self.store.places.get(self.key, (self.key, 0))
        output = self.store.spool.get((key, sampling))
        return (
            output
            if output is None or key == self.key
            else self.store.task.select_images(output, torch.tensor([place]))
        )

    def embedded(self, embedder: Embedder) -> Embedded:
        """The batch's embeddings. They cost so much that they are always stored, unless the batch is shifted."""
        if (key := embedder.key) not in self._shared:
            stored = None if self.is_shifted else self.store.spool.get((self.key, key))
            self._shared[key] = stored or embedder.embed(self.batch)
            if not self.is_shifted:
                self.store.spool.put((self.key, key), self._shared[key])
        return self._shared[key]

    def final(self, pipeline: Pipeline) -> Predictions:
        """After all of the pipeline's stages."""
        output = self.uncalibrated(pipeline)
        takes_turns = self.batch.images is None and any(each.plugin_kind for each in pipeline.stages)
        with _PLUGINS_TURN if takes_turns else nullcontext():
            return apply_stages(pipeline.stages, output, self._apply)

    def undivided(self, pipeline: Pipeline) -> Predictions:
        """Do what `final` does, but leave it to the reader to divide full-size maps by their `divisor`."""
        output = self.uncalibrated(pipeline)
        if output.full_size and output.score is None and all(each.only_divides_maps for each in pipeline.stages):
            return replace(output, divisor=math.prod(each.divisor for each in pipeline.stages))
        return self.final(pipeline)

    def for_guard(self, pipeline: Pipeline) -> Predictions:
        """The checked `undivided` predictions, with each image's summary if the guard judges whole images.

        A summary takes a pass over every pixel. It is stored, since a guard is often measured where it was fitted.
        """
        output, quality = self.checked(self.undivided(pipeline)), self.store.task.image_quality
        if self.store.task.classifies_images and output.top_label is None:
            # A stage can change the label, and the cost of a promise is measured against the model's own.
            output = replace(
                output, extras={**output.extras, "own_label": top_class(self.uncalibrated(pipeline).logits)[:, 0]}
            )
        if quality is None:
            return output
        key = self.key, pipeline.sampling, pipeline.stages
        if self.is_shifted or (found := self.store.spool.get(key)) is None:
            found = quality.summarise(output, self.batch)
            if not self.is_shifted:
                self.store.spool.put(key, found)
        return replace(output, per_image=output.per_image._replace(summary=found[0], truth=found[1]))

    def checked(self, output: Predictions) -> Predictions:
        """The same predictions. If they hold NaN, the pass over the set ends in an error that names the image."""
        saved = self.batch.outputs
        if output.full_size and saved and output.logits.data_ptr() == saved[0].data_ptr():
            return output  # saved maps are checked when they are read
        return self.loader.nan_check.checked(output, self.batch)

    def _apply(self, stage: Estimator, output: Predictions) -> Predictions:
        """Apply a stage. A slow one's result is stored, since a guard goes over its images three times."""
        if self.is_shifted or not (stage.is_slow and stage.tensors):
            return stage(output)
        if (found := self.store.spool.get((self.key, stage))) is not None:
            return replace(output, **found)
        output = stage(output)
        kept = {"score": output.score, "novelty": output.novelty, "per_image": output.per_image}
        self.store.spool.put((self.key, stage), kept)
        return output
