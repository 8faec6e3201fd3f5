"""From built methods to ones that can be evaluated: a pipeline for each version, with its fitted stages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from surefoot.core.digest import digest
from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Pipeline, Stage
from surefoot.core.shift import Shift
from surefoot.core.tally import Outcomes, Tally
from surefoot.core.task import Scope
from surefoot.engine.building.builder import WHOLE, BuiltMethod
from surefoot.engine.building.selection import recipe_named
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.stages import fit_stages
from surefoot.methods.recipes import Recipe, with_stages
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.stages import stages_from


class Judge(Protocol):
    """What turns outputs into metrics: the task, or a guard's stand-in for it."""

    def tallies(self, scope: Scope) -> Sequence[type[Tally]]: ...

    def outcomes(self, output: Output, batch: Batch) -> Iterable[Outcomes]: ...


@dataclass(frozen=True)
class Method:
    """A method that is ready to be evaluated."""

    built: BuiltMethod
    pipelines: tuple[Pipeline, ...]  # one for each of the built method's versions
    key: str
    judges: tuple[Judge, ...] = ()  # for each version, where it is not judged as the task judges
    # By family of shift, where the calibrator is fitted on shifts: each version's, fitted without that family.
    unseen: Mapping[str, Sequence[Stage]] = field(default_factory=dict)

    @property
    def recipe(self) -> Recipe:
        return self.built.recipe

    def pipeline(self, version: int, shift: Shift | None) -> Pipeline:
        """The one to measure under this shift."""
        pipeline = self.pipelines[version]
        if shift is None or shift.family not in self.unseen:
            return pipeline
        return replace(pipeline, stages=(self.unseen[shift.family][version], *pipeline.stages[1:]))


def fit_methods(fit_data: FitData, built_methods: Sequence[BuiltMethod]) -> tuple[dict[str, Method], dict[str, str]]:
    """The methods by name, and the reason for each of those whose stages cannot be fitted."""
    context, methods = fit_data.context, unfitted_methods(fit_data, built_methods)
    staged = {name: method for name, method in methods.items() if method.recipe.has_stages}
    keys = {name: digest(method.key, fit_data.unseen_families(method.recipe)) for name, method in staged.items()}
    entries = {name: context.cache.get(key) for name, key in keys.items()}
    fit_data.collect([method.pipelines for name, method in staged.items() if entries[name] is None])
    unfit = {}
    for name, method in staged.items():
        if (entry := entries[name]) is None:
            context.cache.put(keys[name], entry := fit_stages(fit_data, method.recipe, method.pipelines))
        if isinstance(entry.info, str):
            unfit[name] = entry.info
            del methods[name]
        else:
            methods[name] = _with_fitted(
                method, stages_from(entry, context.device), fit_data.unseen_families(method.recipe)
            )
    return methods, unfit


def _with_fitted(method: Method, stages: Sequence[Stage], families: Sequence[str]) -> Method:
    """`stages` are in the order in which `fit_stages` stored them."""
    count = len(stages) // len(method.pipelines)
    by_version = [stages[start : start + count] for start in range(0, len(stages), count)]
    pipelines = tuple(
        replace(pipeline, stages=tuple(own[len(families) :]))
        for pipeline, own in zip(method.pipelines, by_version, strict=True)
    )
    unseen = {family: [own[place] for own in by_version] for place, family in enumerate(families)}
    return replace(method, pipelines=pipelines, unseen=unseen)


def unfitted_methods(fit_data: FitData, built_methods: Sequence[BuiltMethod]) -> dict[str, Method]:
    """Methods of the same networks share their outputs with each other and with the guard, so all must merge alike."""
    context = fit_data.context
    guard = recipe_named(context.settings.guard.method or "vanilla")
    for each in built_methods:
        serves_guard = with_stages(each.recipe, guard.calibrator, guard.score) == guard
        if context.task.small_outputs or _needs_members(each.recipe) or (serves_guard and _needs_members(guard)):
            fit_data.apart.add(_networks(each))
    return {each.recipe.name: _unfitted(fit_data, each, _networks(each) in fit_data.apart) for each in built_methods}


def _networks(built: BuiltMethod) -> tuple[str, ...]:
    return tuple(predictor.key for predictor in built.versions[WHOLE])


def _needs_members(recipe: Recipe) -> bool:
    """Keeping passes apart takes room. A lone pass that no calibrator changes is its own member."""
    merged = bool(recipe.calibrator or recipe.ensemble or recipe.sampled)
    return merged and bool(recipe.score) and SCORES[recipe.score].reads_members


def _unfitted(fit_data: FitData, built: BuiltMethod, apart: bool) -> Method:
    context, recipe = fit_data.context, built.recipe
    merge = context.task.merge_apart if apart else context.task.merge
    pipelines = tuple(Pipeline(predictors, merge) for predictors in built.versions)
    fitted_on = [fit_data.held_out if recipe.has_stages else None, fit_data.training if recipe.score else None]
    sampling = [each.sampling for each in pipelines]
    key = digest(context.key, sampling, recipe.calibrator, recipe.score, [feed and feed.key for feed in fitted_on])
    return Method(built, pipelines, key)
