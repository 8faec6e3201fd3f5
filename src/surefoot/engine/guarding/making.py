"""How a run arrives at its guard: the recommended method, the gate, and thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.pipeline import Pipeline, Stage
from surefoot.core.storage import Entry
from surefoot.core.task import Task
from surefoot.data.stream import Feed
from surefoot.engine.building.builder import WHOLE, MethodBuilder
from surefoot.engine.building.selection import recipe_named
from surefoot.engine.context import RunContext
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Choice
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.methods import Method
from surefoot.engine.guard_info import GuardInfo, Promise
from surefoot.engine.guarding.certifying import Certifier
from surefoot.engine.guarding.judge import GuardJudge
from surefoot.engine.guarding.method_choice import guard_method, requested_recipe
from surefoot.engine.guarding.readings import SetReadings, read_set
from surefoot.methods.recipes import Recipe
from surefoot.posthoc.deciding.conformal import conformal_threshold
from surefoot.posthoc.deciding.decider import FAR, NEVER, Decider
from surefoot.posthoc.scores.gate import familiar_novelty
from surefoot.posthoc.stages import stages_entry, stages_from

_ROUNDING = 1e-3  # keeps the image that set a limit on the same side of it on every device


@dataclass(frozen=True)
class FittedGuard:
    """All that it takes to deploy a run."""

    info: GuardInfo
    pipeline: Pipeline  # its last stage sets `Output.decision`
    method: Method  # its pipelines, one without each fold of `held_out`, stop short of that stage
    held_out: Feed


def check_guard_settings(context: RunContext, builder: MethodBuilder) -> tuple[str, ...]:
    """Check them before any long work, and return the name of each --max-miss."""
    requested_recipe(context, builder)
    return tuple(_watches(context))


def make_guard(
    trials: Trials, fit_data: FitData, builder: MethodBuilder, methods: Mapping[str, Method], choice: Choice
) -> FittedGuard:
    context, options = trials.context, trials.context.settings.guard
    method = guard_method(trials, fit_data, builder, methods, choice)
    watches = _watches(context)
    sets = trials.held_out.key, trials.reserved and trials.reserved.key, trials.cross_fitted
    key = digest("guard", method.key, sets, repr(options), dict(context.task.decider.tensors))
    entry = context.cache.get_or_make(key, lambda: _certify(trials, method, watches))
    stages = stages_from(Entry(entry.tensors, entry.info[0]), context.device)
    deciders = [stage for stage in stages if isinstance(stage, Decider)]
    left_out = trials.reserved.seeds if trials.reserved and trials.cross_fitted else torch.zeros(0, dtype=torch.int64)
    judges = tuple(GuardJudge(context.task, decider, tuple(watches), left_out) for decider in deciders)
    info = _describe(trials, method.recipe, deciders[WHOLE], tuple(Promise(**each) for each in entry.info[1]))
    whole = method.pipelines[WHOLE]
    pipeline = replace(whole, stages=(*whole.stages, deciders[WHOLE]))
    judged = replace(method, key=key, judges=judges)
    return FittedGuard(info, pipeline, judged, trials.for_guard)


def _describe(trials: Trials, recipe: Recipe, decider: Decider, promises: tuple[Promise, ...]) -> GuardInfo:
    options, limits = trials.context.settings.guard, decider.tensors
    return GuardInfo(
        method=recipe.name,
        description=recipe.description,
        named=options.method,
        units=trials.context.task.profile.units,
        promises=promises,
        held_out=len(trials.held_out),
        reserved=len(trials.reserved or ()),
        grouped=trials.held_out.groups < len(trials.held_out),
        dense=decider.dense,
        confidence=options.least_confidence,
        unfamiliar=options.unfamiliar if limits["novelty"] < NEVER else 0,
        by_score="by_confidence" not in limits,
        sets=options.sets if options.sets in limits else "",
        coverage=options.coverage,
        per_class=options.per_class,
        always_in_sets=int((limits[options.sets] == 0).sum()) if options.sets in limits else 0,
    )


def _watches(context: RunContext) -> dict[str, tuple[float, Sequence[int]]]:
    """A watch is one --max-miss. By its name: the most that may be missed, and the classes that it is of."""
    task, watches = context.task, {}
    choices = {**task.class_groups, **{name: (number,) for number, name in enumerate(task.classes)}}
    numbered = {str(number): name for number, name in enumerate(task.classes)}
    for name, level in context.settings.guard.max_miss.items():
        if not (name or task.class_groups):
            raise InputError(f"--max-miss needs a class, such as {task.classes[-1]}={level:g}.")
        if name not in choices:
            name = numbered.get(name, name) if name else next(iter(task.class_groups))
        if name not in choices:
            raise unknown_name("--max-miss class", name, choices)
        watches[name] = level, choices[name]
    return watches


@torch.inference_mode()
def _certify(trials: Trials, method: Method, watches: Mapping[str, tuple[float, Sequence[int]]]) -> Entry:
    """A decider for each fold and one for all; and the promises."""
    context, options, feed = trials.context, trials.context.settings.guard, trials.for_guard
    watched = torch.zeros(len(watches), len(context.task.classes), dtype=torch.bool)
    for row, (_, classes) in zip(watched, watches.values(), strict=True):
        row[list(classes)] = True
    blank = context.task.decider
    assert isinstance(blank, Decider)
    blank = blank.accepting_all(watched)
    # The gate's score trades some of the order among familiar answers for catching unknowns, so it must be asked for.
    if not (options.method and recipe_named(options.method).score):
        blank = blank.at(by_confidence=1)
    (rest,) = read_set(context, feed, [method.pipelines], blank, "Held-out images, for the guard")
    reserved: dict[int, SetReadings] = {}  # by version
    if trials.reserved:
        versions = range(0 if trials.cross_fitted else WHOLE, WHOLE + 1)
        frozen = [[method.pipelines[version]] * WHOLE for version in versions]
        found = read_set(context, trials.reserved, frozen, blank, "Reserved images, for the promise")
        reserved = dict(zip(versions, found, strict=True))
    blanks = [blank.at(novelty=each) for each in _novelty_limits(method, options.unfamiliar)]
    levels = {name: level for name, (level, _) in watches.items()}
    certifier = Certifier(options, levels, blanks[WHOLE], reserved.get(WHOLE))
    whole, promises = certifier.for_all(rest)
    folds = [
        replace(certifier, blank=blanks[fold]).for_fold(rest, reserved.get(fold), whole)
        if trials.cross_fitted
        else whole
        for fold in range(WHOLE)
    ]
    fitted = [_with_estimates(context.task, each, rest.without(fold)) for fold, each in enumerate([*folds, whole])]
    stages = stages_entry(fitted)
    return Entry(stages.tensors, [stages.info, list(map(asdict, promises))])


def _novelty_limits(method: Method, share: float) -> list[float]:
    """For each fold and for the full fit, the novelty that only this share of familiar images exceeds.

    Each gate has a scale of its own, so each limit comes from that gate's own held-out novelties. A fold that has
    just too few of those takes the highest, so that it refers inputs as unfamiliar exactly where the full fit does.
    """
    familiar = [familiar_novelty(pipeline) for pipeline in method.pipelines]
    limits = [conformal_threshold(each, share) for each in familiar]
    distinct = familiar[WHOLE].round(decimals=3).unique()  # copies of an image are no further evidence
    if math.isinf(conformal_threshold(distinct, share)):
        return [FAR] * len(limits)
    highest = [float(each.max()) if len(each) else FAR for each in familiar]
    return [min(pair) + _ROUNDING for pair in zip(limits, highest, strict=True)]


def _with_estimates(task: Task, decider: Decider, held_out: SetReadings) -> Stage:
    """Add what the decider needs to estimate the quality of new answers without their labels."""
    answers = held_out.answers
    decider = decider.with_pass_mark(answers.reading.confidence, answers.reading.label == answers.truth)
    return task.fitted_decider(decider, held_out.images["statistics"]) if held_out.images else decider
