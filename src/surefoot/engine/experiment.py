"""The comparison itself: plan, enter, fit, advise, certify, evaluate."""

from collections.abc import Sequence
from dataclasses import replace

from surefoot.engine.assembly import assemble, method_info
from surefoot.engine.evaluating.advice import advise
from surefoot.engine.evaluating.evaluation import evaluate
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Findings
from surefoot.engine.fitting.material import Material
from surefoot.engine.fitting.methods import fit_methods, unfitted_methods
from surefoot.engine.guarding.making import Safeguard, make_guard, named_recipe
from surefoot.engine.progress import Plan
from surefoot.engine.rosters.lineup import left_out, line_up
from surefoot.engine.rosters.roster import Roster
from surefoot.methods.recipes import Recipe


def run_experiment(trials: Trials, roster: Roster) -> tuple[Findings, Safeguard]:
    return trials.bench.within_memory(lambda: _compare(trials, roster))


def _compare(trials: Trials, roster: Roster) -> tuple[Findings, Safeguard]:
    bench, train = trials.bench, trials.sets.train
    recipes, skipped = line_up(bench, roster, trials.held_out.groups, unknowns=bool(trials.sets.ood))
    named_recipe(bench, roster)
    _announce(trials, roster, recipes, skipped)
    roster.prepare(recipes)
    training = None if train is None else bench.feed(train, trials.preprocess)
    material = Material(bench, trials.held_out, training, [shift.family for shift in trials.shifts])
    entrants, trial, judged = list(map(roster.enter, recipes)), replace(trials.for_advice, kept=True), {}
    if any(recipe.sampled for recipe in recipes):  # sampling comes first, since it leaves the passes that fitting needs
        ready = {name: each for name, each in unfitted_methods(material, entrants).items() if "+" not in name}
        judged = evaluate(bench, trial, ready)
    methods, unfit = fit_methods(material, entrants)
    for recipe in (recipe for recipe in recipes if recipe.name in unfit):
        skipped |= left_out(bench, recipe, unfit[recipe.name])
    judged |= evaluate(bench, trial, {name: each for name, each in methods.items() if name not in judged})
    judged = {name: judged[name] for name in methods}
    infos, basis = list(map(method_info, methods.values())), "test" if trials.crossed else "validation"
    advice = advise(infos, judged, bench.task.profile, trial.resampling(bench.settings.seed), basis)
    guard = make_guard(trials, material, roster, methods, advice.any_cost)
    del material  # its samples are the largest things held
    findings = assemble(trials, methods, trials.evaluate(methods, guard.method, judged), advice, skipped)
    return replace(findings, guard=guard.info), guard


def _announce(trials: Trials, roster: Roster, recipes: Sequence[Recipe], skipped: dict[str, str]) -> None:
    bench, sets = trials.bench, trials.sets
    images = sum(len(trial.feed) for trial in trials.by_condition.values()) + len(sets.validation or ())
    plan = Plan(
        title=bench.settings.title,
        images=sets.counts(),
        methods=tuple(recipe.name for recipe in recipes),
        skipped=skipped,
        shifts={shift.name: shift.strengths for shift in trials.shifts},
        shifted_images=len(trials.under_shift),
        device=str(bench.device),
        seconds=roster.estimate_seconds(recipes, images),
    )
    bench.progress.plan(plan)
