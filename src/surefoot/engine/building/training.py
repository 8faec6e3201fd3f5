"""The job that trains a network."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.engine.jobs import Entries, finish
from surefoot.predictors.network import Network
from surefoot.predictors.training import Trainer
from surefoot.predictors.training_options import TrainingOptions
from surefoot.predictors.training_state import State, best_of, load_best

_FINISHED = "finished"


@dataclass(frozen=True)
class Training:
    title: str
    start: Network
    options: TrainingOptions
    loader: Loader
    validation: Loader
    seed: int

    def key(self, context: RunContext) -> str:
        recipe = self.options.model_dump(exclude={"finetune_epochs", "finetune_learning_rate"})  # applied already
        recipe["mixed_precision"] = self.options.mixes_precision(context.device)
        task = type(context.task).__name__, context.task.training_settings
        return digest("train", self.start.key, recipe, digest([self.loader.key, self.validation.key]), self.seed, *task)


def train(context: RunContext, trainings: Sequence[Training]) -> list[tuple[Network, float]]:
    """Each trained network, with its validation loss."""
    jobs = [_TrainingJob(training, training.key(context)) for training in trainings]
    found = finish(context, jobs)
    return [_trained(job.training.start, found[job.key].tensors) for job in jobs]


@dataclass(frozen=True)
class _TrainingJob:
    training: Training
    key: str
    checkpoint: Entry | None = None

    @property
    def title(self) -> str:
        return self.training.title

    @property
    def images(self) -> int:
        done = int(self.checkpoint.tensors["epochs"]) if self.checkpoint else 0
        return (self.training.options.epochs - done) * len(self.training.loader)

    @property
    def keys(self) -> list[str]:
        return [self.key]

    def left(self, found: Entries) -> Self | None:
        entry = found.get(self.key)
        return None if entry and entry.info == _FINISHED else replace(self, checkpoint=entry)

    def results(self, context: RunContext, advance: Callable[[int], None]) -> Iterator[Entries]:
        spec, state = self.training, self.checkpoint.tensors if self.checkpoint else None
        own = replace(spec.start, module=copy_module(spec.start.assembled()), head=deepcopy(spec.start.head))
        trainer = Trainer(context.task, spec.options, spec.loader.resident, spec.validation, advance, own.head)
        for state in trainer.epochs(own.module, own.wrap(own.module), spec.seed, state):  # noqa: B020
            if state["epochs"] < spec.options.epochs:
                yield {self.key: Entry(state)}
        assert state is not None
        yield {self.key: Entry(best_of(state), _FINISHED)}


def _trained(start: Network, state: State) -> tuple[Network, float]:
    trained = replace(start, module=copy_module(start.module).eval(), head=deepcopy(start.head))
    load_best(trained.module, state, trained.head)
    return trained, float(state["loss"])
