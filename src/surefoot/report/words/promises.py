"""What the guard promises, what that costs, and where it stops holding, in words."""

from collections.abc import Iterator

from surefoot.core.tally import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.engine.guard_info import GUARD, GuardInfo, Promise
from surefoot.report.glossary import metric
from surefoot.report.words.diagnosis import at_strength
from surefoot.report.words.wording import Point, Tone, counted, listed

ALARMS = ("false_alarms", "false_boxes")


def of_guard(findings: Findings, name: str, condition: Condition = CLEAN) -> Estimate:
    return findings.estimate(name, GUARD, condition)


def guard_points(findings: Findings) -> Iterator[Point]:
    if (guard := findings.guard) is None:
        return
    yield _guard_point(findings, guard)
    for promise in guard.promises:
        breaks = {sweep: strength for sweep in findings.sweeps if (strength := _breaking(findings, sweep, promise))}
        places = listed([at_strength(*each, unit=False) for each in breaks.items()])
        sequel = [_cost(findings, promise), f"It breaks under {places}." if breaks else ""]
        evidence = [_broken(findings, sweep, promise) for sweep in breaks]
        clean, doubts = of_guard(findings, promise.metric), []
        if promise.bound is not None and clean.low > promise.bound:
            cause = "the reserved images were unusually easy, or differ from them"
            doubts.append(f"The clean test images contradict it, at {metric(promise.metric).quote(clean)}: {cause}.")
        if promise.kept:
            label, lead, opening = "Promise", str(promise), "That holds on data like the calibration data."
        else:
            label, lead = "Not promised", f"It cannot be promised that {promise.at_most(promise.asked)}."
            opening = _shortfall(guard, promise)
        text = " ".join(filter(None, (opening, *sequel)))
        tone: Tone = "good" if promise.kept and not doubts else "bad"
        yield Point(label, text, tuple(doubts), tone, lead, (_basis(guard, promise), *evidence))


def _guard_point(findings: Findings, guard: GuardInfo) -> Point:
    answered, error = (of_guard(findings, name) for name in ("answered", "answered_error"))
    text = f"It answers {_share(answered.value)} of {guard.units}" if answered.defined else "It had nothing to answer"
    text += f", and {metric('answered_error').quote(error)} of those are wrong." if error.defined else "."
    for name in findings.ood:
        if (passed := of_guard(findings, "answered", Condition(name))).defined:
            text += f" It lets {_share(passed.value)} of “{name}” through."
    if (is_mute := answered.value == 0) and guard.confidence:
        text += f" An answer needs {guard.confidence:.0%} calibrated confidence: lower guard.confidence with --set."
    elif not guard.promises:
        text += " For a guarantee, give --max-error or --max-miss."
    evidence = ("This is what predict and export run. --guard METHOD deploys another.",)
    return Point("Guard", text, (), "bad" if is_mute else "plain", f"{guard.method}.", evidence)


def _basis(guard: GuardInfo, promise: Promise) -> str:
    unit = "group" if guard.grouped else "image"
    if not guard.reserved:
        return f"There are too few {unit}s to reserve any."
    having = f" with “{promise.subject}”" if promise.subject else (" with an answer" if guard.dense else "")
    return f"It was tested on {counted(promise.groups, f'reserved {unit}')}{having}."


def _shortfall(guard: GuardInfo, promise: Promise) -> str:
    """What the level would take, and what can be promised."""
    if promise.needed:
        images = f"{promise.needed:,} held-out images" + (" in groups of this size" if guard.grouped else "")
        lack = f"That needs about {images}, and there are {guard.images:,}."
    elif not promise.groups:
        lack = f"Add labelled images that {'have it' if promise.subject else 'the model answers'}."
    else:
        lack = "No threshold seems to reach that level with this model."
    if promise.bound is None:
        return f"{lack} Nothing weaker can be promised."
    return f"{lack} Promised instead: {str(promise)[0].lower()}{str(promise)[1:]}"


def _cost(findings: Findings, promise: Promise) -> str:
    missed = of_guard(findings, promise.metric)
    for kind in ALARMS if promise.subject else ():
        now, before = (of_guard(findings, f"{kind}{suffix}:{promise.subject}") for suffix in ("", "_unguarded"))
        if now.defined:
            row, sentences = metric(kind), []
            if missed.defined:
                sentences.append(f"On the test images {_share(missed.value)} is missed.")
            if now.value > before.value:
                sentences.append(f"The cost: {row.phrase} go from {row.show(before.value)} to {row.show(now.value)}.")
            return " ".join(sentences)
    return ""


def _breaking(findings: Findings, sweep: Sweep, promise: Promise) -> float | None:
    """The mildest strength at which the measured figure is measurably over the bound."""
    if promise.bound is None:
        return None
    return next((x for x in sweep.strengths if _under(findings, sweep, x, promise).low > promise.bound), None)


def _under(findings: Findings, sweep: Sweep, strength: float, promise: Promise) -> Estimate:
    return of_guard(findings, promise.metric, Condition(shift=sweep.shift, strength=strength))


def _broken(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    if (strength := _breaking(findings, sweep, promise)) is None:
        return ""
    return f"{at_strength(sweep, strength)}: {metric(promise.metric).quote(_under(findings, sweep, strength, promise))}"


def bound_under_shift(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    """What becomes of a certified promise, in a sentence."""
    assert promise.bound is not None
    subject = f"The bound on the {metric(promise.metric).phrase}"
    under = {x: _under(findings, sweep, x, promise) for x in sweep.strengths}
    over = next((strength for strength, found in under.items() if found.value > promise.bound), None)
    broken = _broken(findings, sweep, promise)
    if over is None:
        return f"{subject} is not exceeded at the strengths tried."
    if under[over].low > promise.bound:
        return f"{subject} breaks under {broken}."
    doubt = f"{subject} is in doubt from {at_strength(sweep, over)}, at {metric(promise.metric).quote(under[over])}"
    return f"{doubt}, and breaks under {broken}." if broken else f"{doubt}."


def rules(guard: GuardInfo) -> Iterator[str]:
    """How it decides, and what its promises rest on."""
    reasons = [f"its calibrated confidence is under {guard.confidence:.0%}"] if guard.confidence else []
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
    if guard.relabels and sum(bool(promise.subject) for promise in guard.promises) > 1:
        yield "A pixel claimed by two watched classes takes the likelier, and counts as referred rather than missed."
    if guard.unfamiliar:
        rare = f"{guard.unfamiliar * 100:g}%"
        yield f"An input is referred as unfamiliar where it is stranger than all but {rare} of familiar ones."
    if guard.sets:
        often = f"at least {guard.coverage * 100:g}% of the time" + (", for each class" if guard.per_class else "")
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
