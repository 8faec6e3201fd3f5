"""The guard in words: what it is made of, how it decides, how it did, and what it promises."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from surefoot.calibration.shift_aware import ShiftAware
from surefoot.calibration.temperature import Temperature
from surefoot.conformal.quantiles import fewest_groups
from surefoot.core.errors import InputError
from surefoot.core.exhibits import plain_name
from surefoot.core.metric import Estimate
from surefoot.engine.findings import CLEAN, Condition, Findings, Sweep
from surefoot.guard.info import GUARD, GuardInfo, Promise
from surefoot.methods import BASELINE, METHODS, MethodSpec
from surefoot.metrics.intervals import Z95
from surefoot.ood.gate import Gate
from surefoot.ood.second_opinion import SecondOpinion
from surefoot.report.assessment.classes import ClassResult, member_units
from surefoot.report.assessment.screening import screening_result, with_costs
from surefoot.report.assessment.shifts import is_broken, promise_breaks_at, worse_than_bare
from surefoot.report.assessment.thresholds import ThresholdOptions
from surefoot.report.comparisons import change, ends_in_score, measurable
from surefoot.report.glossary import NUMBER, SHARE, metric
from surefoot.report.words.conditions import condition_costs, measured_at, not_covered, unmet_conditions
from surefoot.report.words.robustness import at_strength
from surefoot.report.words.screening import cost_rule, guard_benefit
from surefoot.report.words.wording import Point, Tone, counted, listed, percent, points, quoted, sentences, singular

_EXPECTED = 5  # If a class should have this many accepted answers and has none, that is not chance.
_FEWEST_HITS = 10  # of a class, to say that the margin fails it
_ALARMS = ("false_alarms", "false_boxes")


def of_guard(findings: Findings, name: str, condition: Condition = CLEAN) -> Estimate:
    """Look up one of the guard's metrics."""
    return findings.estimate(name, GUARD, condition)


def effects(findings: Findings, guard: GuardInfo, thresholds: ThresholdOptions) -> list[Point]:
    """Say what the guard gains, and what it costs."""
    evidence = tuple(filter(None, [measured_on(findings, guard)]))
    benefit, rule = _benefit(findings, guard, thresholds), ""
    if (result := screening_result(findings)) and result.terms.adapts_guard:
        benefit, rule = guard_benefit(result), cost_rule(result)
    found = [
        Point("Benefit", benefit, evidence=evidence),
        Point("Cost", sentences(rule, _cost(findings, guard, thresholds))),
    ]
    if thresholds.whole_images and (pixels := _by_pixel(findings, guard)):
        found.append(Point(f"For single {guard.units}", pixels))
    return found


def _benefit(findings: Findings, guard: GuardInfo, thresholds: ThresholdOptions) -> str:
    """Say how much better the guard's answers are than the model's."""
    own = thresholds.current
    if not own.outcome.defined:
        return f"Nothing: none of the {'images' if thresholds.whole_images else guard.units} is sure enough to accept."
    if guard.whole_images and guard.whole_images.stated:
        among = f"Of the images that it accepts, {SHARE.quote(own.outcome)} {guard.whole_images.wrong}"
        of_all = SHARE.show(of_guard(findings, "images_wrong").value)
        return sentences(
            f"{among}, against {of_all} of all images.", _honesty(findings, guard), _stops(findings, thresholds)
        )
    if thresholds.whole_images:
        referred = of_guard(findings, "referred_dice")
        against = f", against {NUMBER.show(referred.value)} for those that it refers" if referred.defined else ""
        masks = f"The masks that it accepts have a mean Dice of {NUMBER.quote(own.outcome)}{against}."
        return sentences(masks, dice_remark(findings), _honesty(findings, guard), _stops(findings, thresholds))
    without = 1 - findings.unguarded_accuracy.value
    errors = f"{SHARE.quote(own.outcome)} of the {guard.units if guard.dense else 'answers'} that it accepts are wrong"
    if thresholds.accepts_all:
        said = [f"No fewer mistakes, since it accepts all the {guard.units}."]
    elif own.outcome.high >= without:
        said = [f"{errors}, which is not measurably fewer than the {SHARE.show(without)} without it."]
    else:
        said = [f"Fewer mistakes: {errors}, against {SHARE.show(without)} without it."]
    return sentences(*said, _on_foreground(findings), _honesty(findings, guard), _stops(findings, thresholds))


def _stops(findings: Findings, thresholds: ThresholdOptions) -> str:
    """Say how much of each set of unknown inputs the guard refers."""
    said = []
    for name in findings.ood:
        if (passed := of_guard(findings, thresholds.share, Condition(name))).defined:
            rest = ", and lets the rest through" if passed.value else ""
            said.append(f"It stops {SHARE.show(1 - passed.value)} of the set “{name}”{rest}.")
    return sentences(*said)


def dice_remark(findings: Findings) -> str:
    """Say why the guard's Dice differs from the model's, which it does even if every image is accepted."""
    return "Here Dice is averaged over images, not over classes." if has_several_classes(findings) else ""


def has_several_classes(findings: Findings) -> bool:
    """Whether there is more than one class, not counting a background."""
    return len(findings.classes) - (findings.profile.background is not None) > 1


def measured_on(findings: Findings, guard: GuardInfo) -> str:
    """Say why the guard's figures differ a little from the model's, if they come from only part of the test set."""
    if not guard.reserved or "validation" in findings.images:
        return ""
    is_on_reserve = any(each.has_planned_threshold and not each.subject for each in guard.promises)
    count, were = (guard.reserved, "were") if is_on_reserve else (guard.held_out, "were not")
    return (
        f"The guard was measured on the {count:,} test images that {were} set aside for its promise, and "
        f"the model on all {findings.images['test']:,}. Their figures can differ a little for that reason alone."
    )


def _honesty(findings: Findings, guard: GuardInfo) -> str:
    """Mention the guard's calibrator, if the run measured a visible gain from it."""
    calibrated = guard.method.removesuffix(f"+{Gate.name}")
    gain = change(findings, "ece", calibrated)
    before, after = (points(findings.estimate("ece", method).value) for method in (findings.baseline, calibrated))
    if not (measurable(gain) and gain.value < 0 and before != after):
        return ""
    if measurable(on_foreground := change(findings, "foreground_ece", calibrated)) and on_foreground.value > 0:
        return ""  # the gain is on the background
    return "It makes the confidence more honest."


def _cost(findings: Findings, guard: GuardInfo, thresholds: ThresholdOptions) -> str:
    """Say what the guard leaves to a person, and what it takes to run."""
    answered = thresholds.current.answered.value
    if math.isnan(answered):
        return f"There were no {guard.units} to measure that on."
    units = "images" if thresholds.whole_images else guard.units
    said = [
        f"It accepts {SHARE.show(answered)} of {units}, so a person has to check the other {SHARE.show(1 - answered)}."
    ]
    if thresholds.accepts_all:
        said = [f"It refers {'none' if answered == 1 else 'next to none'} of the {units} to a person."]
    elif answered == 0:
        said = [f"A person has to check all the {units}."]
    if (images := of_guard(findings, "images_referred")).defined:
        said.append(f"In all, {SHARE.show(images.value)} of images have something to check.")
    if not thresholds.whole_images and (referred := _never_answered(findings, answered)):
        said.append(f"It refers all of {quoted(referred)}.")
    base = guard.method.partition("+")[0]
    alike = (method for method in findings.methods if method.name.partition("+")[0] == base)
    passes = max((method.passes - _has_second_opinion(method.name) for method in alike), default=1)
    if passes > 1:
        said.append(f"It runs a network {passes} times for each image.")
    if _has_second_opinion(guard.method):
        said.append("It also runs a general encoder on each image, for its second opinion.")
    return sentences(*said)


def _has_second_opinion(method: str) -> bool:
    return method.endswith(f"+{SecondOpinion.name}")


def _never_answered(findings: Findings, share: float) -> list[str]:
    sums = findings.evaluations[GUARD, CLEAN].details
    if "all" not in sums:
        return []
    referred = (sums["answered"] == 0) & (sums["all"] * share >= _EXPECTED)
    return [findings.classes[number] for number in referred.nonzero()[:, 0].tolist()]


def _by_pixel(findings: Findings, guard: GuardInfo) -> str:
    """Say how good the accepted pixels or boxes are, for a guard that decides on whole images."""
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
    """Say how much of one class is missed with the guard in place."""
    members = f"of the “{result.name}” {member_units(findings)}"
    if findings.profile.selective:
        return (
            f"{result.missed:.0%} {members} get no {singular(findings.profile.units)}, so nobody is asked to check them"
        )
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
    """Say what the guard is made of, and how it differs from the method that was recommended or named."""
    advised = findings.advice.any_cost.method
    # The images that test a promise may not choose what answers them, so the guard may differ from the advice.
    is_settled = (
        guard.tested_on_all
        and not guard.named
        and advised not in (BASELINE, guard.method.removesuffix(f"+{Gate.name}"))
    )
    names = guard.named or (BASELINE if is_settled else advised), guard.method
    start, end = (_Suffixes.of(findings, name) for name in names)
    whose = " (as the old guard did)" if findings.recalibration else " (your choice)" if guard.named else ""
    steps = [f"starts from {plain_name(start.name)}{whose}"]
    if end.calibrator != start.calibrator:
        step = f"swaps {start.calibrator} for {end.calibrator}" if start.calibrator else f"adds {end.calibrator}"
        purpose = "in case images change" if end.calibrator == ShiftAware.name else "to correct its confidence"
        steps.append(f"{step} {purpose}" if end.calibrator else f"leaves out {start.calibrator}")
    if (result := screening_result(findings)) and result.terms.adapts_guard:
        steps.append(
            f"calibrates the chance of “{result.name}” for your {'costs' if result.terms.costs else 'prevalence'}"
        )
    if end.score == SecondOpinion.name != start.score:
        steps.append("asks a general encoder for a second opinion")
    if end.score == Gate.name != start.score and guard.unfamiliar:
        steps.append("refers inputs that look unfamiliar")
    text = f"It {listed(steps)}." if len(steps) > 1 else f"It is {plain_name(start.name)}, with a threshold."
    if is_settled:
        text += " That was settled beforehand, so that every label could test the promise."
    if not guard.unfamiliar:
        text += " It has no test for unfamiliar inputs."
    text += "" if findings.recalibration else " The option --guard METHOD builds it from another method."
    return Point("Inside the guard", text)


def worse_under_shift(findings: Findings, guard: GuardInfo) -> Point | None:
    """Say where the guard's method is less honest than the bare model, and name a calibrator that is not."""
    own = _Suffixes.of(findings, guard.method)
    if not (worse := worse_than_bare(findings, own.name.removesuffix(f"+{own.score}"))):
        return None
    places = [
        f"{SHARE.show(each.harmed['ece'][1])} against {SHARE.show(each.harmed['ece'][0])} under "
        f"{at_strength(each.sweep, each.strength)}"
        for each in worse
    ]
    unseen = "On a kind of shift that it was not fitted on" if own.calibrator == ShiftAware.name else "If images change"
    said = [
        f"{unseen}, its confidence can be less honest than that of {plain_name(findings.baseline)} alone. Its "
        f"calibration error is {listed(places)}."
    ]
    other = f"{own.name.partition('+')[0]}+{Temperature.name}"
    is_measured = all(
        findings.estimate("ece", other, each).defined for sweep in findings.sweeps for each in sweep.conditions
    )
    if is_measured and not worse_than_bare(findings, other) and not findings.recalibration:
        option = f"--guard {other}" if findings.command else f"guard={other!r}"
        said.append(f"The method of {option} showed no such harm.")
    return Point("Caution", sentences(*said), tone="bad")


def rules(findings: Findings, guard: GuardInfo) -> Iterator[str]:
    """Yield sentences on how the guard decides, and on what its promises rest on."""
    if images := guard.whole_images:
        strange = f", unless it is stranger than all but {percent(images.unfamiliar)} of familiar images"
        whole = f"An image is accepted as a whole where its {images.expected} is at least {images.least:.3g}"
        yield f"{whole}{strange if images.unfamiliar else ''}. The wrong images are those that {images.wrong}."
        yield f"Below, and in the share answered and its error, an answer is one of an image's {guard.units}."
    reasons = [f"its calibrated confidence is under {guard.confidence:.0%}"] if guard.confidence else []
    for promise in guard.promises:
        if promise.metric == "answered_error":
            score = "score" if guard.by_score else f"{'un' * guard.tested_on_all}calibrated confidence"
            reasons.append(f"its {score} is under the threshold for the error")
        elif not guard.dense:
            reasons.append(f"it could be “{promise.subject}” but is labelled otherwise")
    if reasons:
        yield f"An answer is referred as unsure where {listed(reasons, 'or')}."
    if guard.dense and any(promise.subject for promise in guard.promises):
        yield f"To miss less, it marks more {guard.units} than the model would, and refers those."
    if any(promise.expected for promise in guard.promises):
        yield "A bound “on average” comes from conformal risk control: one image, or one guard, may miss more."
    if guard.unfamiliar:
        rare = percent(guard.unfamiliar)
        yield f"An input is referred as unfamiliar where it is stranger than all but {rare} of familiar ones."
    if guard.sets:
        often = f"at least {percent(guard.coverage)} of the time" + (", for each class" if guard.per_class else "")
        rough = " With no reserved images they rest on out-of-fold scores, so that level is approximate."
        yield f"Prediction sets ({guard.sets.upper()}) hold the true class {often}." + ("" if guard.reserved else rough)
    if guard.margins is not None:
        yield sentences(_margin_rule(guard, guard.margins, findings.classes), _margin_shortfall(findings, guard))
    if guard.always_in_sets:
        yield f"There were too few images to rule {counted(guard.always_in_sets, 'class')} out of any set."
    if guard.reserved:
        tested = f"{guard.reserved:,} others, reserved beforehand, then tested its thresholds"
        yield f"It was fitted on {counted(guard.held_out, 'image')}, and frozen. {tested}."
    if guard.tested_on_all:
        yield (
            f"All {guard.images:,} held-out images tested its promises. Those rest on the model's uncalibrated "
            "outputs, so nothing that was fitted on these images can break them."
        )
    if guard.promises and (guard.grouped or guard.dense):
        unit, parts = ("group", "images") if guard.grouped else ("image", guard.units)
        yield f"The {parts} of one {unit} are not independent, so a promise is tested on whole {unit}s."


def _margin_rule(guard: GuardInfo, margins: tuple[float, ...], classes: tuple[str, ...]) -> str:
    rate = percent(guard.coverage)
    if not margins:
        return (
            f"There were too few images to give boxes a margin that holds the true box {rate} of the time. "
            "A lower guard.coverage needs fewer."
        )
    sizes = " to ".join(dict.fromkeys(SHARE.show(each) for each in (min(margins), max(margins))))
    rule = (
        f"Each box has a margin of {sizes} of its width and height on every side. Of the boxes that match an object, "
        f"at least {rate} then hold all of its true box, on average"
    )
    if not (pooled := [classes[number] for number in guard.pooled_margins]):
        return f"{rule}, in each class."
    fewest = f"found in {fewest_groups(1 - guard.coverage)} {'groups' if guard.grouped else 'images'}"
    if len(pooled) == len(classes):
        return f"{rule} over all classes. No class was {fewest}, which a rate of its own takes."
    return f"{rule} over all classes, and in each class that was {fewest}. That leaves out {quoted(pooled)}."


def _margin_shortfall(findings: Findings, guard: GuardInfo) -> str:
    """Name the class whose boxes the margin fails most clearly, if they fail more often than chance explains."""
    sums, rate = findings.evaluations[GUARD, CLEAN].details, guard.coverage
    if "held" not in sums:
        return ""
    held, hits = sums["held"], sums["with_margin"]
    shortfall = ((rate * hits - held) / (rate * (1 - rate) * hits).sqrt()).where(hits >= _FEWEST_HITS, 0)
    if shortfall[worst := int(shortfall.argmax())] < Z95:
        return ""
    return f"For “{findings.classes[worst]}” only {held[worst]:,.0f} of {hits[worst]:,.0f} did."


def promise_point(findings: Findings, guard: GuardInfo, promise: Promise) -> Point:
    """Say what is promised, what that costs, and where it stops holding."""
    if promise.kept_on_clean:
        label, lead = "Promise" if promise.kept else "Promised in part", str(promise)
        opening = "That holds for images like those that it was tested on."
        opening = sentences(opening, condition_costs(guard, promise), unmet_conditions(findings, promise))
    else:
        label, lead = "Not promised", f"It cannot be promised that {promise.at_most(promise.asked)}."
        opening = _shortfall(guard, promise)
    breaks = {sweep: where for sweep in findings.sweeps if (where := promise_breaks_at(findings, sweep, promise))}
    unmet = {measured_at(each) for each in promise.unmet} if promise.kept_on_clean else set()
    places = listed([at_strength(sweep, where.strength) for sweep, where in breaks.items() if where not in unmet])
    breaking = places and f"It breaks under {places}."
    text = sentences(opening, _false_alarms(findings, promise), breaking, not_covered(findings, promise))
    figures = (f"{at_strength(sweep, at.strength)}: {_figure(findings, promise, at)}" for sweep, at in breaks.items())
    doubts: tuple[str, ...] = ()
    if is_broken(findings, promise, CLEAN):
        cause = "the images that it was certified on were unusually easy, or differ from them"
        doubts = (f"The clean test images contradict it, at {_figure(findings, promise, CLEAN)}: {cause}.",)
    elif promise.bound is not None and (seen := of_guard(findings, promise.metric).value) > promise.bound:
        text += f" The {SHARE.show(seen)} on clean test images is over the bound by no more than chance."
    tone: Tone = "good" if promise.kept and not doubts else "bad"
    return Point(label, text, doubts, tone, lead, (_basis(guard, promise), *figures))


def promise_beside_a_fault(findings: Findings, guard: GuardInfo, promise: Promise, classes: list[str]) -> Point:
    """Describe a kept promise under the advice not to deploy, where it must not read as an all-clear."""
    point = promise_point(findings, guard, promise)
    if point.tone != "good" or promise.subject in classes:
        return point
    lead = f"It does not protect {quoted(classes, 3, 'or')}." if classes else "It does not make the model fit for use."
    why = ""
    unguarded = (  # the upper end of its interval
        of_guard(findings, "images_wrong").high if promise.wrong_images else 1 - findings.unguarded_accuracy.low
    )
    is_at_own_mix = not ((terms := findings.profile.screening) and terms.prevalence)
    if not promise.subject and is_at_own_mix and unguarded <= promise.asked:
        why = "That is easily met: the model meets it with no guard at all."
    elif not promise.subject and classes:
        why = "That is over all classes together."
    return replace(
        point, lead=lead, text=sentences(str(promise), why), tone="plain", evidence=(point.text, *point.evidence)
    )


def _basis(guard: GuardInfo, promise: Promise) -> str:
    unit = "group" if guard.grouped else "image"
    if not (guard.reserved or guard.tested_on_all):
        return f"There are too few {unit}s to reserve any."
    having = " with an answer" if guard.dense and not promise.wrong_images else ""
    having = f" with “{promise.subject}”" if promise.subject else having
    return f"It was tested on {counted(promise.groups, f'reserved {unit}' if guard.reserved else unit)}{having}."


def _shortfall(guard: GuardInfo, promise: Promise) -> str:
    """Say what the level that was asked for would take, and what can be promised in its place."""
    if promise.needed:
        images = f"{promise.needed:,} labelled images" + (" in groups of this size" if guard.grouped else "")
        lack = f"That needs about {images}, and there are {guard.images:,}."
        if promise.may_be_out_of_reach:
            lack += " Even then it may fail: these images do not show that the model can reach that level."
    elif not promise.groups:
        lack = f"Add labelled images that {'have it' if promise.subject else 'the model answers'}."
    else:
        lack = "No threshold seems to reach that level with this model."
    if promise.bound is None:
        return f"{lack} Nothing weaker can be promised."
    return f"{lack} Promised instead: {str(promise)[0].lower()}{str(promise)[1:]}"


def _false_alarms(findings: Findings, promise: Promise) -> str:
    missed = of_guard(findings, promise.metric)
    for kind in _ALARMS if promise.subject else ():
        now, before = (of_guard(findings, f"{kind}{suffix}:{promise.subject}") for suffix in ("", "_unguarded"))
        if now.defined:
            row, said = metric(kind), []
            if missed.defined:
                said.append(f"On the test images {SHARE.show(missed.value)} is missed.")
            if now.value > before.value and not with_costs(findings):  # the guard's benefit weighs them
                said.append(f"The cost: {row.phrase} go from {row.show(before.value)} to {row.show(now.value)}.")
            return sentences(*said)
    return ""


def bound_under_shift(findings: Findings, sweep: Sweep, promise: Promise) -> str:
    """Say in a sentence what becomes of a certified promise under one shift."""
    assert promise.bound is not None
    over = [each for each in sweep.conditions if of_guard(findings, promise.metric, each).value > promise.bound]
    broken, fates = promise_breaks_at(findings, sweep, promise), []
    if over and over[0] != broken:
        place = at_strength(sweep, over[0].strength)
        fates.append(f"is in doubt from {place}, at {_figure(findings, promise, over[0])}")
    if broken:
        fates.append(f"breaks under {at_strength(sweep, broken.strength)}: {_figure(findings, promise, broken)}")
    if promised := [each for each in promise.met if measured_at(each) in sweep.conditions]:
        fates.insert(0, f"is promised {promise.in_words(promised)}")
    fate = ", and ".join(fates) or "is not exceeded at the strengths tried"
    return f"The bound on the {metric(promise.metric).phrase} {fate}."


def _figure(findings: Findings, promise: Promise, condition: Condition) -> str:
    return metric(promise.metric).quote(of_guard(findings, promise.metric, condition))
