"""The job that evaluates every method on one set under one shift, decoding and shifting each image once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol, Self

import torch
from torch import Tensor

from surefoot.core.cores import Step
from surefoot.core.digest import digest
from surefoot.core.metric import Evaluation, Layout, MetricType, Outcomes, Resampling
from surefoot.core.predictions import Predictions
from surefoot.core.shift import Shift
from surefoot.core.storage import Entry
from surefoot.core.task import Scope, Task
from surefoot.core.user_code import plugin_digest
from surefoot.data.loader import Loader
from surefoot.data.splits import block_count
from surefoot.engine.context import RunContext
from surefoot.engine.cross_fit import CrossFitted
from surefoot.engine.entries import evaluation_entry, evaluation_from
from surefoot.engine.jobs import Entries, finish
from surefoot.engine.method import Evaluator, Method
from surefoot.engine.slice_recording import Recorder, Slices
from surefoot.engine.store import BatchPredictions
from surefoot.metrics.custom import UserMetric
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.registry import for_every_task
from surefoot.metrics.stopping import early_looks, widened
from surefoot.shifts.registry import shift_digest, shifted

IMAGES_SEEN = "images_seen"  # the one detail of an evaluation that stopped early


class StoppingRule(Protocol):
    """Says whether some of a set's images are enough. It is a dataclass, since it is a part of the cache's keys."""

    def is_settled(self, baseline: Evaluation, guard: Evaluation, resampling: Resampling, share: float) -> bool:
        """Judge the evaluations on this share of the groups. Their intervals allow for stopping."""


@dataclass(frozen=True)
class EvalSet:
    """A set of images under one shift, and how to evaluate methods on it."""

    title: str
    loader: Loader
    scope: Scope
    cross_fitted: bool  # each fold is judged by the fits that never saw it
    shift: Shift | None = None
    strength: float = 0
    keep: bool = False  # a later step will want these predictions again
    outside: bool = False  # it shares no image with the test set, so the guard that is saved can itself be measured
    learned: bool = False  # an estimator that needs "unknowns" is fitted on it, so its folds' fits must judge it
    slices: Slices | None = None  # only on the clean test images, where a `Recorder` notes where each method fails
    stopping: StoppingRule | None = None  # only under a shift, where the baseline and the guard are among the methods
    bfloat16: bool = False  # only under a shift, and in the trial for that

    @property
    def key(self) -> str:
        shift = self.shift and shift_digest(self.shift)
        rounded = ["bfloat16"] * self.bfloat16
        return digest(self.loader.key, self.scope, self.cross_fitted, self.outside, shift, self.strength, *rounded)

    def resampling(self, seed: int, groups: int | None = None) -> Resampling:
        """The bootstrap of the whole set, or of so many of its first groups."""
        blocks = block_count(self.loader.groups)
        # An out-of-distribution set is resampled independently of the test set that it is compared with.
        return resample(blocks, groups or self.loader.groups, seed + (self.scope == "unlabelled"))


def evaluate(context: RunContext, eval_set: EvalSet, methods: Mapping[str, Method]) -> dict[str, Evaluation]:
    """Evaluate each method on one set, or fetch the result from the cache."""
    return evaluate_all(context, [(eval_set, methods)])[0]


def evaluate_all(
    context: RunContext, work: Iterable[tuple[EvalSet, Mapping[str, Method]]]
) -> list[dict[str, Evaluation]]:
    """Evaluate each set's methods on it, or fetch the results from the cache. A cluster takes the sets in parallel."""

    registered = for_every_task()
    codes = [(each.metrics, plugin_digest(each)) for each in registered]

    def key(eval_set: EvalSet, method: Method, methods: Mapping[str, Method]) -> str:
        added = codes if _takes_registered_metrics(eval_set, method) else []
        recorded = eval_set.slices and Recorder.key(eval_set.slices, method, context.settings)
        stops = [eval_set.stopping, *(methods[name].key for name in _deciding(methods))] if eval_set.stopping else []
        return digest("evaluate", method.key, eval_set.key, context.settings.bins, added, recorded, *stops)

    jobs, planned = [], []
    for eval_set, methods in work:
        planned.append(keys := {name: key(eval_set, method, methods) for name, method in methods.items()})
        jobs.append(_EvaluationJob(eval_set, {keys[name]: methods[name] for name in keys}, registered))
    found = finish(context, jobs)
    return [{name: evaluation_from(found[key]) for name, key in keys.items()} for keys in planned]


def _deciding(methods: Mapping[str, Method]) -> tuple[str, str]:
    """The baseline and the guard, whose figures a stopping rule judges. They come first and last."""
    baseline, *_, guard = methods
    return baseline, guard


def _takes_registered_metrics(eval_set: EvalSet, method: Method) -> bool:
    """Unlabelled sets have no right answers to measure, and a guard has metrics of its own."""
    return eval_set.scope != "unlabelled" and not method.evaluators


@dataclass(frozen=True)
class _EvaluationJob:
    eval_set: EvalSet
    methods: Mapping[str, Method]  # by the cache key of each one's result
    registered: tuple[MetricType, ...]  # these travel with the job, since a worker's registry lacks the user's metrics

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
        if missing and self.eval_set.stopping:  # all the methods must stop together
            return self
        return replace(self, methods=missing) if missing else None

    def results(self, context: RunContext, advance: Callable[[int], None]) -> Iterator[Entries]:
        eval_set, entries = self.eval_set, dict[str, Entry]()
        metric_sets, recorders = _accumulators(context, self)
        groups, done = eval_set.loader.group_numbers, 0  # they are numbered in a random order
        for look in early_looks(eval_set.loader.groups) if eval_set.stopping else ():
            _accumulate(context, self, metric_sets, recorders, advance, only=(groups >= done) & (groups < look))
            if entries := self._if_settled(context, metric_sets, done := look):
                yield entries
                return
        _accumulate(context, self, metric_sets, recorders, advance, only=groups >= done if done else None)
        for key, metric_set in metric_sets.items():
            evaluation = metric_set.compute(resampling := eval_set.resampling(context.settings.seed))
            evaluation |= recorders[key].compute(resampling) if recorders else Evaluation()
            entries[key] = evaluation_entry(
                evaluation if eval_set.shift is None else _without_details(evaluation, context.task)
            )
        yield entries

    def _if_settled(self, context: RunContext, metric_sets: Mapping[str, MetricSet], groups: int) -> dict[str, Entry]:
        """The results on so many first groups, if the stopping rule is content with them. Otherwise it is empty."""
        rule, resampling = self.eval_set.stopping, self.eval_set.resampling(context.settings.seed, groups)
        assert rule is not None

        @cache
        def so_far(key: str) -> Evaluation:
            return widened(_without_details(metric_sets[key].compute(resampling), context.task))

        baseline, guard = map(so_far, _deciding(self.methods))
        if not rule.is_settled(baseline, guard, resampling, groups / self.eval_set.loader.groups):
            return {}
        seen = Evaluation(details={IMAGES_SEEN: (self.eval_set.loader.group_numbers < groups).sum()})
        return {key: evaluation_entry(so_far(key) | seen) for key in metric_sets}


def _without_details(evaluation: Evaluation, task: Task) -> Evaluation:
    """Shrink a shifted set's result: drop its details, and keep draws only where the verdict needs a paired test."""
    compared = (task.profile.quality, "ece", "confidence")
    metrics = evaluation.metrics.items()
    return Evaluation({name: each if name in compared else replace(each, draws=None) for name, each in metrics})


@torch.inference_mode()
def _accumulators(context: RunContext, job: _EvaluationJob) -> tuple[dict[str, MetricSet], dict[str, Recorder]]:
    """Each method's empty accumulators, and its recorder if the set has slices."""
    task, eval_set, loader = context.task, job.eval_set, job.eval_set.loader
    layout = Layout(len(task.classes), block_count(loader.groups), context.settings.bins)
    metric_sets, recorders = {}, {}
    for name, method in job.methods.items():
        evaluator = method.evaluators.full if method.evaluators else task
        added = job.registered if _takes_registered_metrics(eval_set, method) else ()
        metric_sets[name] = MetricSet([*evaluator.metric_types(eval_set.scope), *added], layout)
        if eval_set.slices is not None:
            in_a_slice = [*evaluator.metric_types("labelled"), *added]
            recorders[name] = Recorder(context, loader, eval_set.slices, method, in_a_slice)
    return metric_sets, recorders


@torch.inference_mode()
def _accumulate(
    context: RunContext,
    job: _EvaluationJob,
    metric_sets: Mapping[str, MetricSet],
    recorders: Mapping[str, Recorder],
    advance: Callable[[int], None],
    only: Tensor | None,
) -> None:
    """Go once through the set, or the images that `only` marks, adding each method's outcomes to its accumulators."""
    task, eval_set, shift = context.task, job.eval_set, job.eval_set.shift
    # Methods that sample go first, because they also compute the plain pass that the others can reuse.
    methods = dict(sorted(job.methods.items(), key=lambda item: not item[1].spec.sampled))
    evaluators = {name: method.evaluators or CrossFitted.same(task) for name, method in methods.items()}
    reads_logits = any(isinstance(each, UserMetric) for each in job.registered)

    def work(clean: BatchPredictions) -> Iterator[Step]:
        found = clean
        if shift or eval_set.bfloat16:  # neither may read or leave predictions in the store
            batch = shifted(task, clean.batch, shift, eval_set.strength) if shift else clean.batch
            found = clean.shifted_to(replace(batch, autocast=torch.bfloat16 if eval_set.bfloat16 else None))
        for name, method in methods.items():
            # A method uses its fold models on every set, so that its results are comparable with those on the test
            # set. On a set that shares no image with the test set, the guard is measured as it will be saved.
            fold = found.fold if eval_set.cross_fitted and not (eval_set.outside and method.evaluators) else None
            if eval_set.learned and "unknowns" in method.spec.needs:
                fold = found.fold
            pipeline = method.pipeline(fold, shift)
            if method.evaluators:
                output = found.for_guard(pipeline)
            else:
                output = found.checked(found.final(pipeline) if reads_logits else found.undivided(pipeline))
            evaluator, recorder = evaluators[name][fold], recorders.get(name)
            pieces = evaluator.outcomes(output, recorder.in_own_blocks(found.batch) if recorder else found.batch)
            pieces = metric_sets[name].prepared(pieces) if found.is_ahead else pieces
            yield partial(add, name, pieces, evaluator, output, found)
            del pieces  # so that the next method's can take their room

    def add(
        name: str, pieces: Iterable[Outcomes], evaluator: Evaluator, output: Predictions, found: BatchPredictions
    ) -> None:
        metric_sets[name].update(recorders[name].recorded(pieces, evaluator, output, found) if recorders else pieces)

    context.store.go_through(eval_set.loader, work, advance, keep=eval_set.keep, only=only)
