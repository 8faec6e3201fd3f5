"""A network with its weights and inserted dropout, and the predictor that runs it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch
from surefoot.core.model import Model
from surefoot.core.pipeline import Raw
from surefoot.core.seeds import reseed
from surefoot.models.features import WithFeatures
from surefoot.predictors.dropout import add_dropout
from surefoot.predictors.heads.head import Head
from surefoot.predictors.sampling.sampler import Sampler


class Placement(NamedTuple):
    where: tuple[str, ...]
    p: float

    def __str__(self) -> str:
        return f"p = {self.p:g} after {', '.join(self.where)}"


@dataclass(frozen=True)
class Network:
    """Weights, the dropout that is inserted into them, and a head that is trained beside them."""

    model: Model
    module: nn.Module
    dropout: Placement | None = None
    head: Head | None = None

    @cached_property
    def design(self) -> str:
        """A hash of all but the weights."""
        head = [self.head.description] if self.head else []
        return digest(self.model.source_digest, self.model.preprocess, repr(self.module), self.dropout, *head)

    @cached_property
    def key(self) -> str:
        return digest(self.design, *(part.state_dict() for part in (self.module, self.head) if part is not None))

    @property
    def last_layer(self) -> nn.Module:
        """The one that is given the features, if the model has any."""
        return self.module.get_submodule(self.model.feature_layer.strip("."))

    def assembled(self) -> nn.Module:
        """The module itself, or a copy with the dropout."""
        return add_dropout(self.module, self.dropout.p, self.dropout.where) if self.dropout else self.module

    def wrap(self, module: nn.Module) -> nn.Module:
        return self.head.wrap(self.model, module) if self.head else self.model.wrap(module)

    def runnable(self) -> nn.Module:
        """From images in [0, 1] to the task's raw output, with features where the model has them."""
        module = self.assembled()
        wrapped = self.wrap(module)
        if not self.model.feature_layer:
            return wrapped
        last, *early = map(module.get_submodule, (self.model.feature_layer.strip("."), *self.model.early_layers))
        return WithFeatures(wrapped, last, early)


@dataclass(frozen=True)
class NetworkPredictor:
    network: Network
    passes: int = 1

    @cached_property
    def key(self) -> str:
        return digest(self.network.key, self.passes)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.network.runnable(), self.passes)

    def __call__(self, batch: Batch, shared: dict[Any, Any]) -> Iterable[Raw]:
        """The pass with dropout off comes almost free with sampling, so it is left for others with these weights."""
        weights = self.network.module, self.network.head
        if self.passes > 1 or weights not in shared:
            passes = self._run(batch)
            plain = shared.setdefault(weights, next(passes))
            once = {"channel_stds": plain["channel_stds"]} if self.network.model.early_layers else {}
            yield from (raw | once if once else raw for raw in passes)
        if self.passes == 1:
            yield shared[weights]

    def set_up(self, images: Tensor) -> None:
        """What the first call would otherwise begin with."""
        with self._reporting_failure(images):
            self._sampler.set_up(images)

    def _reporting_failure(self, images: Tensor) -> AbstractContextManager[None]:
        shape = "×".join(map(str, images.shape[1:]))
        return as_input_error(
            f"{self.network.model.name} fails on images of {shape}. If it takes one size only, state --size"
        )

    def _run(self, batch: Batch) -> Iterator[Raw]:
        assert batch.images is not None
        with self._reporting_failure(batch.images):
            seeds = reseed(batch.seeds, "dropout") if self.passes > 1 else None
            yield from self._sampler(batch.images, seeds, plain_first=self.passes > 1)
