"""Whether a guard takes `+shift-aware`. Clean images, by which methods are recommended, cannot show its worth."""

from collections.abc import Mapping
from dataclasses import replace

from surefoot.engine.evaluating.evaluation import evaluate
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.fitting.material import Material
from surefoot.engine.fitting.methods import Method, fit_methods
from surefoot.methods.recipes import Recipe, with_stages
from surefoot.metrics.paired import difference
from surefoot.posthoc.calibrators.shift_aware import ShiftAware

_SLACK = 0.01  # of ECE on clean images, which is a fair price


def steadied(trials: Trials, material: Material, methods: Mapping[str, Method], recommended: Method) -> Recipe:
    """The recommended networks with that calibrator, if the run has it and it does no measurable harm."""
    bench, trial, recipe = trials.bench, trials.for_advice, recommended.entrant.recipe
    calibrators = {method.entrant.recipe.calibrator for method in methods.values()}
    if ShiftAware.name not in calibrators or recipe.calibrator == ShiftAware.name:
        return recipe
    steady = with_stages(recipe, ShiftAware.name, "")
    if not (fitted := fit_methods(material, [replace(recommended.entrant, recipe=steady)])[0]):
        return recipe
    new, old = (each.metrics for each in evaluate(bench, trial, fitted | {recipe.name: recommended}).values())
    quality, ece = (
        difference(new[name], old[name], trial.resampling(bench.settings.seed))
        for name in (bench.task.profile.quality, "ece")
    )
    return recipe if quality.high < 0 or (ece.low > 0 and ece.value > _SLACK) else steady
