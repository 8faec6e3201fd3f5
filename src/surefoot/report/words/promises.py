"""What the guard promises, what that costs, and where it stops holding, in words."""

from collections.abc import Iterator

from surefoot.core.tally import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.engine.guard_info import GUARD, GuardInfo, Promise
from surefoot.report.glossary import metric
from surefoot.report.words.diagnosis import at_strength
from surefoot.report.words.wording import Point, counted, listed

ALARMS = ("false_alarms", "false_boxes")


def of_guard(findings: Findings, name: str, condition: Condition = CLEAN) -> Estimate:
    return findings.estimate(name, GUARD, condition)


def guard_points(findings: Findings) -> Iterator[Point]:
    if (guard := findings.guard) is None:
        return
    answered, error = (of_guard(findings, name) for name in ("answered", "answered_error"))
    text = f"It answers {_share(answered.value)} of {guard.units}" if answered.defined else "It had nothing to answer"
    text += f", and {metric('answered_error').quote(error)} of those are wrong." if error.defined else "."
    if not guard.promises:
        text += " That is no guarantee: for one, give --max-error or --max-miss."
    yield Point("Guard", text, lead=f"{guard.method}.")
    for promise in guard.promises:
        breaks = (breaking_point(findings, sweep, promise) for sweep in findings.sweeps)
        items = [f"It breaks under {found}." for found in breaks if found]
        clean = of_guard(findings, promise.metric)
        if doubted := promise.bound is not None and clean.low > promise.bound:
            cause = "the reserved images were unusually easy, or differ from them"
            items.insert(0, f"The clean test images contradict it, at {metric(promise.metric).quote(clean)}: {cause}.")
        if promise.kept:
            text = f"That holds on data like the calibration data. {_cost(findings, promise)}"
            yield Point("Promise", text.strip(), tuple(items), "bad" if doubted else "good", str(promise))
        else:
            lead = f"It cannot be promised that {promise.at_most(promise.asked)}."
            text = " ".join(filter(None, (_shortfall(guard, promise), _cost(findings, promise))))
            yield Point("Not promised", text, tuple(items), "bad", lead)


def _shortfall(guard: GuardInfo, promise: Promise) -> str:
    """What can be promised, and what the rest would take."""
    unit = "group" if guard.grouped else "image"
    having = f" with “{promise.subject}”" if promise.subject else " with an answer" * guard.dense
    bearing = counted(promise.groups, f"reserved {unit}") + having
    can = f"With {bearing}, nothing can." if guard.reserved else f"There are too few {unit}s to reserve any."
    if promise.bound is not None:
        can = f"With {bearing}, this can: {str(promise)[0].lower()}{str(promise)[1:]}"
    if promise.needed:
        images = f"{promise.needed:,} held-out images" + " in groups of this size" * guard.grouped
        return f"{can} That level needs about {images}, where there are {guard.images:,}."
    if not promise.groups:
        return f"{can} Add labelled images that {'have it' if promise.subject else 'the model answers'}."
    return f"{can} No threshold seems to reach that level with this model."


def _cost(findings: Findings, promise: Promise) -> str:
    missed = of_guard(findings, promise.metric)
    for kind in ALARMS if promise.subject else ():
        now, before = (of_guard(findings, f"{kind}{suffix}:{promise.subject}") for suffix in ("", "_unguarded"))
        if now.defined:
            row, test = metric(kind), f"On the test images {_share(missed.value)} is missed. " * missed.defined
            cost = f"The cost: {row.phrase} go from {row.show(before.value)} to {row.show(now.value)}."
            return (test + cost * (now.value > before.value)).strip()
    return ""


def breaking_point(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    """The mildest strength at which the measured figure is measurably over the bound; empty if there is none."""
    for strength in sweep.strengths if promise.bound is not None else ():
        found = of_guard(findings, promise.metric, Condition(shift=sweep.shift, strength=strength))
        if promise.bound is not None and found.low > promise.bound:
            return f"{at_strength(sweep, strength)}: {metric(promise.metric).quote(found)}"
    return ""


def fate(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    """Of a certified promise under one shift, in a sentence."""
    assert promise.bound is not None
    subject = f"The bound on the {metric(promise.metric).phrase}"
    under = {x: of_guard(findings, promise.metric, Condition(shift=sweep.shift, strength=x)) for x in sweep.strengths}
    over = next((strength for strength, found in under.items() if found.value > promise.bound), None)
    broken = breaking_point(findings, sweep, promise)
    if over is None:
        return f"{subject} is not exceeded at the strengths tried."
    if under[over].low > promise.bound:
        return f"{subject} breaks under {broken}."
    doubt = f"{subject} is in doubt from {at_strength(sweep, over)}, at {metric(promise.metric).quote(under[over])}"
    return f"{doubt}, and breaks under {broken}." if broken else f"{doubt}."


def rules(guard: GuardInfo) -> Iterator[str]:
    """How it decides, and what its promises rest on."""
    reasons = [f"its calibrated confidence is under {guard.confidence:.0%}"] * bool(guard.confidence)
    for promise in guard.promises:
        if not promise.subject:
            reasons.append("its score is under the threshold for the error")
        elif not guard.dense:
            reasons.append(f"it could be “{promise.subject}” but is labelled otherwise")
    if reasons:
        yield f"An answer is referred as unsure where {listed(reasons, 'or')}."
    if guard.dense and any(promise.subject for promise in guard.promises):
        yield (
            f"To miss less, it marks more {guard.units} than the model would, and refers those. That bound comes from "
            "conformal risk control, and is on an expectation: one image, or one guard, may miss more."
        )
    if guard.units == "pixels" and sum(bool(promise.subject) for promise in guard.promises) > 1:
        yield "A pixel claimed by two watched classes takes the likelier, and counts as referred rather than missed."
    if guard.unfamiliar:
        rare = f"{guard.unfamiliar * 100:g}%"
        yield f"An input is referred as unfamiliar where it is stranger than all but {rare} of familiar ones."
    if guard.sets:
        often = f"at least {guard.coverage * 100:g}% of the time" + ", for each class" * guard.per_class
        rough = " With no reserved images they rest on out-of-fold scores, so that level is approximate."
        yield f"Prediction sets ({guard.sets.upper()}) hold the true class {often}." + rough * (not guard.reserved)
    if guard.always_in_sets:
        yield f"There were too few images to rule {counted(guard.always_in_sets, 'class')} out of any set."
    if guard.reserved:
        tested = f"{guard.reserved:,} others, reserved beforehand, then tested its thresholds"
        yield f"It was fitted on {counted(guard.held_out, 'image')}, and frozen. {tested}."
    if guard.promises and (guard.grouped or guard.dense):
        unit, parts = ("group", "images") if guard.grouped else ("image", guard.units)
        yield f"The {parts} of one {unit} are not independent, so each {unit} counts once, however many it has."


def _share(value: float) -> str:
    return metric("answered").show(value)
