"""How a run arrives at its guard: the recommended method, the gate, and thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.pipeline import Pipeline
from surefoot.core.storage import Entry
from surefoot.data.stream import Feed
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Choice
from surefoot.engine.fitting.material import Material
from surefoot.engine.fitting.methods import Method, fit_methods
from surefoot.engine.guard_info import GuardInfo, Promise
from surefoot.engine.guarding.certifying import Certifier
from surefoot.engine.guarding.judge import GuardJudge
from surefoot.engine.guarding.method_choice import steadied
from surefoot.engine.guarding.readings import Survey, surveys
from surefoot.engine.rosters.lineup import FEWEST_GROUPS
from surefoot.engine.rosters.roster import WHOLE, Roster
from surefoot.engine.workbench import Workbench
from surefoot.methods.recipes import Recipe, parse_recipe, with_stages
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS
from surefoot.posthoc.deciding.decider import NEVER, Decider
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.stages import stages_entry, stages_from


@dataclass(frozen=True)
class Safeguard:
    """All that it takes to deploy a run."""

    info: GuardInfo
    pipeline: Pipeline  # its last stage sets `Output.decision`
    method: Method  # its pipelines, one without each fold of `held_out`, stop short of that stage
    held_out: Feed


def named_recipe(bench: Workbench, roster: Roster) -> Recipe | None:
    """The method that the settings name for the guard. Also checks the rest of them, before any long work."""
    _watches(bench)
    if not (name := bench.settings.guard.method):
        return None
    recipe = parse_recipe(name, CALIBRATORS, SCORES)
    if reason := roster.obstacle(recipe):
        raise InputError(f"The guard's method {recipe.name} cannot be used: {reason.rstrip('.')}.")
    return recipe


def make_guard(
    trials: Trials, material: Material, roster: Roster, methods: Mapping[str, Method], choice: Choice
) -> Safeguard:
    bench, options = trials.bench, trials.bench.settings.guard
    method, watches = _fitted(trials, material, roster, methods, choice), _watches(bench)
    sets = trials.held_out.key, trials.reserved and trials.reserved.key, trials.crossed
    key = digest("guard", method.key, sets, repr(options))
    if (entry := bench.cache.get(key)) is None:
        bench.cache.put(key, entry := _certify(trials, method, watches))
    stages = stages_from(Entry(entry.tensors, entry.info[0]), bench.device)
    deciders = [stage for stage in stages if isinstance(stage, Decider)]
    chose = trials.reserved.seeds if trials.reserved and trials.crossed else torch.zeros(0, dtype=torch.int64)
    judges = tuple(GuardJudge(bench.task, decider, tuple(watches), chose) for decider in deciders)
    whole, limits, recipe = method.pipelines[WHOLE], deciders[WHOLE].tensors, method.entrant.recipe
    info = GuardInfo(
        method=recipe.name,
        description=recipe.description,
        units=bench.task.profile.units,
        promises=tuple(Promise(**each) for each in entry.info[1]),
        held_out=len(trials.held_out),
        reserved=len(trials.reserved or ()),
        grouped=trials.held_out.groups < len(trials.held_out),
        dense=deciders[WHOLE].dense,
        confidence=options.least_confidence,
        unfamiliar=options.unfamiliar if limits["novelty"] < NEVER else 0,
        sets=options.sets if options.sets in limits else "",
        coverage=options.coverage,
        per_class=options.per_class,
        always_in_sets=int((limits[options.sets] == 0).sum()) if options.sets in limits else 0,
    )
    pipeline = replace(whole, stages=(*whole.stages, deciders[WHOLE]))
    judged = replace(method, key=key, judges=judges)
    return Safeguard(info, pipeline, judged, trials.for_guard)


def _fitted(
    trials: Trials, material: Material, roster: Roster, methods: Mapping[str, Method], choice: Choice
) -> Method:
    bench, named = material.bench, named_recipe(material.bench, roster)
    recipe = named or steadied(trials, material, methods, methods[choice.method])
    siblings = [each.entrant for each in methods.values() if _bare(each.entrant.recipe) == _bare(recipe)]
    entrant, calibrator = siblings[0] if siblings else roster.enter(recipe), recipe.calibrator
    plainest = with_stages(recipe, (*bench.task.profile.calibrators, "temperature")[0], "")
    # Few images may not show that a calibrator helps. It is free, so only measurable harm keeps it out.
    if not (named or calibrator) and (plainest.name in choice.tied or plainest.name not in methods):
        calibrator = plainest.calibrator
    # On pixels the gate is the confidence alone, which the decider reads itself, and only where it looks.
    gate = "gate" if bench.task.small_outputs or recipe.lineage != "plain" else ""
    wanted = [with_stages(recipe, calibrator, (named and named.score) or gate), with_stages(recipe, calibrator, "")]
    reason = "there are too few images to fit it on"
    for each in wanted[: 1 if named and named.score else 2] if material.held_out.groups >= FEWEST_GROUPS else ():
        if each.name in methods:
            return methods[each.name]
        fitted, unfit = fit_methods(material, [replace(entrant, recipe=each)])
        if fitted:
            return fitted[each.name]
        reason = unfit[each.name]
    if recipe.name in methods:
        return methods[recipe.name]
    if recipe != _bare(recipe):
        raise InputError(f"The guard's method {recipe.name} cannot be used: {reason.rstrip('.')}.")
    return fit_methods(material, [replace(entrant, recipe=recipe)])[0][recipe.name]


def _bare(recipe: Recipe) -> Recipe:
    return with_stages(recipe, "", "")


def _watches(bench: Workbench) -> dict[str, tuple[float, Sequence[int]]]:
    """By name: the most that may be missed, and the classes that it is of."""
    task, watches = bench.task, {}
    choices = {**task.class_groups, **{name: (number,) for number, name in enumerate(task.classes)}}
    numbered = {str(number): name for number, name in enumerate(task.classes)}
    for name, level in bench.settings.guard.max_miss.items():
        if not (name or task.class_groups):
            raise InputError(f"--max-miss needs a class, such as {task.classes[-1]}={level:g}.")
        name = name if name in choices else numbered.get(name, name) or next(iter(task.class_groups))
        if name not in choices:
            raise unknown_name("--max-miss class", name, choices)
        watches[name] = level, choices[name]
    return watches


@torch.inference_mode()
def _certify(trials: Trials, method: Method, watches: Mapping[str, tuple[float, Sequence[int]]]) -> Entry:
    """A decider for each fold and one for all; and the promises."""
    bench, options, feed = trials.bench, trials.bench.settings.guard, trials.for_guard
    watched = torch.zeros(len(watches), len(bench.task.classes), dtype=torch.bool)
    for row, (_, classes) in zip(watched, watches.values(), strict=True):
        row[list(classes)] = True
    blank = bench.task.decider
    assert isinstance(blank, Decider)
    blank = blank.accepting_all(watched)
    (rest,) = surveys(bench, feed, [method.pipelines], blank, "Held-out images, for the guard")
    reserved: dict[int, Survey] = {}  # by version
    if trials.reserved:
        versions = range(0 if trials.crossed else WHOLE, WHOLE + 1)
        frozen = [[method.pipelines[version]] * WHOLE for version in versions]
        found = surveys(bench, trials.reserved, frozen, blank, "Reserved images, for the promise")
        reserved = dict(zip(versions, found, strict=True))
    certifier = Certifier(options, {name: level for name, (level, _) in watches.items()}, blank, reserved.get(WHOLE))
    whole, promises = certifier.whole(rest)
    folds = [
        certifier.version(rest.without(fold), reserved.get(fold), whole, promises)
        if trials.crossed and feed.groups > 1
        else whole
        for fold in range(WHOLE)
    ]
    answers = [*(rest.answers.without(fold) for fold in range(WHOLE)), rest.answers]
    stages = stages_entry(
        [
            decider.with_pass_mark(each.reading.confidence, each.reading.label == each.truth)
            for decider, each in zip([*folds, whole], answers, strict=True)
        ]
    )
    return Entry(stages.tensors, [stages.info, list(map(asdict, promises))])
