"""Which method a guard deploys: the one that is named, or else the recommended one with a calibrator and a score."""

from collections.abc import Mapping
from dataclasses import replace

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.odds import top_log_odds
from surefoot.core.pipeline import apply_stages
from surefoot.core.storage import Entry
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.context import RunContext
from surefoot.engine.eval_sets import EvalSets
from surefoot.engine.evaluate import evaluate
from surefoot.engine.findings import Choice
from surefoot.engine.fit import Fitter
from surefoot.engine.method import Method
from surefoot.engine.plan import FEWEST_GROUPS, second_opinion
from surefoot.methods import BASELINE, GUARD_SCORE, MethodSpec, default_calibrator
from surefoot.metrics.paired import difference

_TOLERABLE_ECE_RISE = 0.01  # on clean images: a fair price for calibration under shift
_TOLERABLE_AUROC_FALL = 0.01  # on clean images, at the low end of its interval
_FEWEST_MISTAKES = (
    20  # two methods may rank fewer alike by chance, and the interval of their difference is then too narrow
)
_FEW_GROUPS, _MOST_SHARPENING = 50, 2.5  # the latter is a factor on the log-odds of a typical answer


def requested_method(context: RunContext, builder: MethodBuilder) -> MethodSpec | None:
    """The method that `--guard` names, if any. One that the model does not allow is an error."""
    if not (name := context.settings.guard.method):
        return None
    spec = MethodSpec.parse(name)
    if reason := builder.why_unavailable(spec) or spec.why_unsuited(context.task):
        raise _unusable(spec, reason)
    return spec


def guard_method(
    eval_sets: EvalSets, fitter: Fitter, builder: MethodBuilder, methods: Mapping[str, Method], choice: Choice
) -> Method:
    """The guard's method, which is fitted here unless the run has it already."""
    scores = [*filter(None, [second_opinion(eval_sets.context)]), GUARD_SCORE, ""]  # the first that can be fitted
    if spec := requested_method(eval_sets.context, builder):
        calibrator, scores = spec.calibrator, [spec.score] if spec.score else scores
    else:
        if eval_sets.splits.tested_on_all:
            choice = _settled_beforehand(methods, choice)
            spec = MethodSpec.parse(BASELINE)
        else:
            spec = _robust_if_harmless(eval_sets, fitter, methods, methods[choice.method])
        if "embedding" in (recommended := methods[choice.method].spec).needs:  # it was named among the methods
            scores = [recommended.score, *scores]
        calibrator = spec.calibrator or _added_calibrator(fitter.context, spec, methods, choice)
        if calibrator and _sharpens_on_little_evidence(
            fitter, replace(methods[choice.method], spec=spec.with_stages(calibrator))
        ):
            spec, calibrator = spec.with_stages(""), ""
    built = next((each for each in methods.values() if each.spec.base == spec.base), None) or builder.build(spec)

    reason = "there are too few images to fit it on"
    if fitter.held_out.loader.groups >= FEWEST_GROUPS:
        for wanted in (replace(built, spec=spec.with_stages(calibrator, score)) for score in scores):
            _check_keeps_no_image(fitter, wanted)
            if (name := wanted.spec.name) in methods:
                return methods[name]
            fitted, unfit = fitter.fit([wanted])
            if fitted:
                return fitted[name]
            reason = unfit[name]
            if wanted.spec.score == second_opinion(eval_sets.context) != "":
                eval_sets.splits.warnings.append(f"The guard has no second opinion: {reason.rstrip('.')}.")

    if spec.name in methods:
        return methods[spec.name]
    if spec.has_stages:
        raise _unusable(spec, reason)
    return fitter.fit([replace(built, spec=spec)])[0][spec.name]


def _settled_beforehand(methods: Mapping[str, Method], choice: Choice) -> Choice:
    """The model as it is, since the images that test the promises must not have chosen what answers them."""
    plain = min((name for name, each in methods.items() if each.spec.base == BASELINE), key=len)
    # Where it is not among the best, the run has not shown that a calibrator harms it.
    return replace(choice, method=plain, tied=choice.tied if plain in choice.tied else tuple(methods))


def _check_keeps_no_image(fitter: Fitter, method: Method) -> None:
    for estimator in (each for each in method.spec.estimators if each.keeps_features):
        if fitter.held_out.supply(estimator, fitter.prepared([method])[method.spec.name].pipelines).reveals_images:
            reason = (
                f"it would store this network's features, from which the images can be read back. Use +{GUARD_SCORE}"
            )
            raise _unusable(method.spec, reason)


def _unusable(spec: MethodSpec, reason: str) -> InputError:
    return InputError(f"The guard's method {spec.name} cannot be used: {reason.rstrip('.')}.")


def _added_calibrator(context: RunContext, spec: MethodSpec, methods: Mapping[str, Method], choice: Choice) -> str:
    """Few images may not show that a calibrator helps. It is free, so only measurable harm keeps it out."""
    calibrator = default_calibrator(context.task)
    name = spec.with_stages(calibrator).name
    return calibrator if name in choice.tied or name not in methods else ""


def _sharpens_on_little_evidence(fitter: Fitter, method: Method) -> bool:
    """Whether its calibrator makes the model far surer on the evidence of a few images.

    If their one or two mistakes happen to be close calls, the best fit calls nearly every answer certain.
    """
    few = fitter.context.task.one_row_per_image and fitter.held_out.loader.groups < _FEW_GROUPS
    if not few or not (fitted := fitter.fit([method])[0]):
        return False
    method = fitted[method.spec.name]

    def measure() -> Entry:
        rows = fitter.held_out.sample(method.pipelines, with_members=True)
        calibrated = apply_stages(method.pipelines.full.stages, rows)
        before, after = (top_log_odds(each.logits).median() for each in (rows, calibrated))
        return Entry({}, bool(after > _MOST_SHARPENING * before))

    return fitter.context.cache.get_or_make(digest("sharpens", method.key), measure).info


def _robust_if_harmless(
    eval_sets: EvalSets, fitter: Fitter, methods: Mapping[str, Method], recommended: Method
) -> MethodSpec:
    """The recommended networks with a calibrator that is fitted on shifted images, if the run has one.

    Clean images, by which methods are recommended, cannot show its worth. But it reorders the answers, so they must
    show that it tells right from wrong as well as the plain confidence does. Too few images cannot, and it is left out.
    """
    context, spec = eval_sets.context, recommended.spec
    calibrated = (spec.with_stages(method.spec.calibrator) for method in methods.values())
    if (robust := next((each for each in calibrated if "shifted copies" in each.needs), None)) is None:
        return spec
    if spec.calibrator == robust.calibrator:
        spec = spec.with_stages(default_calibrator(context.task))
    if len(fitted := fitter.fit([replace(recommended, spec=each) for each in (robust, spec)])[0]) < 2:
        return spec
    eval_set = replace(eval_sets.for_advice, title=f"{eval_sets.for_advice.title}, {robust.name}")
    new, old = (each.metrics for each in evaluate(context, eval_set, fitted).values())
    quality, ece, auroc = (
        difference(new[name], old[name], eval_set.resampling(context.settings.seed))
        for name in (context.task.profile.quality, "ece", "auroc")
    )
    if (1 - old[context.task.profile.quality].value) * eval_set.loader.groups < _FEWEST_MISTAKES:
        return spec
    harms = quality.high < 0 or (ece.low > 0 and ece.value > _TOLERABLE_ECE_RISE)
    return robust if auroc.low > -_TOLERABLE_AUROC_FALL and not harms else spec
