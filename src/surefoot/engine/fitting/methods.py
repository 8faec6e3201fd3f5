"""Fitting calibrators and scores: once on all the held-out images, and once without each fold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from surefoot.core.allocator import release_memory, release_memory_if_grown
from surefoot.core.digest import digest
from surefoot.core.images import Batch
from surefoot.core.pipeline import Inapplicable, Output, Pipeline, Rows, Stage
from surefoot.core.shift import Shift
from surefoot.core.storage import Entry
from surefoot.core.tally import Outcomes, Tally
from surefoot.core.task import Scope
from surefoot.data.splits import FOLDS
from surefoot.engine.building.builder import WHOLE, BuiltMethod
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.shifted_rows import with_shifted
from surefoot.methods.recipes import Recipe, parse_recipe, with_stages
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.stages import stages_entry, stages_from
from surefoot.shifts.catalogue import FAMILIES


class Judge(Protocol):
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
    keys = {name: digest(method.key, _unseen_families(fit_data, method)) for name, method in staged.items()}
    entries = {name: context.cache.get(key) for name, key in keys.items()}
    fit_data.collect([method.pipelines for name, method in staged.items() if entries[name] is None])
    unfit = {}
    for name, method in staged.items():
        if (entry := entries[name]) is None:
            context.cache.put(keys[name], entry := _fit(fit_data, method))
        if isinstance(entry.info, str):
            unfit[name] = entry.info
            del methods[name]
        else:
            methods[name] = _with_fitted(method, stages_from(entry, context.device), _unseen_families(fit_data, method))
    return methods, unfit


def _with_fitted(method: Method, stages: Sequence[Stage], families: Sequence[str]) -> Method:
    """`stages` are in the order in which `_fit` stored them."""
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
    guard = parse_recipe(context.settings.guard.method or "vanilla", CALIBRATORS, SCORES)
    for each in built_methods:
        serves_guard = with_stages(each.recipe, guard.calibrator, guard.score) == guard
        if context.task.small_outputs or _needs_members(each.recipe) or (serves_guard and _needs_members(guard)):
            fit_data.apart.add(_networks(each))
    return {each.recipe.name: _unfitted(fit_data, each, _networks(each) in fit_data.apart) for each in built_methods}


def _unseen_families(fit_data: FitData, method: Method) -> list[str]:
    fitted_on = FAMILIES if method.recipe.calibrator == ShiftAware.name else ()
    return [family for family in fitted_on if family in fit_data.families]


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


@torch.inference_mode(False)
def _fit(fit_data: FitData, method: Method) -> Entry:
    """The stages of every version in turn, or else the reason why there are none."""
    try:
        if len((fit_data.rows(method.pipelines).blocks % FOLDS).unique()) < 2:
            raise Inapplicable(f"too few {fit_data.context.task.profile.units} were found to fit it on")
        return stages_entry([stage for fold in _folds() for stage in _stages(fit_data, method, fold)])
    except Inapplicable as reason:
        return Entry({}, str(reason))


def _stages(fit_data: FitData, method: Method, fold: int) -> list[Stage]:
    """A calibrator without each unseen family, then the pipeline's own stages."""
    recipe, stages = method.recipe, []
    if recipe.calibrator:
        key = tuple(each.sampling for each in method.pipelines), recipe.calibrator
        if key not in fit_data.calibrators:
            fit_data.calibrators[key] = _calibrators(fit_data, method)
        stages += fit_data.calibrators[key][fold]
    if recipe.score:
        score = SCORES[recipe.score]
        apart = fit_data.context.task.small_outputs or score.reads_members
        whole, references = fit_data.rows(method.pipelines, apart), []
        if score.reads_features:
            references = fit_data.references(method.pipelines[WHOLE].predictors, whole, _others(whole, fold))
            if whole.member_logits is not None:  # they need not be copied: at most it asks whether there are any
                whole = replace(whole, member_logits=whole.member_logits[:, :0])
        rows = _without(whole, fold)
        stages.append(score.fit(rows.after(stages[-1]) if stages else rows, references))
    return stages


def _calibrators(fit_data: FitData, method: Method) -> list[list[Stage]]:
    name = method.recipe.calibrator
    if name != ShiftAware.name:
        return [[CALIBRATORS[name](_without(fit_data.rows(method.pipelines), fold))] for fold in _folds()]
    clean = fit_data.rows(method.pipelines, apart=True)
    for fold in _folds():  # before the long work
        ShiftAware.check(_without(clean, fold))
    rows = with_shifted(fit_data.context, fit_data.held_out, method.pipelines, clean)
    release_memory()
    left_out = [*(FAMILIES[family] for family in _unseen_families(fit_data, method)), None]
    return [list(ShiftAware.fit_each(_without(rows, fold), left_out)) for fold in _folds()]


def _folds() -> Iterator[int]:
    """Those of each version in turn. Each fit leaves its small result among the holes of its large temporaries."""
    for fold in range(WHOLE + 1):
        release_memory_if_grown()
        yield fold


def _without(rows: Rows, fold: int) -> Rows:
    return rows if (places := _others(rows, fold)) is None else rows.select(places)


def _others(rows: Rows, fold: int) -> Tensor | None:
    """The places of the other folds' rows. None stands for all."""
    return None if fold == WHOLE else (rows.blocks % FOLDS != fold).nonzero()[:, 0]
