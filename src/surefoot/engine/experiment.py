"""The comparison itself: plan, enter, fit, advise, certify, evaluate."""

from collections.abc import Sequence
from dataclasses import replace

from surefoot.core.tally import Evaluation
from surefoot.engine.assembly import assemble, method_info
from surefoot.engine.evaluating.advice import advise
from surefoot.engine.evaluating.evaluation import evaluate
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Findings
from surefoot.engine.fitting.material import Material
from surefoot.engine.fitting.methods import Method, fit_methods, unfitted_methods
from surefoot.engine.guarding.making import FittedGuard, check_guard_settings, make_guard
from surefoot.engine.progress import Plan
from surefoot.engine.rosters.lineup import check_may_skip, line_up
from surefoot.engine.rosters.roster import Entrant, Roster
from surefoot.methods.recipes import Recipe


def run_experiment(trials: Trials, roster: Roster) -> tuple[Findings, FittedGuard]:
    return trials.bench.within_memory(lambda: _compare(trials, roster))


def _compare(trials: Trials, roster: Roster) -> tuple[Findings, FittedGuard]:
    bench, train = trials.bench, trials.sets.train
    recipes, skipped = line_up(bench, roster, trials.held_out.groups, unknowns=bool(trials.sets.ood))
    check_guard_settings(bench, roster)
    _announce(trials, roster, recipes, skipped)
    roster.prepare(recipes)
    training = None if train is None else bench.feed(train, trials.preprocess)
    material = Material(bench, trials.held_out, training, [shift.family for shift in trials.shifts])
    methods, judged, unfit = _fit_and_judge(trials, material, [roster.enter(recipe) for recipe in recipes])
    advice = advise(
        [method_info(method) for method in methods.values()],
        judged,
        bench.task.profile,
        trials.for_advice.resampling(bench.settings.seed),
        basis="test" if trials.cross_fitted else "validation",
    )
    guard = make_guard(trials, material, roster, methods, advice.any_cost)
    del material  # its samples are the largest things held
    findings = assemble(trials, methods, trials.evaluate(methods, guard.method, judged), advice, skipped | unfit)
    return replace(findings, guard=guard.info), guard


def _fit_and_judge(
    trials: Trials, material: Material, entrants: Sequence[Entrant]
) -> tuple[dict[str, Method], dict[str, Evaluation], dict[str, str]]:
    """The methods, their evaluations on the images that the advice rests on, and why any could not be fitted."""
    bench, trial = trials.bench, replace(trials.for_advice, kept=True)
    judged: dict[str, Evaluation] = {}
    if any(each.recipe.sampled for each in entrants):  # sampling comes first: it leaves the passes that fitting needs
        unfitted = unfitted_methods(material, entrants)
        judged = evaluate(bench, trial, {name: each for name, each in unfitted.items() if not each.recipe.has_stages})
        trial = replace(trial, title=f"{trial.title}, calibrated")
    methods, unfit = fit_methods(material, entrants)
    for name, reason in unfit.items():
        check_may_skip(bench, name, reason)
    judged |= evaluate(bench, trial, {name: each for name, each in methods.items() if name not in judged})
    return methods, {name: judged[name] for name in methods}, unfit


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
