"""The comparison itself: plan, enter, fit, evaluate, advise."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from surefoot.core.errors import InputError
from surefoot.core.images import Batch, Preprocess
from surefoot.core.pipeline import Output
from surefoot.core.shift import Shift
from surefoot.core.tally import Evaluation
from surefoot.core.task import Evidence
from surefoot.core.version import __version__
from surefoot.data.stream import Feed
from surefoot.engine.advice import advise
from surefoot.engine.evaluation import Trial, evaluate, shifted
from surefoot.engine.findings import CLEAN, Advice, Condition, Findings, MethodInfo, Sweep
from surefoot.engine.fitting import Method, fit_methods
from surefoot.engine.material import Material
from surefoot.engine.progress import Plan
from surefoot.engine.roster import WHOLE, Roster
from surefoot.engine.sets import Sets
from surefoot.engine.workbench import Workbench
from surefoot.methods.recipes import Recipe, parse_recipe
from surefoot.metrics.ood import separation
from surefoot.posthoc.calibrators import CALIBRATORS
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.tasks.pictures import picture

Evaluations = dict[tuple[str, Condition], Evaluation]

_FEWEST_GROUPS = 5  # to calibrate on unasked
_SHIFTED_VALUES = 500 * 224 * 224 * 3  # each shift gets this many pixel values by default, and at least 50 images


@dataclass(frozen=True)
class Experiment:
    bench: Workbench
    sets: Sets
    preprocess: Preprocess
    shifts: Sequence[Shift] = ()  # each with the strengths to try

    @cached_property
    def test(self) -> Feed:
        return self.bench.feed(self.sets.test, self.preprocess)

    @cached_property
    def held_out(self) -> Feed:
        """What calibrators are fitted and methods chosen on. Where that is the test set, it is cross-fitted."""
        return self.test if self.sets.validation is None else self.bench.feed(self.sets.validation, self.preprocess)

    @cached_property
    def material(self) -> Material:
        training = None if self.sets.train is None else self.bench.feed(self.sets.train, self.preprocess)
        return Material(self.bench, self.held_out, training)

    def run(self, roster: Roster) -> Findings:
        recipes, skipped = self._recipes(roster)
        self._announce(roster, recipes, skipped)
        methods, unfit = fit_methods(self.material, [roster.enter(recipe) for recipe in recipes])
        for recipe in (recipe for recipe in recipes if recipe.name in unfit):
            skipped |= self._left_out(recipe, unfit[recipe.name])
        evaluations = self._evaluate(methods)
        infos = tuple(map(_info, methods.values()))
        advice = self._advice(methods, infos, evaluations)
        each = {
            name: Evidence(name, evaluations[name, CLEAN], self.sets.test, _Replay(self, method))
            for name, method in methods.items()
        }
        baseline, *others = each.values()
        evidence = replace(baseline, others=tuple(others), recommended=advice.any_cost.method)
        stages = [(name, stage) for name, method in methods.items() for stage in method.pipelines[WHOLE].stages]
        task = self.bench.task
        task.export(each[evidence.recommended])
        return Findings(
            title=self.bench.settings.title,
            profile=task.profile,
            classes=task.classes,
            methods=infos,
            advice=advice,
            tables=tuple(task.tables(evidence)),
            galleries=tuple(gallery for gallery in task.galleries(evidence) if gallery.pictures),
            evaluations={key: _for_the_record(evaluation) for key, evaluation in evaluations.items()},
            images=self.sets.counts(),
            groups=self.test.groups,
            sweeps=tuple(self._sweeps()),
            ood=tuple(self.sets.ood),
            skipped=skipped,
            warnings=(
                *self.sets.warnings,
                *task.warnings(evidence),
                *(f"{name}: {stage.warning}" for name, stage in stages if stage.warning),
            ),
            notes=(*dict.fromkeys(self.sets.notes), *task.notes(evidence), *self._notes(fitted=bool(stages))),
            settings=self.bench.settings.as_json(),
            versions={"surefoot": __version__, "torch": str(torch.__version__), "device": str(self.bench.device)},
        )

    def _usual_methods(self, roster: Roster) -> Sequence[str]:
        if not (own := self.bench.task.profile.calibrators):
            return roster.usual_methods
        usual = [name for name in roster.usual_methods if name != "vanilla+auto"]
        return [*usual[:2], *own, *(name.replace("+temperature", f"+{own[0]}") for name in usual[2:])]

    def _recipes(self, roster: Roster) -> tuple[list[Recipe], dict[str, str]]:
        asked = self.bench.settings.methods
        parsed = [parse_recipe(name, CALIBRATORS, SCORES) for name in asked or self._usual_methods(roster)]
        recipes: list[Recipe] = []
        skipped: dict[str, str] = {}
        for recipe in sorted(dict.fromkeys(parsed), key=lambda recipe: recipe.name != "vanilla"):
            reason = roster.obstacle(recipe)
            if "+" in recipe.name and self.held_out.groups < (2 if asked else _FEWEST_GROUPS):
                reason = reason or "there are too few images, or groups of them, to fit on some and judge on others"
            if reason:
                skipped |= self._left_out(recipe, reason)
            else:
                recipes.append(recipe)
        return recipes, skipped

    def _left_out(self, recipe: Recipe, reason: str) -> dict[str, str]:
        """A usual method that cannot be had is left out with the reason; one asked for by name is an error."""
        if self.bench.settings.methods:
            raise InputError(f"The method {recipe.name} cannot be used: {reason.rstrip('.')}.")
        return {recipe.name: reason}

    @cached_property
    def _trials(self) -> dict[Condition, Trial]:
        crossed = self.held_out is self.test
        trials = {CLEAN: Trial("Clean test images", self.test, "detailed", crossed)}
        for name, images in self.sets.ood.items():
            feed = self.test.beside(images)
            trials[Condition(name)] = Trial(f"Out of distribution: {name}", feed, "unlabelled", crossed)
        for name, images in self.sets.shifted.items():
            trials[Condition("test", name, 1)] = Trial(
                f"Shifted: {name}", self.test.beside(images), "labelled", crossed
            )
        for shift in self.shifts:
            for strength in shift.strengths:
                trial = Trial(
                    f"Shift: {shift.name} {strength:g}", self._under_shift, "labelled", crossed, shift, strength
                )
                trials[Condition("test", shift.name, strength)] = trial
        return trials

    @cached_property
    def _under_shift(self) -> Feed:
        usual = max(50, _SHIFTED_VALUES // torch.Size(self.test.shape).numel())
        return self.test.part(self.bench.settings.data.shift_limit or usual)

    def _announce(self, roster: Roster, recipes: Sequence[Recipe], skipped: dict[str, str]) -> None:
        images = sum(len(trial.feed) for trial in self._trials.values()) + len(self.sets.validation or ())
        plan = Plan(
            title=self.bench.settings.title,
            images=self.sets.counts(),
            methods=tuple(recipe.name for recipe in recipes),
            skipped=skipped,
            shifts={shift.name: shift.strengths for shift in self.shifts},
            shifted_images=len(self._under_shift),
            device=str(self.bench.device),
            seconds=roster.estimate_seconds(recipes, images),
        )
        self.bench.progress.plan(plan)

    def _evaluate(self, methods: dict[str, Method]) -> Evaluations:
        seed = self.bench.settings.seed
        evaluations: Evaluations = {}
        for condition, trial in self._trials.items():
            for name, evaluation in evaluate(self.bench, trial, methods).items():
                if trial.scope == "unlabelled":
                    inside = evaluations[name, CLEAN], self._trials[CLEAN].resampling(seed)
                    evaluation = separation(*inside, evaluation, trial.resampling(seed))
                evaluations[name, condition] = evaluation
        return evaluations

    def _advice(self, methods: dict[str, Method], infos: Sequence[MethodInfo], evaluations: Evaluations) -> Advice:
        basis, trial, judged = "test", self._trials[CLEAN], {name: evaluations[name, CLEAN] for name in methods}
        if self.held_out is not self.test and len(methods) > 1:
            basis, trial = "validation", Trial("Validation images", self.held_out, "labelled", cross_fitted=True)
            judged = evaluate(self.bench, trial, methods)
        return advise(infos, judged, self.bench.task.profile, trial.resampling(self.bench.settings.seed), basis)

    def _sweeps(self) -> Iterator[Sweep]:
        for name, images in self.sets.shifted.items():
            samples = (
                picture(_pixels(feed.first()), caption)
                for feed, caption in ((self.test, "clean"), (self.test.beside(images), name))
            )
            yield Sweep(name, "your shifted images", (1,), tuple(samples))
        for shift in self.shifts:
            shown = (0, *reversed(shift.strengths[:: -max(1, len(shift.strengths) // 4)]))
            batches = (shifted(self.bench.task, self.test.first(), shift, strength) for strength in shown)
            samples = (picture(_pixels(batch), f"{strength:g}") for batch, strength in zip(batches, shown, strict=True))
            yield Sweep(shift.name, shift.unit, shift.strengths, tuple(samples))

    def _notes(self, fitted: bool) -> Iterator[str]:
        if fitted and self.held_out is self.test:
            yield "With no validation set, each fifth of the test images was calibrated on the other four fifths."
        elif fitted:
            yield "Calibrators were fitted, and methods chosen, on the validation images alone."
        if self.shifts and len(self._under_shift) < len(self.test):
            yield f"Shifts were applied to a random {len(self._under_shift):,} of the test images (--shift-limit)."


@dataclass(frozen=True)
class _Replay:
    experiment: Experiment
    method: Method

    def __call__(self, positions: Sequence[int]) -> Iterable[tuple[Batch, Callable[[], Output]]]:
        test = self.experiment.test
        for position in positions:
            (batch,) = test.load(torch.tensor([position]))
            version = int(test.folds[position]) if self.experiment.held_out is test else WHOLE
            yield batch, partial(self.method.pipelines[version], batch)


def _pixels(batch: Batch) -> torch.Tensor:
    assert batch.images is not None
    return batch.images[0]


def _info(method: Method) -> MethodInfo:
    entrant, pipeline = method.entrant, method.pipelines[WHOLE]
    fitted = "; ".join(filter(None, [entrant.chosen, *(stage.summary for stage in pipeline.stages)]))
    passes = sum(predictor.passes for predictor in pipeline.predictors)
    recipe = entrant.recipe
    return MethodInfo(
        recipe.name, recipe.description, len(pipeline.predictors), passes, entrant.trainings, entrant.seconds, fitted
    )


def _for_the_record(evaluation: Evaluation) -> Evaluation:
    """Without each answer's rank, which only the out-of-distribution metrics needed."""
    return replace(
        evaluation, details={name: each for name, each in evaluation.details.items() if not name.startswith("ranks")}
    )
