"""Which method a guard deploys: the one that is named, or else the recommended one with a calibrator and the gate."""

from collections.abc import Mapping
from dataclasses import replace

from surefoot.core.errors import InputError
from surefoot.engine.building.builder import WHOLE, BuiltMethod, MethodBuilder
from surefoot.engine.building.selection import FEWEST_GROUPS, recipe_named
from surefoot.engine.context import RunContext
from surefoot.engine.evaluating.evaluation import evaluate
from surefoot.engine.evaluating.trials import Trials
from surefoot.engine.findings import Choice
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.methods import Method, fit_methods, unfitted_methods
from surefoot.methods.recipes import Recipe, with_stages
from surefoot.metrics.paired import difference
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.scores.gate import Gate

_TOLERABLE_ECE_RISE = 0.01  # on clean images: a fair price for calibration under shift
_TOLERABLE_AUROC_FALL = 0.01  # on clean images, at the low end of its interval


def requested_recipe(context: RunContext, builder: MethodBuilder) -> Recipe | None:
    if not (name := context.settings.guard.method):
        return None
    recipe = recipe_named(name)
    if reason := builder.why_unavailable(recipe):
        raise _unusable(recipe, reason)
    return recipe


def guard_method(
    trials: Trials, fit_data: FitData, builder: MethodBuilder, methods: Mapping[str, Method], choice: Choice
) -> Method:
    """Fitted here, unless the run has it already."""
    if recipe := requested_recipe(trials.context, builder):
        calibrator, scores = recipe.calibrator, [recipe.score] if recipe.score else [Gate.name, ""]
    else:
        recipe = _shift_aware_if_harmless(trials, fit_data, methods, methods[choice.method])
        calibrator = recipe.calibrator or _default_calibrator(trials.context, recipe, methods, choice)
        scores = [Gate.name, ""]
    siblings = [each.built for each in methods.values() if each.recipe.base == recipe.base]
    built = siblings[0] if siblings else builder.build(recipe)

    reason = "there are too few images to fit it on"
    if fit_data.held_out.groups >= FEWEST_GROUPS:
        _check_keeps_no_image(fit_data, replace(built, recipe=with_stages(recipe, calibrator, scores[0])))
        for wanted in (with_stages(recipe, calibrator, score) for score in scores):
            if wanted.name in methods:
                return methods[wanted.name]
            fitted, unfit = fit_methods(fit_data, [replace(built, recipe=wanted)])
            if fitted:
                return fitted[wanted.name]
            reason = unfit[wanted.name]

    if recipe.name in methods:
        return methods[recipe.name]
    if recipe.has_stages:
        raise _unusable(recipe, reason)
    return fit_methods(fit_data, [replace(built, recipe=recipe)])[0][recipe.name]


def _check_keeps_no_image(fit_data: FitData, built: BuiltMethod) -> None:
    if not SCORES[built.recipe.score].keeps_features:
        return
    (method,) = unfitted_methods(fit_data, [built]).values()
    rows = fit_data.rows(method.pipelines, apart=True)
    if any(each.reveals_images for each in fit_data.references(method.pipelines[WHOLE].predictors, rows, None)):
        reason = "it would store this network's features, from which the images can be read back. Use +gate"
        raise _unusable(built.recipe, reason)


def _unusable(recipe: Recipe, reason: str) -> InputError:
    return InputError(f"The guard's method {recipe.name} cannot be used: {reason.rstrip('.')}.")


def _default_calibrator(context: RunContext, recipe: Recipe, methods: Mapping[str, Method], choice: Choice) -> str:
    """Few images may not show that a calibrator helps. It is free, so only measurable harm keeps it out."""
    calibrator = next(iter(context.task.profile.calibrators), "temperature")
    name = with_stages(recipe, calibrator, "").name
    return calibrator if name in choice.tied or name not in methods else ""


def _shift_aware_if_harmless(
    trials: Trials, fit_data: FitData, methods: Mapping[str, Method], recommended: Method
) -> Recipe:
    """The recommended networks with `+shift-aware`, if the run has it and it does no measurable harm.

    Clean images, by which methods are recommended, cannot show its worth. But it reorders the answers, so they must
    show that it tells right from wrong as well as the plain confidence does. Too few images cannot, and it is left out.
    """
    context, trial, recipe = trials.context, trials.for_advice, recommended.recipe
    calibrators = {method.recipe.calibrator for method in methods.values()}
    if ShiftAware.name not in calibrators:
        return recipe
    if recipe.calibrator == ShiftAware.name:
        recipe = with_stages(recipe, "temperature", "")
    candidate = with_stages(recipe, ShiftAware.name, "")
    pair = [replace(recommended.built, recipe=each) for each in (candidate, recipe)]
    if len(fitted := fit_methods(fit_data, pair)[0]) < 2:
        return recipe
    trial = replace(trial, title=f"{trial.title}, {candidate.name}")
    new, old = (each.metrics for each in evaluate(context, trial, fitted).values())
    quality, ece, auroc = (
        difference(new[name], old[name], trial.resampling(context.settings.seed))
        for name in (context.task.profile.quality, "ece", "auroc")
    )
    harms = quality.high < 0 or (ece.low > 0 and ece.value > _TOLERABLE_ECE_RISE)
    return candidate if auroc.low > -_TOLERABLE_AUROC_FALL and not harms else recipe
