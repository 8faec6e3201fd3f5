"""What the guard is, how it did, and how it decides, in words."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.calibration.shift_aware import ShiftAware
from surefoot.core.errors import InputError
from surefoot.core.exhibits import plain_name
from surefoot.core.metric import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings
from surefoot.guard.info import GUARD, GuardInfo
from surefoot.methods import BASELINE, METHODS, MethodSpec
from surefoot.ood.gate import Gate
from surefoot.report.assessment.classes import ClassResult, member_units
from surefoot.report.assessment.thresholds import Thresholds
from surefoot.report.comparisons import change, measurable
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.variants import ends_in_score
from surefoot.report.words.wording import Point, counted, listed, percent, points, quoted, sentences

_EXPECTED = 5  # answers that a class was due, from which having none is no chance


def of_guard(findings: Findings, name: str, condition: Condition = CLEAN) -> Estimate:
    return findings.estimate(name, GUARD, condition)


def buys(findings: Findings, guard: GuardInfo, thresholds: Thresholds) -> str:
    """How much better the guard's answers are than the model's."""
    own = thresholds.current
    if not own.outcome.defined:
        return f"Nothing: none of the {'masks' if thresholds.whole_images else guard.units} is sure enough to accept."
    if thresholds.whole_images:
        referred = of_guard(findings, "referred_dice")
        against = f", against {NUMBER.show(referred.value)} for those that it refers" if referred.defined else ""
        masks = f"The masks that it accepts have a mean Dice of {NUMBER.quote(own.outcome)}{against}."
        return sentences(masks, _honesty(findings, guard))
    without = 1 - findings.estimate("accuracy").value
    errors = f"{SHARE.quote(own.outcome)} of the {guard.units if guard.dense else 'answers'} that it accepts are wrong"
    if own.outcome.high >= without:
        said = [f"{errors}, which is not measurably fewer than the {SHARE.show(without)} without it."]
    else:
        said = [f"Fewer mistakes: {errors}, against {SHARE.show(without)} without it."]
    said += [_on_foreground(findings), _honesty(findings, guard)]
    for name in findings.ood:
        if (passed := of_guard(findings, "answered", Condition(name))).defined:
            said.append(f"It stops {SHARE.show(1 - passed.value)} of the set “{name}”, and lets the rest through.")
    return sentences(*said)


def _honesty(findings: Findings, guard: GuardInfo) -> str:
    """What its calibrator gains, where the run measured that and the gain shows."""
    calibrated = guard.method.removesuffix(f"+{Gate.name}")
    gain = change(findings, "ece", calibrated)
    before, after = (points(findings.estimate("ece", method).value) for method in (findings.baseline, calibrated))
    if not (measurable(gain) and gain.value < 0 and before != after):
        return ""
    return f"It also corrects the confidence, which is then off by {after} rather than {before}."


def costs(findings: Findings, guard: GuardInfo, thresholds: Thresholds) -> str:
    """What the guard leaves to a person, and what it takes to run."""
    answered = thresholds.current.answered.value
    if math.isnan(answered):
        return f"There were no {guard.units} to measure that on."
    units = "images" if thresholds.whole_images else guard.units
    said = [
        f"It accepts {SHARE.show(answered)} of {units}, so a person has to check the other {SHARE.show(1 - answered)}."
    ]
    if answered == 1:
        said = [f"It accepts all the {units}, and refers none to a person."]
    elif answered == 0:
        said = [f"A person has to check all the {units}."]
    if not thresholds.whole_images and (shunned := _never_answered(findings, answered)):
        said.append(f"It refers all of {quoted(shunned)}.")
    base = guard.method.partition("+")[0]
    passes = max((method.passes for method in findings.methods if method.name.partition("+")[0] == base), default=1)
    if passes > 1:
        said.append(f"It runs a network {passes} times for each image.")
    return sentences(*said)


def _never_answered(findings: Findings, share: float) -> list[str]:
    sums = findings.evaluations[GUARD, CLEAN].details
    if "all" not in sums:
        return []
    shunned = (sums["answered"] == 0) & (sums["all"] * share >= _EXPECTED)
    return [findings.classes[number] for number in shunned.nonzero()[:, 0].tolist()]


def by_pixel(findings: Findings, guard: GuardInfo) -> str:
    """For a guard that decides on whole images, what its map of the accepted pixels comes to."""
    answered, error = (of_guard(findings, name) for name in ("answered", "answered_error"))
    if not error.defined:
        return ""
    marked = f"It also marks the {guard.units} that it is sure of, in every image: {SHARE.show(answered.value)} of them"
    return sentences(f"{marked}, of which {SHARE.quote(error)} are wrong.", _on_foreground(findings))


def _on_foreground(findings: Findings) -> str:
    sums, background = findings.evaluations[GUARD, CLEAN].details, findings.profile.background
    if background is None:
        return ""
    whole, answered, wrong = (float(sums[name].sum() - sums[name][background]) for name in ("all", "answered", "wrong"))
    if answered <= 0:
        return "It answers none of the true foreground." if whole > 0 else ""
    share, error = SHARE.show(answered / whole), SHARE.show(wrong / answered)
    return f"Of the true foreground it answers {share}, and gets {error} of that wrong."


def misses(findings: Findings, result: ClassResult) -> str:
    """How much of one class is missed with the guard in place."""
    members = f"of the “{result.name}” {member_units(findings)}"
    if findings.profile.selective:
        return f"{result.missed:.0%} {members} get no box, so nobody is asked to check them"
    # A guard that accepts whole images only marks the pixels that it is sure of.
    fate = "marked as sure" if of_guard(findings, "images_answered").defined else "accepted"
    return f"{'all' if result.missed == 1 else SHARE.show(result.missed)} {members} are {fate} under a wrong label"


class _Suffixes(NamedTuple):
    """A method's name, taken apart even if the run's plug-ins are not loaded."""

    name: str
    calibrator: str
    score: str

    @classmethod
    def of(cls, findings: Findings, name: str) -> "_Suffixes":
        try:
            spec = MethodSpec.parse(name)  # This also completes a name that the user shortened.
            return cls(spec.name, spec.calibrator, spec.score)
        except InputError:
            base, *suffixes = name.lower().split("+")
        if base not in METHODS:
            base, suffixes = BASELINE, list(filter(None, [base, *suffixes]))
        name = "+".join([base, *suffixes])
        score = suffixes.pop() if ends_in_score(findings, name) else ""
        return cls(name, "".join(suffixes), score)


def inside_the_guard(findings: Findings, guard: GuardInfo) -> Point:
    """What the guard is made of, and how it differs from the method that was recommended or named."""
    names = guard.named or findings.advice.any_cost.method, guard.method
    start, end = (_Suffixes.of(findings, name) for name in names)
    steps = [f"starts from {plain_name(start.name)}" + (" (your choice)" if guard.named else "")]
    if end.calibrator != start.calibrator:
        step = f"swaps {start.calibrator} for {end.calibrator}" if start.calibrator else f"adds {end.calibrator}"
        purpose = "in case images change" if end.calibrator == ShiftAware.name else "to correct its confidence"
        steps.append(f"{step} {purpose}" if end.calibrator else f"leaves out {start.calibrator}")
    if end.score == Gate.name != start.score and guard.unfamiliar:
        steps.append("refers inputs that look unfamiliar")
    text = f"It {listed(steps)}." if len(steps) > 1 else f"It is {plain_name(start.name)}, with a threshold."
    if not guard.unfamiliar:
        text += " It has no test for unfamiliar inputs."
    return Point("Inside the guard", f"{text} The option --guard METHOD builds it from another method.")


def rules(guard: GuardInfo) -> Iterator[str]:
    """How it decides, and what its promises rest on."""
    reasons = [f"its calibrated confidence is under {guard.confidence:.0%}"] if guard.confidence else []
    for promise in guard.promises:
        if not promise.subject:
            score = "score" if guard.by_score else "calibrated confidence"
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
        yield f"The {parts} of one {unit} are not independent, so a promise is tested on whole {unit}s."
