"""What a run offers its methods: networks that are trained once for all of them, images, and the cache."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import Batch
from surefoot.core.model import Model
from surefoot.core.seeds import derive
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.data.splits import hold_out
from surefoot.engine.building.timing import seconds_per_image
from surefoot.engine.context import RunContext
from surefoot.engine.jobs import Entries, finish
from surefoot.engine.splits import Splits
from surefoot.predictors.head import HeadSite, head_site
from surefoot.predictors.method import PLAIN, Table, Trained, Training, TrainingPlan, Value
from surefoot.predictors.network import Network, NetworkPredictor, Placement
from surefoot.predictors.registry import TABLES
from surefoot.predictors.training import State, Trainer, TrainingOptions, collected_in, load_best, result_of

_FINISHED = "finished"  # tells a training's result from a checkpoint, which has the same key in the cache


class RunResources:
    """The engine's side of `surefoot.predictors.method.Resources`, which documents each member."""

    def __init__(self, context: RunContext, model: Model, splits: Splits, held_out: Loader, from_scratch: bool) -> None:
        settings = context.settings
        self.context, self.model, self.held_out, self.from_scratch = context, model, held_out, from_scratch
        self.task, self.device, self.seed = context.task, context.device, settings.seed
        self.members = settings.members if from_scratch else len(model.trained)
        self.methods_are_named = bool(settings.methods or settings.guard.method)
        self.may_cut_short = settings.may_race and not settings.guard.method and settings.shifts is None
        self.training_images = None if splits.train is None else context.loader(splits.train, model.preprocess)
        self._splits = splits
        self._which = ""  # names a later repeat in the progress display
        self._trained: dict[tuple[Training, int], Trained] = {}
        self._results: dict[Hashable, Any] = {}

    def repeat(self, number: int) -> Self:
        """The same images for a later repeat of the study, whose networks are trained from another seed."""
        _ = self._training_loaders  # all repeats share the split, and the decoded images
        other = copy(self)
        other.seed, other._trained, other._results = derive(self.seed, "repeat", number), {}, {}
        other._which = f", repeat {number + 1}"
        return other

    @property
    def example(self) -> Tensor:
        images = self.held_out.first().images
        assert images is not None
        return images

    @cached_property
    def head_site(self) -> HeadSite:
        return head_site(self.model, self.start().module, self.example.cpu())

    def options(self, kind: type[Table]) -> Table:
        return getattr(self.context.settings, next(name for name, each in TABLES.items() if issubclass(each, kind)))

    def start(self, number: int = 0) -> Network:
        if not self.from_scratch:
            return self.once(("given", number), lambda: Network(self.model, self.model.trained[number]))
        assert self.model.fresh is not None
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(derive(self.seed, "weights", number))
            return Network(self.model, self.model.fresh().eval())

    def network(self, training: Training, number: int = 0) -> Network:
        return self.trained(training, number).network if training.takes_place(self) else self.start(number)

    def trained(self, training: Training, number: int = 0) -> Trained:
        self.train_missing([(training, number)])
        return self._trained[training, number]

    def train_missing(self, wanted: Iterable[tuple[Training, int]]) -> None:
        """Carry out those of these trainings, each with its member's number, that have not been."""
        missing = [each for each in wanted if each not in self._trained]
        results = self.train([self._plan(*each) for each in missing])
        self._trained.update(zip(missing, results, strict=True))

    def train(self, plans: Sequence[TrainingPlan]) -> list[Trained]:
        jobs = [_TrainingJob(plan, *self._training_loaders, self._training_key(plan)) for plan in plans]
        found = finish(self.context, jobs)
        return [job.trained(found[job.key].tensors) for job in jobs]

    def training_batches(self, title: str, options: TrainingOptions, most: int) -> Iterator[Batch]:
        loader, validation = self._training_loaders
        trainer = Trainer(self.task, options, loader.resident, validation)
        steps = min(trainer.steps, max(1, most // options.batch_size))
        with self.context.progress.step(title, steps * min(options.batch_size, len(loader))) as advance:
            for batch in islice(trainer.batches(0, self.seed), steps):
                yield batch
                advance(len(batch))

    def batches(self, title: str, loader: Loader) -> Iterator[tuple[int, Batch]]:
        with self.context.progress.step(title, len(loader)) as advance:
            for found in self.context.store.predict(loader, advance):
                yield found.fold, found.batch

    def predictor(self, network: Network, passes: int = 1) -> NetworkPredictor:
        predictor = NetworkPredictor(network, passes)
        return self.once(("predictor", predictor.key), lambda: predictor)

    def seconds_per_image(self, passes: int = 1, dropout: Placement | None = None) -> float:
        def measure() -> float:
            network = replace(self.start(), dropout=dropout) if dropout else self.start()
            return seconds_per_image(self.context, self.predictor(network, passes), self.held_out)

        return self.once(("seconds", passes, dropout), measure)

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]

    def cached(self, key: object, make: Callable[[], Entry]) -> Entry:
        return self.context.cache.get_or_make(digest(self.context.key, key), make)

    def _plan(self, training: Training, number: int) -> TrainingPlan:
        start = training.network(self, self.network(PLAIN, number) if training.continues else self.start(number))
        title, seed = f"Training network {number + 1} ({training.name}){self._which}", derive(self.seed, number)
        return TrainingPlan(title, start, training.options(self), seed, training.callback(self))

    def _training_key(self, plan: TrainingPlan) -> str:
        """The key leaves out surefoot's version, so that trained weights outlive an upgrade."""
        images = digest([loader.key for loader in self._training_loaders])
        task = type(self.task).__name__, self.task.training_settings
        callback = [type(plan.callback).__name__, plan.callback] if plan.callback else []
        return digest("train", plan.start.key, plan.options.in_effect(self.device), images, plan.seed, *task, *callback)

    @cached_property
    def _training_loaders(self) -> tuple[Loader, Loader]:
        """The images to train on, and those that choose the epoch: the validation set, or else a tenth of the first."""
        assert self._splits.train is not None
        images, checks = self._splits.train, self._splits.validation
        if checks is None:
            images, checks = hold_out(images, 0.1, self.seed)
        if not len(checks):
            raise InputError(f"{images.name} is too small to set images aside for checkpoints. Give --validation.")
        return self.context.loader(images, self.model.preprocess), self.context.loader(checks, self.model.preprocess)


@dataclass(frozen=True)
class _TrainingJob:
    """The job that trains one network. Its entry in the cache is a checkpoint until the last epoch is done."""

    plan: TrainingPlan
    loader: Loader
    validation: Loader
    key: str
    checkpoint: Entry | None = None

    @property
    def title(self) -> str:
        return self.plan.title

    @property
    def images(self) -> int:
        done = int(self.checkpoint.tensors["epochs"]) if self.checkpoint else 0
        return (self.plan.options.epochs - done) * len(self.loader)

    @property
    def keys(self) -> list[str]:
        return [self.key]

    def left(self, found: Entries) -> Self | None:
        entry = found.get(self.key)
        return None if entry and entry.info == _FINISHED else replace(self, checkpoint=entry)

    def results(self, context: RunContext, advance: Callable[[int], None]) -> Iterator[Entries]:
        plan, state = self.plan, self.checkpoint.tensors if self.checkpoint else None
        own = replace(plan.start, module=copy_module(plan.start.assembled()), head=deepcopy(plan.start.head))
        loader = self.loader.resident
        trainer = Trainer(context.task, plan.options, loader, self.validation, advance, own.head, plan.callback)
        for state in trainer.epochs(own.module, own.wrap(own.module), plan.seed, state):  # noqa: B020
            if state["epochs"] < plan.options.epochs:
                yield {self.key: Entry(state)}
        assert state is not None
        yield {self.key: Entry(result_of(state), _FINISHED)}

    def trained(self, result: State) -> Trained:
        """A copy of the starting network with the trained weights."""
        start = self.plan.start
        network = replace(start, module=copy_module(start.module).eval(), head=deepcopy(start.head))
        load_best(network.module, result, network.head)
        return Trained(network, float(result["loss"]), collected_in(result), self.key)
