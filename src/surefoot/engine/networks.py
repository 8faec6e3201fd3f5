"""The jobs that train a network and time it."""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.storage import Entry
from surefoot.data.stream import Feed
from surefoot.engine.jobs import Entries, finish
from surefoot.engine.workbench import Workbench
from surefoot.methods.network import Network, NetworkPredictor
from surefoot.methods.training import State, Trainer, TrainingOptions, load_best

_FINISHED = "finished"


@dataclass(frozen=True)
class Training:
    title: str
    start: Network
    options: TrainingOptions
    feed: Feed
    validation: Feed
    seed: int

    def key(self, bench: Workbench) -> str:
        recipe = self.options.model_dump(exclude={"finetune_epochs", "finetune_learning_rate"})  # applied already
        recipe["mixed_precision"] = self.options.mixes_precision(bench.device)
        task = type(bench.task).__name__, bench.task.training_settings
        return digest("train", self.start.key, recipe, digest([self.feed.key, self.validation.key]), self.seed, *task)


def train(bench: Workbench, trainings: Sequence[Training]) -> list[tuple[Network, float]]:
    """Each trained network, with its validation loss."""
    jobs = [_TrainingJob(training, training.key(bench)) for training in trainings]
    found = finish(bench, jobs)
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
        return (self.training.options.epochs - done) * len(self.training.feed)

    @property
    def keys(self) -> list[str]:
        return [self.key]

    def left(self, found: Entries) -> Self | None:
        entry = found.get(self.key)
        return None if entry and entry.info == _FINISHED else replace(self, checkpoint=entry)

    def results(self, bench: Workbench, advance: Callable[[int], None]) -> Iterator[Entries]:
        spec, state = self.training, self.checkpoint.tensors if self.checkpoint else None
        own = replace(spec.start, module=copy_module(spec.start.assembled()), head=deepcopy(spec.start.head))
        trainer = Trainer(bench.task, spec.options, spec.feed.resident, spec.validation, advance, own.head)
        for state in trainer.epochs(own.module, own.wrap(own.module), spec.seed, state):  # noqa: B020
            if state["epochs"] < spec.options.epochs:
                yield {self.key: Entry(state)}
        assert state is not None
        best = {name: tensor for name, tensor in state.items() if name.startswith(("best.", "loss"))}
        yield {self.key: Entry(best, _FINISHED)}


def _trained(start: Network, state: State) -> tuple[Network, float]:
    trained = replace(start, module=copy_module(start.module).eval(), head=deepcopy(start.head))
    load_best(trained.module, state, trained.head)
    return trained, float(state["loss"])


def seconds_per_image(bench: Workbench, predictor: NetworkPredictor, feed: Feed) -> float:
    """Timed on ever more images, until a call is long enough to tell. Networks of one design share the figure."""
    dropout = predictor.network.dropout if predictor.passes > 1 else None
    design = replace(predictor.network, dropout=dropout and dropout._replace(p=0.1)).design
    key = digest("timing", design, predictor.passes, feed.shape, str(bench.device))
    if key not in bench.timings:
        if (entry := bench.cache.get(key)) is None:
            bench.cache.put(key, entry := Entry({}, _time(predictor, feed)))
        bench.timings[key] = entry.info
    return bench.timings[key]


def _time(predictor: NetworkPredictor, feed: Feed) -> float:
    most = min(len(feed), feed.batch_size(feed.shape))
    count, last, rates = 1, 0, []
    while True:
        batch = feed.load(torch.arange(count))[0]
        start = time.perf_counter()
        for _ in predictor(batch, {}):
            pass
        if feed.device.type != "cpu":
            torch.accelerator.synchronize(feed.device)
        seconds = time.perf_counter() - start
        rates.append(seconds / len(batch))
        # The first call also sets the sampler up, and the first of any size may stall: only a slow one is believed.
        if len(rates) > 1 and (seconds > 1 or (count == last and (seconds > 0.05 or count == most))):
            return min(rates)
        count, last = (max(count, min(2, most)) if seconds > 0.05 else min(most, count * 4)), count
