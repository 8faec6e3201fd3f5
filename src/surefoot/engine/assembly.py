"""From a run's evaluations to its findings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from surefoot.core.exhibits import Gallery, Picture, plain_name
from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Pipeline
from surefoot.core.tally import Evaluation
from surefoot.core.task import Evidence
from surefoot.core.version import __version__
from surefoot.data.stream import Feed
from surefoot.engine.building.builder import WHOLE
from surefoot.engine.collapse import collapse_warnings
from surefoot.engine.evaluating.abstention import unknown_classes
from surefoot.engine.evaluating.trials import Evaluations, Trials
from surefoot.engine.findings import CLEAN, Advice, Condition, Findings, MethodInfo, Sweep
from surefoot.engine.fitting.batch_outputs import BatchOutputs
from surefoot.engine.fitting.methods import Method
from surefoot.engine.named_images import named_images
from surefoot.shifts.batches import shifted
from surefoot.tasks.pictures import picture


def assemble(
    trials: Trials, methods: dict[str, Method], evaluations: Evaluations, advice: Advice, skipped: dict[str, str]
) -> Findings:
    context, sets = trials.context, trials.sets
    each = {
        name: Evidence(name, evaluations[name, CLEAN], sets.test, _Replay(trials, method))
        for name, method in methods.items()
    }
    baseline, *others = each.values()
    evidence = replace(baseline, others=tuple(others), recommended=advice.any_cost.method)
    stages = [(name, stage) for name, method in methods.items() for stage in method.pipelines[WHOLE].stages]
    task = context.task
    task.export(each[evidence.recommended])
    warnings = (
        *sets.warnings,
        *task.warnings(evidence),
        *(text for name in methods for text in collapse_warnings(methods[name].recipe, each[name].evaluation)),
        *(f"{plain_name(name).capitalize()}: {stage.warning}" for name, stage in stages if stage.warning),
    )
    input_notes = tuple(dict.fromkeys(sets.notes))
    notes = (*input_notes, *task.notes(evidence), *_notes(trials, methods))
    labelled = (images for images in (sets.test, sets.validation, sets.reserved, sets.train) if images is not None)
    every_set = (*labelled, *sets.ood.values(), *sets.shifted.values())
    return Findings(
        title=context.settings.title,
        profile=task.profile,
        classes=task.classes,
        methods=tuple(map(method_info, methods.values())),
        advice=advice,
        tables=tuple(task.tables(evidence)),
        galleries=tuple(gallery for gallery in task.galleries(evidence) if gallery.pictures),
        evaluations={key: _without_ranks(evaluation) for key, evaluation in evaluations.items()},
        images=sets.counts(),
        groups=trials.test.groups,
        sweeps=tuple(_sweeps(trials)),
        ood=tuple(sets.ood),
        unknown_classes={name: unknown_classes(images)[0] for name, images in sets.ood.items()},
        fooled=dict(_fooled(trials, methods[baseline.method], evaluations)),
        terms=context.settings.terms,
        skipped=skipped,
        warnings=warnings,
        notes=notes,
        input_notes=input_notes,
        named_images=named_images((*warnings, *notes), every_set),
        paths=tuple(images.name for images in every_set),
        settings=context.settings.as_json(),
        versions={"surefoot": __version__, "torch": str(torch.__version__), "device": str(context.device)},
    )


def _fooled(trials: Trials, method: Method, evaluations: Evaluations) -> Iterator[tuple[str, Gallery]]:
    own = method.recipe.name
    for name, images in trials.sets.ood.items():
        evaluation = evaluations[own, Condition(name)]
        replay = _Replay(trials, method, Condition(name))
        if images.images is not None and "cut" in evaluation.details:
            yield name, trials.context.task.fooled(Evidence(own, evaluation, images, replay))


@dataclass(frozen=True)
class _Replay:
    trials: Trials
    method: Method
    condition: Condition = CLEAN

    def __call__(self, positions: Sequence[int]) -> Iterable[tuple[Batch, Callable[[], Output]]]:
        trial = self.trials.by_condition[self.condition]
        for position in positions:
            (batch,) = trial.feed.load(torch.tensor([position]))
            version = int(trial.feed.folds[position]) if trial.cross_fitted else WHOLE
            yield batch, partial(self._output, self.method.pipelines[version], trial.feed, batch)

    def _output(self, pipeline: Pipeline, feed: Feed, batch: Batch) -> Output:
        """An image that was a batch by itself, as large ones often are, need not be run again."""
        return BatchOutputs(self.trials.context, feed, batch).calibrated(pipeline)


def _sweeps(trials: Trials) -> Iterator[Sweep]:
    def pictured(batch: Batch, caption: str) -> Picture:
        assert batch.images is not None
        return picture(batch.images[0], caption)

    for name in trials.sets.shifted:
        own = trials.by_condition[Condition("test", name, 1)].feed
        samples = pictured(trials.test.first(), "clean"), pictured(own.first(), name)
        yield Sweep(name, "your shifted images", (1,), samples)
    for shift in trials.shifts:
        shown = (0, *reversed(shift.strengths[:: -max(1, len(shift.strengths) // 4)]))
        batches = {f"{each:g}": shifted(trials.context.task, trials.test.first(), shift, each) for each in shown}
        yield Sweep(shift.name, shift.unit, shift.strengths, tuple(map(pictured, batches.values(), batches)))


def _notes(trials: Trials, methods: dict[str, Method]) -> Iterator[str]:
    """How the figures were kept out of sample, and which rest on only some of the images."""
    fitted = any(method.recipe.has_stages for method in methods.values())
    if fitted and trials.cross_fitted:
        yield "With no validation set, each fifth of the test images was calibrated on the other four fifths."
    elif fitted:
        yield "Calibrators were fitted, and methods chosen, on the validation images alone."
    if trials.cross_fitted and trials.test.groups == 1 and trials.context.settings.guard.reserved_share:
        yield "With one group, the guard was measured on the images that set its thresholds, which flatters it."
    if trials.guard_test is not trials.test:
        yield f"With no promise asked, the guard was measured on a random {len(trials.guard_test):,} test images."
    if trials.shifts and len(trials.under_shift) < len(trials.test):
        yield f"Shifts were applied to a random {len(trials.under_shift):,} of the test images (--shift-limit)."
    if any(method.unseen for method in methods.values()):
        yield (
            "Under each built-in shift, +shift-aware was fitted without that shift's whole family, and on other "
            "images. Elsewhere, and in a guard, it is the one fitted on all families."
        )


def method_info(method: Method) -> MethodInfo:
    built, pipeline = method.built, method.pipelines[WHOLE]
    fitted = "; ".join(filter(None, [built.chosen, *(stage.summary for stage in pipeline.stages)]))
    passes = sum(predictor.passes for predictor in pipeline.predictors)
    recipe = built.recipe
    return MethodInfo(
        recipe.name, recipe.description, len(pipeline.predictors), passes, built.trainings, built.seconds, fitted
    )


def _without_ranks(evaluation: Evaluation) -> Evaluation:
    """Without the ranks, which only the out-of-distribution metrics need, or the advice's counts by block."""
    kept = (name for name in evaluation.details if not (name.startswith("ranks") or name.endswith("_by_block")))
    return replace(evaluation, details={name: evaluation.details[name] for name in kept})
