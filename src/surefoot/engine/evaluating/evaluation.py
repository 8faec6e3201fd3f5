"""The job that evaluates every method on one set under one shift, decoding and shifting each image once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from surefoot.core.digest import digest
from surefoot.core.shift import Shift
from surefoot.core.tally import Evaluation, Layout, Resampling
from surefoot.core.task import Scope, Task
from surefoot.data.splits import block_count
from surefoot.data.stream import Feed
from surefoot.engine.building.builder import WHOLE
from surefoot.engine.context import RunContext
from surefoot.engine.entries import evaluation_entry, evaluation_from
from surefoot.engine.fitting.batch_outputs import BatchOutputs
from surefoot.engine.fitting.methods import Method
from surefoot.engine.jobs import Entries, finish
from surefoot.metrics.intervals import resample
from surefoot.metrics.tally_set import TallySet
from surefoot.shifts.batches import shifted
from surefoot.shifts.catalogue import shift_digest


@dataclass(frozen=True)
class Trial:
    title: str
    feed: Feed
    scope: Scope
    cross_fitted: bool  # each fold is judged by the versions that never saw it
    shift: Shift | None = None
    strength: float = 0
    spooled: bool = False  # the guard will want these outputs again
    outside: bool = False  # it shares no image with the test set, so the guard that is saved can itself be measured

    @property
    def key(self) -> str:
        shift = self.shift and shift_digest(self.shift)
        return digest(self.feed.key, self.scope, self.cross_fitted, self.outside, shift, self.strength)

    def resampling(self, seed: int) -> Resampling:
        # An out-of-distribution set is resampled independently of the test set that it is compared with.
        return resample(block_count(self.feed.groups), self.feed.groups, seed + (self.scope == "unlabelled"))


def evaluate(context: RunContext, trial: Trial, methods: Mapping[str, Method]) -> dict[str, Evaluation]:
    return evaluate_all(context, [trial], methods)[0]


def evaluate_all(
    context: RunContext, trials: Iterable[Trial], methods: Mapping[str, Method]
) -> list[dict[str, Evaluation]]:
    """Side by side, where there is a cluster."""

    def keyed(trial: Trial) -> dict[str, str]:
        shared = trial.key, context.settings.bins
        return {name: digest("evaluate", method.key, *shared) for name, method in methods.items()}

    planned = [(trial, keyed(trial)) for trial in trials]
    jobs = [_EvaluationJob(trial, {keys[name]: methods[name] for name in keys}) for trial, keys in planned]
    found = finish(context, jobs)
    return [{name: evaluation_from(found[key]) for name, key in keys.items()} for _, keys in planned]


@dataclass(frozen=True)
class _EvaluationJob:
    trial: Trial
    methods: Mapping[str, Method]  # by the key of each one's result

    @property
    def title(self) -> str:
        return self.trial.title

    @property
    def images(self) -> int:
        return len(self.trial.feed)

    @property
    def keys(self) -> list[str]:
        return list(self.methods)

    def left(self, found: Entries) -> Self | None:
        missing = {key: method for key, method in self.methods.items() if key not in found}
        return replace(self, methods=missing) if missing else None

    def results(self, context: RunContext, advance: Callable[[int], None]) -> Iterator[Entries]:
        trial, entries = self.trial, {}
        for key, tally_set in _tally(context, trial, self.methods, advance).items():
            evaluation = tally_set.compute(trial.resampling(context.settings.seed))
            entries[key] = evaluation_entry(evaluation if trial.shift is None else _slimmed(evaluation, context.task))
        yield entries


def _slimmed(evaluation: Evaluation, task: Task) -> Evaluation:
    """Shifts are many, so each keeps no figures, and draws only for what the verdict compares with the clean set."""
    compared = (task.profile.quality, "ece", "confidence")
    metrics = evaluation.metrics.items()
    return Evaluation({name: each if name in compared else replace(each, draws=None) for name, each in metrics})


@torch.inference_mode()
def _tally(
    context: RunContext, trial: Trial, methods: Mapping[str, Method], advance: Callable[[int], None]
) -> dict[str, TallySet]:
    task, feed = context.task, trial.feed
    # Sampling leaves a plain pass behind for the other methods.
    methods = dict(sorted(methods.items(), key=lambda item: not item[1].recipe.sampled))
    layout = Layout(len(task.classes), block_count(feed.groups), context.settings.bins)
    judges = {name: method.judges or (task,) * (WHOLE + 1) for name, method in methods.items()}
    tally_sets = {name: TallySet(judges[name][WHOLE].tallies(trial.scope), layout) for name in methods}
    for fold, batch in feed.batches():
        if trial.shift:
            batch = shifted(task, batch, trial.shift, trial.strength)
        outputs = BatchOutputs(context, feed, batch, shifted=bool(trial.shift))
        for name, method in methods.items():
            # A method is compared with itself on the test set, so it keeps its folds everywhere. The guard is not.
            version = fold if trial.cross_fitted and not (trial.outside and method.judges) else WHOLE
            output = feed.watch.checked(outputs.calibrated(method.pipeline(version, trial.shift)), batch)
            tally_sets[name].update(judges[name][version].outcomes(output, batch))
        if trial.spooled:
            outputs.spool()
        advance(len(batch))
    return tally_sets
