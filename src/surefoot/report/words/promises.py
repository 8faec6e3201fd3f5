"""What the guard promises, what that costs, and where it stops holding, in words."""

from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.guard.info import GuardInfo, Promise
from surefoot.report.assessment.shifts import is_broken, promise_breaks_at
from surefoot.report.glossary import SHARE, metric
from surefoot.report.words.guard import of_guard
from surefoot.report.words.shifts import at_strength
from surefoot.report.words.wording import Point, Tone, counted, listed

_ALARMS = ("false_alarms", "false_boxes")


def promise_point(findings: Findings, guard: GuardInfo, promise: Promise) -> Point:
    if promise.kept:
        label, lead, opening = "Promise", str(promise), "That holds for images like those that it was tested on."
    else:
        label, lead = "Not promised", f"It cannot be promised that {promise.at_most(promise.asked)}."
        opening = _shortfall(guard, promise)
    breaks = {sweep: where for sweep in findings.sweeps if (where := promise_breaks_at(findings, sweep, promise))}
    places = listed([at_strength(sweep, where.strength) for sweep, where in breaks.items()])
    text = " ".join(filter(None, (opening, _cost(findings, promise), places and f"It breaks under {places}.")))
    figures = (f"{at_strength(sweep, at.strength)}: {_figure(findings, promise, at)}" for sweep, at in breaks.items())
    doubts: tuple[str, ...] = ()
    if is_broken(findings, promise, CLEAN):
        cause = "the images that it was certified on were unusually easy, or differ from them"
        doubts = (f"The clean test images contradict it, at {_figure(findings, promise, CLEAN)}: {cause}.",)
    elif promise.bound is not None and (seen := of_guard(findings, promise.metric).value) > promise.bound:
        text += f" The {SHARE.show(seen)} on clean test images is over the bound by no more than chance."
    tone: Tone = "good" if promise.kept and not doubts else "bad"
    return Point(label, text, doubts, tone, lead, (_basis(guard, promise), *figures))


def _basis(guard: GuardInfo, promise: Promise) -> str:
    unit = "group" if guard.grouped else "image"
    if not guard.reserved:
        return f"There are too few {unit}s to reserve any."
    having = f" with “{promise.subject}”" if promise.subject else (" with an answer" if guard.dense else "")
    return f"It was tested on {counted(promise.groups, f'reserved {unit}')}{having}."


def _shortfall(guard: GuardInfo, promise: Promise) -> str:
    """What the level would take, and what can be promised."""
    if promise.needed:
        images = f"{promise.needed:,} labelled images" + (" in groups of this size" if guard.grouped else "")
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
    for kind in _ALARMS if promise.subject else ():
        now, before = (of_guard(findings, f"{kind}{suffix}:{promise.subject}") for suffix in ("", "_unguarded"))
        if now.defined:
            row, sentences = metric(kind), []
            if missed.defined:
                sentences.append(f"On the test images {SHARE.show(missed.value)} is missed.")
            if now.value > before.value:
                sentences.append(f"The cost: {row.phrase} go from {row.show(before.value)} to {row.show(now.value)}.")
            return " ".join(sentences)
    return ""


def bound_under_shift(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    """What becomes of a certified promise, in a sentence."""
    assert promise.bound is not None
    over = [each for each in sweep.conditions if of_guard(findings, promise.metric, each).value > promise.bound]
    broken, fates = promise_breaks_at(findings, sweep, promise), []
    if over and over[0] != broken:
        place = at_strength(sweep, over[0].strength)
        fates.append(f"is in doubt from {place}, at {_figure(findings, promise, over[0])}")
    if broken:
        fates.append(f"breaks under {at_strength(sweep, broken.strength)}: {_figure(findings, promise, broken)}")
    fate = ", and ".join(fates) or "is not exceeded at the strengths tried"
    return f"The bound on the {metric(promise.metric).phrase} {fate}."


def _figure(findings: Findings, promise: Promise, condition: Condition) -> str:
    return metric(promise.metric).quote(of_guard(findings, promise.metric, condition))
