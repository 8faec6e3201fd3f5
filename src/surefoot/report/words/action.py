"""The one thing to do next, in words, with the command to type."""

from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.engine.findings import Findings
from surefoot.guard.info import GuardInfo
from surefoot.report.assessment.action import Action, limit_on_misses
from surefoot.report.assessment.commands import ANY_RUN, predict_command, repeat_command, takes_images
from surefoot.report.assessment.summary import Assessment
from surefoot.report.words import guard as guard_words
from surefoot.report.words.fitness import loading_checks
from surefoot.report.words.promises import promise_point
from surefoot.report.words.wording import Point, percent, quoted, sentences

_WHAT_IT_IS = "This run has made a guard: a filter that accepts sure answers, and hands the rest to a person to check."
_NOTABLE_MISS = 0.1  # of a class


@dataclass(frozen=True)
class Step:
    brief: str  # the headline's last sentence
    point: Point  # what to do, and why
    facts: tuple[Point, ...]  # what the guard buys, costs and promises
    prompt: str  # leads up to the command
    command: str  # may be empty, for a run that was made from Python

    def __str__(self) -> str:
        lines = [str(self.point), *(f"  {fact}".replace("\n", "\n  ") for fact in self.facts), f"  {self.prompt}"]
        return "\n".join(lines + ([f"    {self.command}"] if self.command else []))


def next_step(findings: Findings, assessment: Assessment, action: Action, folder: Path | None) -> Step:
    brief, lead, text, prompt = _instruction(findings, assessment, action)
    items: tuple[str, ...] = ()
    if action.kind == "check_loading":
        text, items = loading_checks(findings, assessment.fitness)
    point = Point("What to do", text, items, "good" if action.kind == "use_guard" else "bad", lead)
    facts = tuple(_facts(findings, assessment, action, findings.guard)) if findings.guard else ()
    if action.kind == "use_guard":
        return Step(brief, point, facts, _predict_prompt(findings, folder), predict_command(findings, folder))
    if command := repeat_command(findings, action.change):
        prompt += ":" if findings.command else ". Add this argument:"
    return Step(brief, point, facts, prompt if command else f"{prompt}.", command)


def _instruction(findings: Findings, assessment: Assessment, action: Action) -> tuple[str, str, str, str]:
    """The headline's sentence, the instruction, its reason, and the words before the command that repeats the run."""
    names = [result.name for result in action.classes]
    match action.kind:
        case "check_loading":
            lead = "Do not deploy it. Check how it was loaded."
            return "Check how it was loaded before anything else.", lead, "", "When that is mended, repeat this run"
        case "retrain":
            which = quoted(names, 3) if 0 < len(names) <= 3 else "the classes that it misses"
            lead = f"Do not deploy this model. Retrain it with more examples of {which}, or more weight on them."
            prompt = "After retraining, repeat this run" + _asking(action)
            return "Do not deploy it: retrain it first.", lead, _no_remedy(findings, assessment, action), prompt
        case "limit_misses":
            lead = f"Do not deploy it yet. Repeat this run with a limit on missing {quoted(names)}."
            text = sentences(
                _WHAT_IT_IS,
                f"Even so, {guard_words.misses(findings, action.classes[0])}, which the overall error does not show.",
                "The option --max-miss makes the guard catch more of them, at the price of more work for that person.",
            )
            return (
                f"Put a limit on misses of {quoted(names)} before you deploy it.",
                lead,
                text,
                f"Repeat this run{_asking(action)}",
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
            lead = f"Improve the model before you deploy it: a guard {reason}."
            return "Improve it before you deploy it.", lead, _WHAT_IT_IS, "With a better model, repeat this run"
        case "use_guard":
            brief = "Use it with the guard described below."
            limited = [promise.subject for promise in findings.guard.promises] if findings.guard else []
            if any(result.name not in limited for result in assessment.fitness.never_found):
                brief = "For its other classes, use it with the guard described below."
            elif assessment.fitness.state != "no_fault_found":
                brief = "Use it only with the guard described below."
            return brief, "Use your model with the guard.", _WHAT_IT_IS, ""


def _asking(action: Action) -> str:
    """What the --max-miss in the command means."""
    if action.change is None:
        return ""
    asked = f", asking that at most {percent(action.change.level)} of “{action.classes[0].name}” be missed"
    return asked + (" (a lower limit would need more test images of it)" if action.change.level > 0.1 else "")


def _no_remedy(findings: Findings, assessment: Assessment, action: Action) -> str:
    """Why the guard does not make up for a class that is never found."""
    missed = assessment.most_missed
    if (
        missed is None
        or missed.result.name not in [result.name for result in action.classes]
        or not missed.result.missed
    ):
        return _WHAT_IT_IS if findings.guard else ""
    said = guard_words.misses(findings, missed.result)
    return f"{_WHAT_IT_IS} It does not mend this fault: {said}."


def _facts(findings: Findings, assessment: Assessment, action: Action, guard: GuardInfo) -> list[Point]:
    promises = [promise_point(findings, guard, promise) for promise in guard.promises]
    if (thresholds := assessment.thresholds) is None or (assessment.fitness.is_useless and action.kind != "use_guard"):
        return promises
    facts = [
        Point("The guard buys", guard_words.buys(findings, guard, thresholds)),
        Point("The guard costs", guard_words.costs(findings, guard, thresholds)),
    ]
    if thresholds.whole_images and (pixels := guard_words.by_pixel(findings, guard)):
        facts.append(Point(f"For single {guard.units}", pixels))
    if thresholds.whole_images:
        promises = [replace(point, label=f"{point.label}, for {guard.units}") for point in promises]
    facts += promises
    if action.kind not in ("retrain", "limit_misses") and (missed := _misses(findings, assessment, guard)):
        facts.append(Point("Still missed", missed))
    return facts


def _misses(findings: Findings, assessment: Assessment, guard: GuardInfo) -> str:
    """The class that is missed most. It always stands beside a promise on the error, which says nothing of classes."""
    limits_error = any(not promise.subject for promise in guard.promises)
    if (worst := assessment.most_missed) is None:
        few = "There are too few images of each class to tell which is missed most, and the promise is not by class."
        return f"{few} The option --max-miss limits the misses of a class." if limits_error else ""
    subjects = {promise.subject for promise in guard.promises} - {""}
    is_only_class = len(findings.classes) - (findings.profile.background is not None) == 1  # so any limit is on it
    is_watched = worst.result.name in subjects or (is_only_class and bool(subjects))
    if is_watched or not (limits_error or (worst.stands_out and worst.result.missed >= _NOTABLE_MISS)):
        return ""
    change = limit_on_misses(findings, worst.result).spelt_for(findings)
    which = "its worst class" if worst.stands_out else "the class that does worst, perhaps by chance"
    missed = guard_words.misses(findings, worst.result)
    return f"In {which}, {missed}. If that is too many, repeat this run with {change}."


def _predict_prompt(findings: Findings, folder: Path | None) -> str:
    if folder is None:
        given = "new images" if takes_images(findings) else "your model's outputs for new images"
        return f"Call the guard on {given}, or save the run for the command surefoot predict:"
    new = "a folder of new images in place of IMAGES"
    if not takes_images(findings):
        new = "your model's saved outputs for new images in place of OUTPUTS"
    run = f"this run's folder in place of {ANY_RUN}, and " if folder == ANY_RUN else ""
    return f"Type this, with {run}{new}:"
