"""From a batch to calibrated predictions: predictors, and the pipeline that joins them to fitted estimators."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from surefoot.core.estimator import Estimator
from surefoot.core.images import Batch
from surefoot.core.predictions import Embedded, Predictions

# What a network returns, before the task makes sense of it: a tensor, or a tuple, list or dict of tensors.
Raw = Any


class Predictor(Protocol):
    """A network, sampled in one way; or a file of saved outputs."""

    @property
    def key(self) -> str:
        """A hash that changes whenever its outputs could."""

    @property
    def passes(self) -> int: ...

    def __call__(self, batch: Batch, shared: dict[Any, Any]) -> Iterable[Raw]:
        """The passes, a few at a time, so that they need not all be in memory: each tensor is (passes, N, ...).

        `shared` holds what predictors have left for each other about this batch.
        """


@dataclass(frozen=True)
class SavedMember:
    """A predictor that reads one model's saved outputs from the batch."""

    number: int
    passes = 1

    @property
    def key(self) -> str:
        return f"saved {self.number}"

    def __call__(self, batch: Batch, shared: dict[Any, Any]) -> Iterable[Raw]:
        assert batch.outputs is not None
        saved = batch.outputs[self.number]
        return [saved[None] if isinstance(saved, Tensor) else saved]


class Embedder(Protocol):
    """Supplies the stages that need the "embedding" with a frozen general encoder's view of each image."""

    @property
    def key(self) -> str:
        """A hash that changes whenever the embeddings could."""

    def embed(self, batch: Batch) -> Embedded: ...

    def attach(self, output: Predictions, embedded: Embedded, batch: Batch) -> Predictions: ...


def apply_stages(
    stages: Iterable[Estimator],
    output: Predictions,
    apply: Callable[[Estimator, Predictions], Predictions] = operator.call,
) -> Predictions:
    """Pass predictions through fitted stages, in order.

    Args:
        stages: The fitted estimators.
        output: The predictions that the first stage is given.
        apply: Applies one stage. Replace it to cache a stage's result, or to name the stage in an error.
    """
    for stage in stages:
        output = apply(stage, output)
    return output


@dataclass(frozen=True)
class Pipeline:
    """Everything that one method does to a batch."""

    predictors: tuple[Predictor, ...]
    merge: Callable[[Iterable[Raw], Batch], Predictions]
    stages: tuple[Estimator, ...] = ()
    embedder: Embedder | None = None  # only if a stage needs it

    @property
    def sampling(self) -> tuple[str, ...]:
        """The keys of its predictors. Pipelines that differ only in their stages have the same."""
        return tuple(predictor.key for predictor in self.predictors)

    @property
    def familiar_novelty(self) -> Tensor:
        """A sample of the novelty that it gives to new familiar images, on the CPU. Empty if it gives none."""
        samples = (stage.familiar_novelty for stage in self.stages)
        return next((each.cpu() for each in samples if each is not None), torch.zeros(0))

    def __call__(self, batch: Batch, shared: dict[Any, Any] | None = None) -> Predictions:
        """Predict a batch. Pipelines that are handed the same `shared` dict for it do their common work once."""
        return apply_stages(self.stages, self.uncalibrated(batch, {} if shared is None else shared))

    def uncalibrated(self, batch: Batch, shared: dict[Any, Any]) -> Predictions:
        """What its first stage is given: the merged passes, with the images' embeddings if a stage needs them."""
        output = self.merged(batch, shared)
        if self.embedder is None:
            return output
        if self.embedder.key not in shared:
            shared[self.embedder.key] = self.embedder.embed(batch)
        return self.embedder.attach(output, shared[self.embedder.key], batch)

    def merged(self, batch: Batch, shared: dict[Any, Any]) -> Predictions:
        """The merged passes of its predictors."""
        if self.sampling not in shared:
            passes = (raw for predictor in self.predictors for raw in predictor(batch, shared))
            shared[self.sampling] = self.merge(passes, batch)
        return shared[self.sampling]
