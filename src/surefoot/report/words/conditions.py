"""A promise beyond the clean images, in words: under the conditions of --promise-on, and where none was asked for."""

from itertools import groupby

from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.guard.info import GUARD, GuardInfo, Promise, PromiseCondition
from surefoot.report.glossary import SHARE
from surefoot.report.words.robustness import is_graded
from surefoot.report.words.wording import listed, sentences


def measured_at(condition: PromiseCondition) -> Condition | None:
    """Where the run measured the guard under this condition. A slice has no evaluation of its own."""
    if condition.kind == "unknown set":
        return Condition(condition.name)
    return None if condition.kind == "slice" else Condition(shift=condition.name, strength=condition.strength or 1)


def measured_under(findings: Findings, promise: Promise, condition: PromiseCondition) -> Estimate:
    """The figure that the promise is about, from images that did not certify it. It is NaN for a slice."""
    if (where := measured_at(condition)) is None:
        return Estimate(float("nan"))
    mixed = "mixed_image_error" if promise.wrong_images else "mixed_error"
    return findings.estimate(mixed if condition.kind == "unknown set" else promise.metric, GUARD, where)


def condition_costs(guard: GuardInfo, promise: Promise) -> str:
    """Say how many more of the clean answers go to a person because of each set, shift or column."""
    costs = {name: max(each.cost for each in own) for name, own in groupby(promise.met, lambda each: each.name)}
    if not costs or (promise.subject and guard.dense and not any(costs.values())):  # the cost is in false alarms
        return ""
    units = guard.units if guard.dense and not promise.wrong_images else "images"
    shares = listed([f"{cost:.0%} for “{name}”" for name, cost in costs.items()])
    alone = ", each taken alone" if len(costs) > 1 else ""
    return f"The price is a further share of ordinary {units} that a person has to check: about {shares}{alone}."


def unmet_conditions(findings: Findings, promise: Promise) -> str:
    """Name the conditions that could not be had, with the figure at the mildest of each kind."""
    said = []
    for _, group in groupby(promise.unmet, lambda each: (each.kind, each.name)):
        first, *others = conditions = list(group)
        figure, where = measured_under(findings, promise, first), promise.in_words(conditions)
        at = f" at {first.strength:g}" if others else ""
        seen = (
            f", where {SHARE.quote(figure)} is {'missed' if promise.subject else 'wrong'}{at}" if figure.defined else ""
        )
        said.append(f"It cannot be promised {where}{seen}.")
    if near := [each for each in promise.unmet if each.within_reach]:
        where = "for that" if len(near) == len(promise.unmet) else promise.in_words(near)
        said.append(f"More images may be enough {where}.")
    return sentences(*said)


def not_covered(findings: Findings, promise: Promise) -> str:
    """Give the promise's figure on the run's unknown and really shifted sets, where it was not asked to hold."""
    sets = [PromiseCondition("shifted set", sweep.shift) for sweep in findings.sweeps if not is_graded(sweep)]
    if not promise.subject:
        sets += [PromiseCondition("unknown set", name, strength=findings.terms.ood_share) for name in findings.ood]
    asked = set(map(measured_at, promise.conditions))
    figures = [
        f"{SHARE.show(figure.value)} {promise.in_words([each])}"
        for each in sets
        if measured_at(each) not in asked and (figure := measured_under(findings, promise, each)).defined
    ]
    if not figures:
        return ""
    what = "the misses are" if promise.subject else "the error is"
    return f"It does not cover other images: {what} {listed(figures)}. The option --promise-on asks for that too."
