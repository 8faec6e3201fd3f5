"""The one thing to do next, in words, with the command to type."""

from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD, GuardInfo
from surefoot.report.assessment.action import Action
from surefoot.report.assessment.classes import ClassResult, is_found_by_guard, member_units
from surefoot.report.assessment.commands import ANY_RUN, predict_command, repeat_command, takes_images
from surefoot.report.assessment.miss_limit import limit_on_misses
from surefoot.report.assessment.screening import screening_result, with_costs
from surefoot.report.assessment.summary import Assessment
from surefoot.report.assessment.thresholds import ThresholdOptions
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.words import guard as guard_words
from surefoot.report.words.fitness import loading_checks
from surefoot.report.words.wording import Point, capital, percent, quoted, sentences, singular

_WHAT_IT_IS = "This run has made a guard: a filter that accepts sure answers, and hands the rest to a person to check."
_NOTABLE_MISS = 0.1  # a share of a class
_FEW_ACCEPTED = 0.5  # A guard that accepts less says so, whatever the advice is.


@dataclass(frozen=True)
class NextStep:
    """The part of the verdict that says what to do."""

    brief: str  # the headline's last sentence
    point: Point  # what to do, and why
    facts: tuple[Point, ...]  # what the guard gains, costs and promises
    prompt: str  # leads up to the command
    command: str  # may be empty, for a run that was made from Python

    def __str__(self) -> str:
        lines = [str(self.point), *(f"  {fact}".replace("\n", "\n  ") for fact in self.facts), f"  {self.prompt}"]
        return "\n".join(lines + ([f"    {self.command}"] if self.command else []))


def next_step(findings: Findings, assessment: Assessment, action: Action, folder: Path | None) -> NextStep:
    brief, lead, text, prompt = _instruction(findings, assessment, action)
    items: tuple[str, ...] = ()
    if action.kind == "check_loading":
        text, items = loading_checks(findings, assessment.fitness)
    point = Point("What to do", text, items, "good" if action.kind == "use_guard" else "bad", lead)
    facts = tuple(_facts(findings, assessment, action, findings.guard)) if findings.guard else ()
    if action.kind == "use_guard":
        return NextStep(brief, point, facts, _predict_prompt(findings, folder), predict_command(findings, folder))
    if findings.recalibration and action.kind in ("retrain", "improve_model"):  # recalibrate takes no other model
        return NextStep(brief, point, facts, "Test the new model with surefoot audit or score.", "")
    if command := repeat_command(findings, action.change):
        arguments = "these arguments" if action.change and action.change.further else "this argument"
        prompt += ":" if findings.command else f". Add {arguments}:"
    return NextStep(brief, point, facts, prompt if command else f"{prompt}.", command)


def _instruction(findings: Findings, assessment: Assessment, action: Action) -> tuple[str, str, str, str]:
    """Give the headline's sentence, the instruction, its reason, and the words that lead up to the command."""
    names = [result.name for result in action.classes]
    match action.kind:
        case "check_loading":
            lead = "Do not deploy it. Check how it was loaded."
            prompt = "When that is mended, repeat this run"
            if action.change:
                prompt = "If it was trained with its classes in the order below, repeat this run"
            return "Check how it was loaded before anything else.", lead, "", prompt
        case "add_offset":
            lead = "Do not deploy it yet. Repeat this run with a guard that moves the threshold between the classes."
            area = NUMBER.quote(findings.estimate("class_auroc"))
            text = f"The model tells the two classes apart, with a ROC area of {area}, so only its threshold is off."
            return "Its threshold is off: move it before you deploy it.", lead, text, "Repeat this run"
        case "retrain":
            which = quoted(names, 3) if 0 < len(names) <= 3 else "the classes that it misses"
            lead = f"Do not deploy this model. Retrain it with more examples of {which}, or more weight on them."
            prompt = "After retraining, repeat this run" + _asking(action)
            return "Do not deploy it: retrain it first.", lead, _no_remedy(findings, assessment, action), prompt
        case "limit_misses":
            lead = f"Do not deploy it yet. Repeat this run with a limit on missing {quoted(names)}."
            text = sentences(
                _WHAT_IT_IS,
                _hidden_misses(findings, assessment, action.classes[0]),
                "The option --max-miss makes it catch more of those misses, at the price of more work for that person.",
            )
            return (
                f"Put a limit on misses of {quoted(names)} before you deploy it.",
                lead,
                text,
                f"Repeat this run{_asking(action)}",
            )
        case "label_more_images" if action.classes:
            lead = f"Do not deploy it yet. Test it on more labelled images, above all of {quoted(names)}."
            text = sentences(
                _WHAT_IT_IS,
                _hidden_misses(findings, assessment, action.classes[0]),
                "The option --max-miss could limit those misses, but a useful limit takes more images to certify.",
            )
            return (
                "Label more images before you deploy it.",
                lead,
                text,
                "With those images, repeat this run",
            )
        case "label_more_images":
            assert action.promise is not None
            about = (
                f"about {action.promise.needed:,} labelled images" if action.promise.needed else "more labelled images"
            )
            lead = f"Do not count on the promise that you asked for. Test the model on {about}."
            return (
                "The promise that you asked for needs more labelled images.",
                lead,
                _WHAT_IT_IS,
                "With those images, repeat this run",
            )
        case "ask_weaker_promise":
            lead = "Ask for a promise that this model can keep, if that is good enough for your task."
            return "It cannot keep the promise that you asked for.", lead, _WHAT_IT_IS, "Repeat this run"
        case "avoid_condition":
            assert action.promise is not None
            lead = f"Do not count on the promise {action.promise.in_words(action.promise.unmet, 'or')}."
            prompt = "With more such images or a better model, or without that condition, repeat this run"
            return "Its promise does not hold everywhere that you asked for.", lead, _WHAT_IT_IS, prompt
        case "check_validation_set":
            lead = "Do not use the guard yet. Give it enough validation images, and ones that are like the test images."
            brief = "The test images contradict " + ("the promise." if action.promise else "the validation images.")
            return brief, lead, _WHAT_IT_IS, "With those images, repeat this run"
        case "lower_threshold":
            lead = "Lower the guard's threshold, since it accepts next to nothing."
            return "Its guard needs a lower threshold.", lead, _WHAT_IT_IS, "Repeat this run"
        case "improve_model":
            reason = (
                "cannot keep the promise that you asked for" if action.promise else "cannot pick out answers to trust"
            )
            if with_costs(findings) and not action.promise:
                reason = "saves next to nothing, at your costs, over treating all images alike"
            lead = f"Improve the model before you deploy it: a guard {reason}."
            return "Improve it before you deploy it.", lead, _WHAT_IT_IS, "With a better model, repeat this run"
        case "use_guard":
            brief = "Use it with the guard described below."
            limited = [promise.subject for promise in findings.guard.promises] if findings.guard else []
            limited += [costed.name] if (costed := with_costs(findings)) else []
            unfound = (result.name for result in assessment.fitness.never_found)
            if any(name not in limited and not is_found_by_guard(findings, name) for name in unfound):
                brief = "For its other classes, use it with the guard described below."
            elif assessment.fitness.state != "no_fault_found":
                brief = "Use it only with the guard described below."
            return brief, "Use your model with the guard.", _WHAT_IT_IS, ""


def _hidden_misses(findings: Findings, assessment: Assessment, result: ClassResult) -> str:
    """Say what the guard lets through. If it refers nothing, the model's own figure for the misses is enough."""
    if _refers_nothing(findings, assessment):
        return f"So far it accepts all the {findings.profile.units}, even where the model misses “{result.name}”."
    return f"Even so, {guard_words.misses(findings, result)}, which the overall error does not show."


def _refers_nothing(findings: Findings, assessment: Assessment) -> bool:
    thresholds = assessment.thresholds
    if thresholds is None or thresholds.whole_images or findings.profile.selective:
        return False
    return thresholds.accepts_all


def _asking(action: Action) -> str:
    """Say in words what the --max-miss in the command asks for."""
    if action.change is None:
        return ""
    asked = f", asking that at most {percent(action.change.level)} of “{action.classes[0].name}” be missed"
    return asked + (" (a lower limit would need more test images of it)" if action.change.level > 0.1 else "")


def _no_remedy(findings: Findings, assessment: Assessment, action: Action) -> str:
    """Say why the guard does not make up for a class that is never found."""
    if action.lost:
        return sentences(
            _WHAT_IT_IS, f"It does not mend this fault, and nor would --max-miss: {_lost(findings, action.lost)}."
        )
    missed = assessment.most_missed
    if (
        missed is None
        or missed.result.name not in [result.name for result in action.classes]
        or not missed.result.missed
    ):
        return _WHAT_IT_IS if findings.guard else ""
    said = guard_words.misses(findings, missed.result)
    return f"{_WHAT_IT_IS} It does not mend this fault: {said}."


def _lost(findings: Findings, share: float) -> str:
    """Say how much of a class no threshold finds."""
    return (
        f"in the average image, {share:.0%} of that class gets no {singular(findings.profile.units)} at any score, "
        "and these images could certify no useful limit"
    )


def _facts(findings: Findings, assessment: Assessment, action: Action, guard: GuardInfo) -> list[Point]:
    """Say what the guard promises. What it gains is told only where it can be used."""
    thresholds, names = assessment.thresholds, [result.name for result in action.classes]
    if action.kind in ("check_loading", "retrain") or action.classes:
        promises = [guard_words.promise_beside_a_fault(findings, guard, each, names) for each in guard.promises]
    else:
        promises = [guard_words.promise_point(findings, guard, each) for each in guard.promises]
    if thresholds is None or (assessment.fitness.is_useless and action.kind != "use_guard"):
        return promises
    if thresholds.whole_images:
        units = ["images" if promise.wrong_images else guard.units for promise in guard.promises]
        promises = [replace(point, label=f"{point.label}, for {of}") for point, of in zip(promises, units, strict=True)]
    is_usable = action.kind in ("use_guard", "avoid_condition")
    effects = guard_words.effects(findings, guard, thresholds) if is_usable else _few_accepted(guard, thresholds)
    facts = [*effects, *promises]
    missed = _misses(findings, assessment, guard) or (_unanswered(findings, guard) if is_usable else "")
    if missed and action.kind != "retrain" and not action.classes:
        evidence = tuple(filter(None, [guard_words.measured_on(findings, guard)]))
        facts.append(Point("Still missed", missed, evidence=evidence))
    if is_usable and (worse := guard_words.worse_under_shift(findings, guard)):
        facts.append(worse)
    return facts


def _few_accepted(guard: GuardInfo, thresholds: ThresholdOptions) -> list[Point]:
    """Say so if the guard leaves most of the work to a person, which following the advice may not change."""
    share = thresholds.current.answered.value
    if not share < _FEW_ACCEPTED:
        return []
    units = "images" if thresholds.whole_images else guard.units
    accepts = f"only {SHARE.show(share)} of {units}" if share else f"no {units}"
    check = "the rest" if share else "them all"
    return [Point("Cost", f"As it stands, the guard accepts {accepts}, so a person has to check {check}.")]


def _unanswered(findings: Findings, guard: GuardInfo) -> str:
    """Say how much of the truth gets no box or tag. The guard's error leaves that out, and no referral shows it."""
    sums = findings.evaluations[GUARD, CLEAN].details
    if not findings.profile.selective or "missed" not in sums or any(promise.subject for promise in guard.promises):
        return ""
    share = float(sums["missed"].sum() / sums["members"].sum())
    if not share >= _NOTABLE_MISS:
        return ""
    truths = findings.profile.truths or member_units(findings)
    return f"{share:.0%} of the {truths} get no {singular(guard.units)}, so nobody is asked to check them."


def _misses(findings: Findings, assessment: Assessment, guard: GuardInfo) -> str:
    """Name the class that is missed most. A promise on the error says nothing of classes, so it always gets this."""
    limits_error = any(not promise.subject for promise in guard.promises)
    if (worst := assessment.most_missed) is None:
        few = "There are too few images of each class to tell which is missed most, and the promise is not by class."
        return f"{few} The option --max-miss limits the misses of a class." if limits_error else ""
    subjects = {promise.subject for promise in guard.promises} - {""}
    # Where there is only one class, a limit on all foreground or all objects is a limit on that class.
    is_limited = worst.result.name in subjects or (bool(subjects) and not guard_words.has_several_classes(findings))
    is_notable = worst.result.missed >= _NOTABLE_MISS
    if (result := screening_result(findings)) and worst.result.name == result.name:
        # The benefit of a guard with costs or a prevalence gives this figure, but only costs weigh it.
        is_limited |= result.terms.adapts_guard and not limits_error and (bool(result.terms.costs) or not is_notable)
        is_notable = True  # it is the class that the user looks for
    elif with_costs(findings) and len(findings.classes) == 2:
        is_limited |= not limits_error  # these misses are the false alarms, which the costs weigh
    if is_limited or not (limits_error or (worst.stands_out and is_notable)):
        return ""
    limit = limit_on_misses(findings, worst.result)
    which = "its worst class" if worst.stands_out else "the class that does worst, perhaps by chance"
    missed = guard_words.misses(findings, worst.result)
    missed = f"In {which}, {missed}" if guard_words.has_several_classes(findings) else capital(missed)
    if (change := limit.change) is None:
        if limit.lost >= _NOTABLE_MISS:
            return f"{missed}. The option --max-miss could not limit that here: {_lost(findings, limit.lost)}."
        return f"{missed}. The option --max-miss limits that, but it would probably need more labelled images."
    where = "the command that you ran" if findings.command else "the call"
    add = f"add {change.spelt_for(findings)} to {where}"
    if change.level < worst.result.missed:
        return f"{missed}. If that is too many, {add}."
    return f"{missed}. For a promise on that, {add}; a lower limit would need more images of it."


def _predict_prompt(findings: Findings, folder: Path | None) -> str:
    if folder is None:
        given = "new images" if takes_images(findings) else "your model's outputs for new images"
        return f"Call the guard on {given}, or save the run for the command surefoot predict:"
    new = "a folder of new images in place of IMAGES"
    if not takes_images(findings):
        new = "your model's saved outputs for new images in place of OUTPUTS"
    run = f"this run's folder in place of {ANY_RUN}, and " if folder == ANY_RUN else ""
    return f"Type this, with {run}{new}:"
