"""Spending a default audit's passes only where they can change the verdict. What the user names is run in full.

Sampled methods that gain nothing on clean held-out images go no further. A shift stops as soon as its images settle
whether it breaks the model and the promises, and that comes after the guard is fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from surefoot.core.metric import Estimate, Evaluation, Resampling
from surefoot.engine.bfloat16 import bfloat16_is_harmless
from surefoot.engine.building.builder import MethodBuilder
from surefoot.engine.eval_sets import EvalSets, Evaluations
from surefoot.engine.evaluate import IMAGES_SEEN, evaluate_all
from surefoot.engine.findings import Findings, Sweep
from surefoot.engine.fit_guard import FittedGuard
from surefoot.engine.harm import harm, is_harmed, material_harm
from surefoot.engine.method import Method
from surefoot.guard.info import GUARD
from surefoot.methods import MethodSpec
from surefoot.metrics.paired import difference
from surefoot.metrics.stopping import early_looks, highest_at_the_end


@dataclass(frozen=True)
class OpenQuestions:
    """What the verdict still needs to know of one shift, after its milder strengths. It is a `StoppingRule`.

    The verdict names the mildest strength that breaks the model, and the mildest that breaks each promise.
    """

    clean: Mapping[str, Estimate]  # the baseline's quality and ECE; empty once a strength has harmed either
    bounds: Mapping[str, float]  # of the promises that no strength has broken yet, by their metrics

    def is_settled(self, baseline: Evaluation, guard: Evaluation, resampling: Resampling, share: float) -> bool:
        """Whether this share of the images answers each question as all would. An undefined figure settles nothing."""
        harmed, unharmed = [], []
        for name, clean in self.clean.items():
            shifted = _figure(baseline, name)
            found, limit = harm(name, clean, shifted, resampling), material_harm(name, clean)
            # The ECE of few images is too high, so a rise is only sure as far as its whole interval says.
            least = shifted.low - clean.high if name == "ece" else clean.value - highest_at_the_end(shifted, share)
            harmed.append(least > limit and is_harmed(name, clean, shifted, resampling))
            # The draws of few images miss what they lack, such as the rare labels that would lower an mAP. The figure's
            # own interval allows for that, so harm is ruled out only if it agrees.
            most = shifted.high - clean.value if name == "ece" else clean.value - shifted.low
            unharmed.append(found.high < limit and most < limit)
        figures = ((_figure(guard, name), bound) for name, bound in self.bounds.items())
        return (any(harmed) or all(unharmed)) and all(each.low > bound or each.high < bound for each, bound in figures)

    def after(self, baseline: Evaluation, guard: Evaluation, resampling: Resampling) -> "OpenQuestions":
        """The questions that a strength with these results leaves to the stronger ones."""
        broke = any(is_harmed(name, each, _figure(baseline, name), resampling) for name, each in self.clean.items())
        bounds = {name: bound for name, bound in self.bounds.items() if not _figure(guard, name).low > bound}
        return OpenQuestions({} if broke else self.clean, bounds)


def _figure(evaluation: Evaluation, name: str) -> Estimate:
    return evaluation.metrics.get(name, Estimate(float("nan")))


def futile_methods(eval_sets: EvalSets, builder: MethodBuilder, specs: Sequence[MethodSpec]) -> dict[str, str]:
    """The methods that are given up before any evaluation, each with the reason.

    Clean images cannot rule out a gain on the sets and shifts that the user names, so with those none is given up.
    """
    settings, splits = eval_sets.context.settings, eval_sets.splits
    named = (
        splits.ood or splits.shifted or settings.guard.method or len(raced_shifts(eval_sets)) < len(eval_sets.shifts)
    )
    if named or not settings.may_race:
        return {}
    return {spec.name: reason for spec in specs if (reason := builder.why_futile(spec))}


def raced_shifts(eval_sets: EvalSets) -> list[str]:
    """The shifts under which methods may be left out: those that the user did not name, unless methods are named."""
    settings = eval_sets.context.settings
    if settings.shifts is not None or not settings.may_race:
        return []
    return [shift.name for shift in eval_sets.shifts if shift.name not in _promised_shifts(eval_sets)]


def shifts_that_may_stop(eval_sets: EvalSets) -> list[str]:
    """Those of the raced shifts that may also be cut short."""
    if eval_sets.context.settings.data.shift_limit or not (raced := raced_shifts(eval_sets)):
        return []
    return raced if early_looks(eval_sets.under_shift.groups) else []


def _promised_shifts(eval_sets: EvalSets) -> set[str]:
    return {each.name for each in eval_sets.splits.conditions if each.kind == "shift"}


def evaluate_shifts(
    eval_sets: EvalSets,
    methods: Mapping[str, Method],
    guard: FittedGuard,
    judged: Mapping[str, Evaluation],
    findings: Findings,
) -> tuple[Evaluations, tuple[Sweep, ...]]:
    """Evaluate the methods and the guard under each shift. It also gives the sweeps, which say what was cut short.

    Args:
        eval_sets: The run's sets and shifts.
        methods: The methods by name.
        guard: The guard, which is measured in the same passes.
        judged: Each method's evaluation on the held-out images that the advice rests on.
        findings: What the clean images showed.
    """
    context, everything = eval_sets.context, {**methods, GUARD: guard.method}
    raced, promised = raced_shifts(eval_sets), _promised_shifts(eval_sets)
    left_out = _without_gain(eval_sets, methods, guard.method, judged, findings) if raced else ()
    contenders = {name: method for name, method in everything.items() if name not in left_out}
    shifts = {condition: each for condition, each in eval_sets.by_condition.items() if each.shift}
    rounded = [each for condition, each in shifts.items() if condition.shift not in promised]
    in_bfloat16 = bfloat16_is_harmless(context, rounded, contenders)

    first = OpenQuestions(
        {name: findings.estimate(name) for name in (findings.profile.quality, "ece")},
        {each.metric: each.bound for each in guard.info.promises if each.bound is not None},
    )
    questions = dict.fromkeys(shifts_that_may_stop(eval_sets), first)
    found: Evaluations = {}
    while shifts:
        # A strength that may stop early waits for the milder ones. A cluster takes all the others at once.
        mildest = {condition.shift: condition for condition in reversed(shifts)}
        due = [each for each in shifts if each.shift not in questions or each == mildest[each.shift]]
        work = [
            (
                replace(
                    shifts.pop(each),
                    stopping=questions.get(each.shift),
                    bfloat16=in_bfloat16 and each.shift not in promised,
                ),
                contenders if each.shift in raced else everything,
            )
            for each in due
        ]
        for condition, results in zip(due, evaluate_all(context, work), strict=True):
            found |= {(name, condition): evaluation for name, evaluation in results.items()}
            if before := questions.get(condition.shift):
                baseline = results[findings.baseline]
                questions[condition.shift] = before.after(baseline, results[GUARD], findings.resampling)

    def described(sweep: Sweep) -> Sweep:
        if sweep.shift in eval_sets.splits.shifted:
            return sweep
        planned = len(eval_sets.under_shift)
        details = (found[findings.baseline, each].details for each in sweep.conditions)
        return replace(
            sweep,
            planned=planned,
            images=tuple(int(each.get(IMAGES_SEEN, planned)) for each in details),
            left_out=left_out if sweep.shift in raced else (),
            bfloat16=in_bfloat16 and sweep.shift not in promised,
        )

    return found, tuple(map(described, findings.sweeps))


def _without_gain(
    eval_sets: EvalSets,
    methods: Mapping[str, Method],
    guard: Method,
    judged: Mapping[str, Evaluation],
    findings: Findings,
) -> tuple[str, ...]:
    """The sampled methods that are neither advised nor measurably better than the baseline on clean held-out images."""
    loss, resampling = findings.profile.ranked_by, eval_sets.for_advice.resampling(eval_sets.context.settings.seed)
    baseline = _figure(judged[findings.baseline], loss)
    run_anyway = guard.spec.base, methods[findings.advice.any_cost.method].spec.base
    return tuple(
        name
        for name, method in methods.items()
        if method.spec.sampled
        and method.spec.base not in run_anyway
        and not difference(_figure(judged[name], loss), baseline, resampling).high < 0
    )
