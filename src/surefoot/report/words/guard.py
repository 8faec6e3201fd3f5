"""What the guard is, how it did, and how it decides, in words."""

from collections.abc import Iterator

from surefoot.core.errors import some
from surefoot.core.tally import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.engine.guard_info import GUARD, GuardInfo
from surefoot.methods.recipes import parse_recipe
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.scores.gate import Gate
from surefoot.report.glossary import SHARE, metric
from surefoot.report.words.wording import Point, counted, listed, percent

_EXPECTED = 5  # answers that a class was due, from which having none is no chance


def of_guard(findings: Findings, name: str, condition: Condition = CLEAN) -> Estimate:
    return findings.estimate(name, GUARD, condition)


def guard_point(findings: Findings, guard: GuardInfo) -> Point:
    answered, error = (of_guard(findings, name) for name in ("answered", "answered_error"))
    share = f"{SHARE.show(answered.value)} of {guard.units}"
    text = f"It answers {share}" if answered.defined else "It had nothing to answer"
    text += f", and {metric('answered_error').quote(error)} of those are wrong." if error.defined else "."
    if shunned := _never_answered(findings, answered.value):
        text += f" It refers all of {some(shunned)}."
    text += _on_foreground(findings) if error.defined else ""
    for name in findings.ood:
        if (passed := of_guard(findings, "answered", Condition(name))).defined:
            text += f" It lets {SHARE.show(passed.value)} of “{name}” through."
    if (is_mute := answered.value == 0) and guard.confidence:
        text += f" An answer needs {guard.confidence:.0%} calibrated confidence: lower guard.confidence with --set."
    elif not guard.promises:
        text += " For a guarantee, give --max-error or --max-miss."
    evidence = ("This is what predict and export run. --guard METHOD deploys another.",)
    text = f"{_origin(findings, guard)} {text}".lstrip()
    return Point("Guard", text, (), "bad" if is_mute else "plain", f"{guard.method}.", evidence)


def _never_answered(findings: Findings, share: float) -> list[str]:
    sums = findings.evaluations[GUARD, CLEAN].details
    if "all" not in sums:
        return []
    shunned = (sums["answered"] == 0) & (sums["all"] * share >= _EXPECTED)
    return [f"“{findings.classes[number]}”" for number in shunned.nonzero()[:, 0].tolist()]


def _on_foreground(findings: Findings) -> str:
    sums, background = findings.evaluations[GUARD, CLEAN].details, findings.profile.background
    if background is None:
        return ""
    whole, answered, wrong = (float(sums[name].sum() - sums[name][background]) for name in ("all", "answered", "wrong"))
    if answered <= 0:
        return " It answers none of the true foreground." if whole > 0 else ""
    share, error = SHARE.show(answered / whole), SHARE.show(wrong / answered)
    return f" Of the true foreground it answers {share}, and gets {error} of that wrong."


def _origin(findings: Findings, guard: GuardInfo) -> str:
    """Why it is not just the method that was recommended, or named. Empty where it is."""
    names = guard.named or findings.advice.any_cost.method, guard.method
    start, end = (parse_recipe(name, CALIBRATORS, SCORES) for name in names)
    steps = [f"starts from your {start.name}" if guard.named else f"starts from {start.name}"]
    if end.calibrator != start.calibrator:
        step = f"swaps {start.calibrator} for {end.calibrator}" if start.calibrator else f"adds {end.calibrator}"
        purpose = "in case images drift" if end.calibrator == ShiftAware.name else "to calibrate its confidence"
        steps.append(f"{step} {purpose}")
    if end.score == Gate.name != start.score:
        purpose = "to refer unfamiliar inputs" if guard.unfamiliar else "that here refers nothing as unfamiliar"
        steps.append(f"ends in a gate {purpose}")
    return f"It {listed(steps)}." if len(steps) > 1 else ""


def rules(guard: GuardInfo) -> Iterator[str]:
    """How it decides, and what its promises rest on."""
    reasons = [f"its calibrated confidence is under {guard.confidence:.0%}"] if guard.confidence else []
    for promise in guard.promises:
        if not promise.subject:
            score = "score (its confidence, lowered for any novelty)" if guard.unfamiliar else "score"
            reasons.append(f"its {score} is under the threshold for the error")
        elif not guard.dense:
            reasons.append(f"it could be “{promise.subject}” but is labelled otherwise")
    if reasons:
        yield f"An answer is referred as unsure where {listed(reasons, 'or')}."
    if guard.dense and any(promise.subject for promise in guard.promises):
        yield (
            f"To miss less, it marks more {guard.units} than the model would, and refers those. That bound comes from "
            "conformal risk control, and is on an expectation: one image, or one guard, may miss more."
        )
    if guard.relabels and sum(bool(promise.subject) for promise in guard.promises) > 1:
        yield "A pixel claimed by two watched classes takes the likelier, and counts as referred rather than missed."
    if guard.unfamiliar:
        rare = percent(guard.unfamiliar)
        yield f"An input is referred as unfamiliar where it is stranger than all but {rare} of familiar ones."
    if guard.sets:
        often = f"at least {percent(guard.coverage)} of the time" + (", for each class" if guard.per_class else "")
        rough = " With no reserved images they rest on out-of-fold scores, so that level is approximate."
        yield f"Prediction sets ({guard.sets.upper()}) hold the true class {often}." + ("" if guard.reserved else rough)
    if guard.always_in_sets:
        yield f"There were too few images to rule {counted(guard.always_in_sets, 'class')} out of any set."
    if guard.reserved:
        tested = f"{guard.reserved:,} others, reserved beforehand, then tested its thresholds"
        yield f"It was fitted on {counted(guard.held_out, 'image')}, and frozen. {tested}."
    if guard.promises and (guard.grouped or guard.dense):
        unit, parts = ("group", "images") if guard.grouped else ("image", guard.units)
        yield f"The {parts} of one {unit} are not independent, so each {unit} counts once, however many it has."
