"""The comparison itself: plan, enter, fit, advise, evaluate."""

from collections.abc import Sequence

from surefoot.engine.advice import advise
from surefoot.engine.assembly import assemble, method_info
from surefoot.engine.evaluation import Trial, evaluate
from surefoot.engine.findings import CLEAN, Advice, Findings
from surefoot.engine.fitting import Method, fit_methods
from surefoot.engine.lineup import left_out, line_up
from surefoot.engine.material import Material
from surefoot.engine.progress import Plan
from surefoot.engine.roster import Roster
from surefoot.engine.trials import Evaluations, Trials
from surefoot.methods.recipes import Recipe


def run_experiment(trials: Trials, roster: Roster) -> Findings:
    return trials.bench.within_memory(lambda: _compare(trials, roster))


def _compare(trials: Trials, roster: Roster) -> Findings:
    bench, train = trials.bench, trials.sets.train
    recipes, skipped = line_up(bench, roster, trials.held_out.groups, unknowns=bool(trials.sets.ood))
    _announce(trials, roster, recipes, skipped)
    roster.prepare(recipes)
    material = Material(bench, trials.held_out, None if train is None else bench.feed(train, trials.preprocess))
    methods, unfit = fit_methods(material, [roster.enter(recipe) for recipe in recipes])
    for recipe in (recipe for recipe in recipes if recipe.name in unfit):
        skipped |= left_out(bench, recipe, unfit[recipe.name])
    evaluations = trials.evaluate(methods)
    return assemble(trials, methods, evaluations, _advice(trials, methods, evaluations), skipped)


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


def _advice(trials: Trials, methods: dict[str, Method], evaluations: Evaluations) -> Advice:
    bench, basis, trial = trials.bench, "test", trials.by_condition[CLEAN]
    judged = {name: evaluations[name, CLEAN] for name in methods}
    if trials.held_out is not trials.test and len(methods) > 1:
        basis, trial = "validation", Trial("Validation images", trials.held_out, "labelled", cross_fitted=True)
        judged = evaluate(bench, trial, methods)
    infos = list(map(method_info, methods.values()))
    return advise(infos, judged, bench.task.profile, trial.resampling(bench.settings.seed), basis)
