"""The comparison itself: plan, build, fit, advise, certify, evaluate."""

from collections.abc import Sequence
from dataclasses import replace

from surefoot.core.metric import Evaluation
from surefoot.engine.advice import advise
from surefoot.engine.assembly import assemble
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.building.timing import seconds_to_embed
from surefoot.engine.eval_sets import EvalSets, Evaluations
from surefoot.engine.evaluate import evaluate
from surefoot.engine.findings import Findings
from surefoot.engine.fit import Fitter
from surefoot.engine.fit_guard import FittedGuard, check_guard_settings, fit_guard
from surefoot.engine.guard_method import guard_method, requested_method
from surefoot.engine.held_out import HeldOut
from surefoot.engine.method import Method
from surefoot.engine.plan import check_embedding, check_may_learn, check_may_skip, select_methods, wants_embedding
from surefoot.engine.progress import Plan
from surefoot.engine.racing import evaluate_shifts, futile_methods, raced_shifts, shifts_that_may_stop
from surefoot.engine.repeats import averaged, repeat_name, with_repeats
from surefoot.engine.slice_analysis import with_slices
from surefoot.guard.info import GUARD
from surefoot.methods import MethodSpec


def run_experiment(eval_sets: EvalSets, builder: MethodBuilder) -> tuple[Findings, FittedGuard]:
    return eval_sets.context.within_memory(lambda: _compare(eval_sets, builder))


def _compare(eval_sets: EvalSets, builder: MethodBuilder) -> tuple[Findings, FittedGuard]:
    context, train = eval_sets.context, eval_sets.splits.train
    specs, skipped = select_methods(context, builder, eval_sets.held_out.groups, unknowns=bool(eval_sets.splits.ood))
    if context.settings.learn_unknowns:
        check_may_learn(context, bool(eval_sets.splits.ood))
    check_embedding(context, [*specs, *filter(None, [requested_method(context, builder)])], eval_sets.held_out)
    repeats = context.settings.repeats
    builders = [builder, *map(builder.repeat, range(1, repeats))]
    _announce(eval_sets, builder, specs, skipped, check_guard_settings(context, builder))
    futile = futile_methods(eval_sets, builder, specs)
    specs = [spec for spec in specs if spec.name not in futile]
    training = None if train is None else context.loader(train, eval_sets.preprocess)
    unknown = [each.loader for each in eval_sets.by_condition.values() if each.learned]
    families = [shift.family for shift in eval_sets.shifts]
    repeated, judged, unfit = dict[str, Method](), dict[str, Evaluation](), dict[str, str]()
    for repeat in reversed(range(repeats)):  # the first comes last, since the guard needs its fitter
        builders[repeat].prepare(specs)
        fitter = Fitter(HeldOut(context, eval_sets.held_out, training, unknown), families)
        built = [replace(builders[repeat].build(spec), is_baseline=spec is specs[0] and not repeat) for spec in specs]
        methods, evaluations, reasons = _fit_and_judge(eval_sets, fitter, built)
        repeated |= {repeat_name(name, repeat): method for name, method in methods.items()}
        judged |= {repeat_name(name, repeat): evaluation for name, evaluation in evaluations.items()}
        unfit |= reasons
    methods = {name: method for name, method in methods.items() if name not in unfit}
    advice = advise(
        [method.info for method in methods.values()],
        averaged(judged, methods, repeats),
        context.task.profile,
        eval_sets.for_advice.resampling(context.settings.seed),
        basis="test" if eval_sets.cross_fitted else "validation",
    )
    guard = fit_guard(eval_sets, guard_method(eval_sets, fitter, builder, methods, advice.any_cost))
    del fitter  # its samples are the largest things held
    found = eval_sets.evaluate(repeated, guard.method, guard.info.promises, judged)

    def of_first_repeat(evaluations: Evaluations) -> Evaluations:
        return {key: evaluation for key, evaluation in evaluations.items() if key[0] in (*methods, GUARD)}

    findings = assemble(eval_sets, methods, of_first_repeat(found), advice, skipped | futile | unfit)
    findings = replace(with_slices(findings, eval_sets), guard=guard.info, given_up=tuple(futile))
    if eval_sets.shifts:
        own_sets = tuple(sweep for sweep in findings.sweeps if sweep.shift in eval_sets.splits.shifted)
        context.progress.first_verdict(with_repeats(replace(findings, sweeps=own_sets), found, repeats))
        shifted, sweeps = evaluate_shifts(eval_sets, repeated, guard, judged, findings)
        findings = replace(findings, evaluations={**findings.evaluations, **of_first_repeat(shifted)}, sweeps=sweeps)
        found |= shifted
    return with_repeats(findings, found, repeats), guard


def _fit_and_judge(
    eval_sets: EvalSets, fitter: Fitter, built: Sequence[Method]
) -> tuple[dict[str, Method], dict[str, Evaluation], dict[str, str]]:
    """The methods, their evaluations on the images that the advice rests on, and why any could not be fitted."""
    context, eval_set = eval_sets.context, replace(eval_sets.for_advice, keep=True)
    judged: dict[str, Evaluation] = {}
    # Sampled methods are evaluated first, since that leaves in the store the passes that fitting needs.
    if any(each.spec.sampled for each in built):
        plain = {name: each for name, each in fitter.prepared(built).items() if not each.spec.has_stages}
        judged = evaluate(context, eval_set, plain)
        eval_set = replace(eval_set, title=f"{eval_set.title}, calibrated")
    methods, unfit = fitter.fit(built)
    for name, reason in unfit.items():
        check_may_skip(context, name, reason)
    judged |= evaluate(context, eval_set, {name: each for name, each in methods.items() if name not in judged})
    return methods, {name: judged[name] for name in methods}, unfit


def _announce(
    eval_sets: EvalSets,
    builder: MethodBuilder,
    specs: Sequence[MethodSpec],
    skipped: dict[str, str],
    constraints: tuple[str, ...],
) -> None:
    context, splits, preprocess = eval_sets.context, eval_sets.splits, eval_sets.preprocess
    images = sum(len(eval_set.loader) for eval_set in eval_sets.by_condition.values()) + len(splits.validation or ())
    seconds, may_stop = builder.estimate_seconds(specs, images), bool(shifts_that_may_stop(eval_sets))
    if seconds and (raced := raced_shifts(eval_sets)):
        # At the least, nothing is sampled under those shifts, and half their images are enough.
        under = sum(len(each.loader) for condition, each in eval_sets.by_condition.items() if condition.shift in raced)
        plain = [spec for spec in specs if not spec.sampled]
        unraced, preparing, plain_in_all = (
            (builder.estimate_seconds(*each) or seconds)[0]
            for each in ((specs, images - under), (plain, 0), (plain, under // 2 if may_stop else under))
        )
        seconds = unraced + plain_in_all - preparing, seconds[1]
    if seconds:
        seconds = seconds[0] * context.settings.repeats, seconds[1] * context.settings.repeats
    if wants_embedding(context.settings):
        least, most = (each + images * seconds_to_embed(context) for each in seconds or (0, 0))
        seconds = least, most
    plan = Plan(
        title=context.settings.title,
        images=splits.counts(),
        preprocess=preprocess.describe() if preprocess.resize or preprocess.normalises else "",
        methods=tuple(spec.name for spec in specs),
        skipped=skipped,
        shifts={shift.name: shift.strengths for shift in eval_sets.shifts},
        shifted_images=len(eval_sets.under_shift),
        device=str(context.device),
        seconds=seconds,
        other_sets=(*splits.ood, *splits.shifted),
        constraints=constraints,
        may_stop_early=may_stop,
    )
    context.progress.plan(plan)
