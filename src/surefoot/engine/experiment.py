"""The comparison itself: plan, build, fit, advise, certify, evaluate."""

from collections.abc import Sequence
from dataclasses import replace

from surefoot.core.tally import Evaluation
from surefoot.engine.assembly import assemble, method_info
from surefoot.engine.building.builder import BuiltMethod, MethodBuilder
from surefoot.engine.building.selection import check_may_skip, select_recipes
from surefoot.engine.evaluating.advice import advise
from surefoot.engine.evaluating.evaluation import evaluate
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Findings
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.methods import Method, fit_methods, unfitted_methods
from surefoot.engine.guarding.making import FittedGuard, check_guard_settings, make_guard
from surefoot.engine.progress import Plan
from surefoot.methods.recipes import Recipe


def run_experiment(trials: Trials, builder: MethodBuilder) -> tuple[Findings, FittedGuard]:
    return trials.context.within_memory(lambda: _compare(trials, builder))


def _compare(trials: Trials, builder: MethodBuilder) -> tuple[Findings, FittedGuard]:
    context, train = trials.context, trials.sets.train
    recipes, skipped = select_recipes(context, builder, trials.held_out.groups, unknowns=bool(trials.sets.ood))
    _announce(trials, builder, recipes, skipped, check_guard_settings(context, builder))
    builder.prepare(recipes)
    training = None if train is None else context.feed(train, trials.preprocess)
    fit_data = FitData(context, trials.held_out, training, [shift.family for shift in trials.shifts])
    methods, judged, unfit = _fit_and_judge(trials, fit_data, [builder.build(recipe) for recipe in recipes])
    advice = advise(
        [method_info(method) for method in methods.values()],
        judged,
        context.task.profile,
        trials.for_advice.resampling(context.settings.seed),
        basis="test" if trials.cross_fitted else "validation",
    )
    guard = make_guard(trials, fit_data, builder, methods, advice.any_cost)
    del fit_data  # its samples are the largest things held
    findings = assemble(trials, methods, trials.evaluate(methods, guard.method, judged), advice, skipped | unfit)
    return replace(findings, guard=guard.info), guard


def _fit_and_judge(
    trials: Trials, fit_data: FitData, built_methods: Sequence[BuiltMethod]
) -> tuple[dict[str, Method], dict[str, Evaluation], dict[str, str]]:
    """The methods, their evaluations on the images that the advice rests on, and why any could not be fitted."""
    context, trial = trials.context, replace(trials.for_advice, spooled=True)
    judged: dict[str, Evaluation] = {}
    # Sampling comes first: it leaves the passes that fitting needs.
    if any(each.recipe.sampled for each in built_methods):
        unfitted = unfitted_methods(fit_data, built_methods)
        judged = evaluate(context, trial, {name: each for name, each in unfitted.items() if not each.recipe.has_stages})
        trial = replace(trial, title=f"{trial.title}, calibrated")
    methods, unfit = fit_methods(fit_data, built_methods)
    for name, reason in unfit.items():
        check_may_skip(context, name, reason)
    judged |= evaluate(context, trial, {name: each for name, each in methods.items() if name not in judged})
    return methods, {name: judged[name] for name in methods}, unfit


def _announce(
    trials: Trials, builder: MethodBuilder, recipes: Sequence[Recipe], skipped: dict[str, str], watched: tuple[str, ...]
) -> None:
    context, sets, preprocess = trials.context, trials.sets, trials.preprocess
    images = sum(len(trial.feed) for trial in trials.by_condition.values()) + len(sets.validation or ())
    plan = Plan(
        title=context.settings.title,
        images=sets.counts(),
        preprocess=preprocess.describe() if preprocess.resize or preprocess.normalises else "",
        methods=tuple(recipe.name for recipe in recipes),
        skipped=skipped,
        shifts={shift.name: shift.strengths for shift in trials.shifts},
        shifted_images=len(trials.under_shift),
        device=str(context.device),
        seconds=builder.estimate_seconds(recipes, images),
        other_sets=(*sets.ood, *sets.shifted),
        watched=watched,
    )
    context.progress.plan(plan)
