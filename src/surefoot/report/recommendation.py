"""The advice in words: which method to use, what it buys and what it costs."""

import math

from surefoot.core.tally import Estimate
from surefoot.engine.findings import Choice, Findings
from surefoot.metrics.paired import difference
from surefoot.report.glossary import metric
from surefoot.report.wording import Point, counted, listed, measurable


def recommended(findings: Findings) -> list[str]:
    """The method for one pass, then the one for any cost if that is another."""
    choices = (findings.advice.one_pass, findings.advice.any_cost)
    return list(dict.fromkeys(choice.method for choice in choices if choice))


def change(findings: Findings, name: str, method: str, against: str | None = None) -> Estimate:
    """The paired difference on the clean test set; from the baseline, unless another method is named."""
    return difference(findings.estimate(name, method), findings.estimate(name, against), findings.resampling)


def advice_clause(findings: Findings) -> str:
    """For the headline; empty where there was nothing to choose from."""
    if len(findings.methods) == 1:
        return ""
    first, *dearer = recommended(findings)
    if not dearer:
        return "keep it as it is" if first == findings.methods[0].name else f"use {first}"
    on_a_budget = "keep it as it is" if first == findings.methods[0].name else f"use {first}"
    return f"{on_a_budget} for one pass, or use {dearer[0]} at any cost"


def advice_points(findings: Findings) -> list[Point]:
    one_pass, any_cost = findings.advice.one_pass, findings.advice.any_cost
    if len(findings.methods) == 1:
        return [Point("Method", f"Only {any_cost.method} was evaluated, so there is no remedy to compare it with.")]
    if one_pass is None or all(method.passes == 1 for method in findings.methods):
        return [_point(findings, "Method", any_cost)]
    if one_pass.method == any_cost.method:
        same = f"The same. No costlier method has a measurably lower {_criterion(findings)}."
        return [_point(findings, "In one pass", one_pass), Point("At any cost", same)]
    return [_point(findings, "In one pass", one_pass), _point(findings, "At any cost", any_cost, one_pass.method)]


def _criterion(findings: Findings) -> str:
    return f"{metric(findings.profile.ranked_by).phrase} on the {findings.advice.basis} images"


def _point(findings: Findings, label: str, choice: Choice, cheaper: str | None = None) -> Point:
    baseline, criterion = findings.methods[0].name, _criterion(findings)
    if choice.method == baseline:
        if choice.best == baseline:
            return Point(label, f"Keep {baseline}. It has the lowest {criterion}.")
        return Point(label, f"Keep {baseline}. It shows no measurable difference from {choice.best} in {criterion}.")
    sentences = [f"Use {choice.method}.", *_buys(findings, choice.method)]
    if cheaper not in (None, baseline):
        name = findings.profile.ranked_by
        effect = _effect(name, change(findings, name, choice.method, cheaper))
        nothing = f"shows no measurable difference in {metric(name).phrase} on the test images"
        sentences.append(f"Against {cheaper} it {effect or nothing}.")
    if choice.best != choice.method:
        sentences.append(f"{choice.best} is not measurably better in {criterion}.")
    change_in_rank = change(findings, findings.profile.ranked_by, choice.method)
    gains = measurable(change_in_rank) and change_in_rank.value < 0
    return Point(label, " ".join([*sentences, _costs(findings, choice.method)]), tone="good" if gains else "plain")


def _effect(name: str, difference: Estimate) -> str:
    row = metric(name)
    if not measurable(difference):
        return ""
    verb = "worsens" if row.gain(difference.value) < 0 else "cuts" if difference.value < 0 else "raises"
    return f"{verb} {row.phrase} by {row.change(difference)}"


def _buys(findings: Findings, method: str) -> list[str]:
    names = dict.fromkeys((findings.profile.ranked_by, "ece", findings.profile.quality, "auroc"))
    changes = {name: found for name in names if not math.isnan((found := change(findings, name, method)).value)}
    effects = [effect for name, found in changes.items() if (effect := _effect(name, found))]
    level = listed([metric(name).phrase for name, found in changes.items() if not measurable(found)], "or")
    against = f"Against {findings.methods[0].name}"
    if not effects:
        return [f"{against} it shows no measurable difference in {level} on the test images."] if level else []
    return [f"{against} it {listed(effects)}" + (f", with no measurable difference in {level}." if level else ".")]


def _costs(findings: Findings, name: str) -> str:
    baseline, method = findings.methods[0], next(method for method in findings.methods if method.name == name)
    costs = [counted(method.trainings, "more training run")] if method.trainings else []
    if method.passes > baseline.passes:
        timed = f" ({method.seconds / baseline.seconds:.1f}× the time)" if method.seconds and baseline.seconds else ""
        costs.append(f"{counted(method.passes, 'pass')} an image{timed}")
    return f"It costs {listed(costs)}." if costs else "It costs no extra pass or training."
