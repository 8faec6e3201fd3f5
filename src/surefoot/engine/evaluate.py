"""The job that evaluates every method on one set under one shift, decoding and shifting each image once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from surefoot.core.digest import digest
from surefoot.core.metric import Evaluation, Layout, Resampling
from surefoot.core.shift import Shift
from surefoot.core.task import Scope, Task
from surefoot.data.loader import Loader
from surefoot.data.splits import block_count
from surefoot.engine.context import RunContext
from surefoot.engine.cross_fit import CrossFitted
from surefoot.engine.entries import evaluation_entry, evaluation_from
from surefoot.engine.jobs import Entries, finish
from surefoot.engine.method import Method
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.shifts.batches import shifted
from surefoot.shifts.catalogue import shift_digest


@dataclass(frozen=True)
class EvalSet:
    title: str
    loader: Loader
    scope: Scope
    cross_fitted: bool  # each fold is judged by the fits that never saw it
    shift: Shift | None = None
    strength: float = 0
    keep: bool = False  # a later step will want these predictions again
    outside: bool = False  # it shares no image with the test set, so the guard that is saved can itself be measured

    @property
    def key(self) -> str:
        shift = self.shift and shift_digest(self.shift)
        return digest(self.loader.key, self.scope, self.cross_fitted, self.outside, shift, self.strength)

    def resampling(self, seed: int) -> Resampling:
        # An out-of-distribution set is resampled independently of the test set that it is compared with.
        return resample(block_count(self.loader.groups), self.loader.groups, seed + (self.scope == "unlabelled"))


def evaluate(context: RunContext, eval_set: EvalSet, methods: Mapping[str, Method]) -> dict[str, Evaluation]:
    return evaluate_all(context, [eval_set], methods)[0]


def evaluate_all(
    context: RunContext, eval_sets: Iterable[EvalSet], methods: Mapping[str, Method]
) -> list[dict[str, Evaluation]]:
    """Side by side, where there is a cluster."""

    def keyed(eval_set: EvalSet) -> dict[str, str]:
        shared = eval_set.key, context.settings.bins
        return {name: digest("evaluate", method.key, *shared) for name, method in methods.items()}

    planned = [(eval_set, keyed(eval_set)) for eval_set in eval_sets]
    jobs = [_EvaluationJob(eval_set, {keys[name]: methods[name] for name in keys}) for eval_set, keys in planned]
    found = finish(context, jobs)
    return [{name: evaluation_from(found[key]) for name, key in keys.items()} for _, keys in planned]


@dataclass(frozen=True)
class _EvaluationJob:
    eval_set: EvalSet
    methods: Mapping[str, Method]  # by the key of each one's result

    @property
    def title(self) -> str:
        return self.eval_set.title

    @property
    def images(self) -> int:
        return len(self.eval_set.loader)

    @property
    def keys(self) -> list[str]:
        return list(self.methods)

    def left(self, found: Entries) -> Self | None:
        missing = {key: method for key, method in self.methods.items() if key not in found}
        return replace(self, methods=missing) if missing else None

    def results(self, context: RunContext, advance: Callable[[int], None]) -> Iterator[Entries]:
        eval_set, entries = self.eval_set, {}
        for key, metric_set in _accumulate(context, eval_set, self.methods, advance).items():
            evaluation = metric_set.compute(eval_set.resampling(context.settings.seed))
            entries[key] = evaluation_entry(
                evaluation if eval_set.shift is None else _slimmed(evaluation, context.task)
            )
        yield entries


def _slimmed(evaluation: Evaluation, task: Task) -> Evaluation:
    """Shifts are many, so each keeps no figures, and draws only for what the verdict compares with the clean set."""
    compared = (task.profile.quality, "ece", "confidence")
    metrics = evaluation.metrics.items()
    return Evaluation({name: each if name in compared else replace(each, draws=None) for name, each in metrics})


@torch.inference_mode()
def _accumulate(
    context: RunContext, eval_set: EvalSet, methods: Mapping[str, Method], advance: Callable[[int], None]
) -> dict[str, MetricSet]:
    task, loader = context.task, eval_set.loader
    # Sampling leaves a plain pass behind for the other methods.
    methods = dict(sorted(methods.items(), key=lambda item: not item[1].spec.sampled))
    layout = Layout(len(task.classes), block_count(loader.groups), context.settings.bins)
    evaluators = {name: method.evaluators or CrossFitted.same(task) for name, method in methods.items()}
    metric_sets = {name: MetricSet(each.full.metric_types(eval_set.scope), layout) for name, each in evaluators.items()}
    for clean in context.store.predict(loader, advance, keep=eval_set.keep):
        shift = eval_set.shift
        found = clean.shifted_to(shifted(task, clean.batch, shift, eval_set.strength)) if shift else clean
        for name, method in methods.items():
            # A method is compared with itself on the test set, so it keeps its folds everywhere. The guard is not.
            fold = found.fold if eval_set.cross_fitted and not (eval_set.outside and method.evaluators) else None
            output = found.checked(found.final(method.pipeline(fold, shift)))
            metric_sets[name].update(evaluators[name][fold].outcomes(output, found.batch))
    return metric_sets
