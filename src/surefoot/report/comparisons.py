"""Compares the methods of a run, and decides which of them deserve room in the verdict, the page and the terminal."""

import math

import torch

from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.metrics.paired import difference
from surefoot.ood.gate import Gate
from surefoot.ood.registry import SCORES

_FEW = 2  # Up to this many rescored methods are all shown.


def measurable(difference: Estimate) -> bool:
    """Whether a difference's interval leaves out 0. One under 1e-6 is float32's rounding, however steady it is."""
    return (difference.low > 0 or difference.high < 0) and abs(difference.value) > 1e-6


def recommended(findings: Findings) -> list[str]:
    """Name the method that is recommended for one pass, and then the one for any cost if that is another."""
    choices = (findings.advice.one_pass, findings.advice.any_cost)
    return list(dict.fromkeys(choice.method for choice in choices if choice))


def change(findings: Findings, name: str, method: str, against: str | None = None) -> Estimate:
    """Give a method's paired difference on the clean test set from `against`, which defaults to the baseline."""
    return difference(findings.estimate(name, method), findings.estimate(name, against), findings.resampling)


def is_contradicted(findings: Findings, method: str) -> bool:
    """Whether a method that the validation images favour is measurably worse than the baseline on the test images."""
    loss = change(findings, findings.profile.ranked_by, method)
    return findings.advice.basis == "validation" and measurable(loss) and loss.value > 0


def best_on_test(findings: Findings, any_cost: bool) -> str | None:
    """Name the best of the methods that measurably beat the baseline on the test set, each compared alone."""
    profile, losses = findings.profile, {}
    for method in (each for each in findings.methods if any_cost or each.passes == 1):
        loss, quality = (change(findings, name, method.name) for name in (profile.ranked_by, profile.quality))
        gives_up_quality = profile.selective and quality.high < 0
        if measurable(loss) and loss.value < 0 and not gives_up_quality:
            losses[method.name] = loss.value
    return min(losses, key=losses.__getitem__, default=None)


def mean_over(estimates: list[Estimate]) -> Estimate:
    """Average estimates. The mean has no interval, but it has the resampled values that a paired difference needs."""
    draws = [estimate.draws for estimate in estimates if estimate.draws is not None]
    value = sum(estimate.value for estimate in estimates) / len(estimates) if estimates else math.nan
    return Estimate(value, draws=torch.stack(draws).mean(0) if estimates and len(draws) == len(estimates) else None)


def mean_over_unknowns(findings: Findings, metric: str, method: str) -> Estimate:
    return mean_over([findings.estimate(metric, method, Condition(name)) for name in findings.ood])


def by_ood_auroc(findings: Findings, any_cost: bool = False) -> dict[str, Estimate]:
    """Give the `ood_auroc` of the one-pass methods, or with `any_cost` of all methods, starting with the highest."""
    names = [method.name for method in findings.methods if any_cost or method.passes == 1]
    found = {name: mean_over_unknowns(findings, "ood_auroc", name) for name in names}
    return dict(sorted(((name, each) for name, each in found.items() if each.defined), key=lambda pair: -pair[1].value))


def rescored(findings: Findings) -> dict[str, str]:
    """Find the methods that differ from another only in their score. Each maps to the name of that other."""
    names, found = [method.name for method in findings.methods], {}
    kept = {findings.baseline, *recommended(findings)}
    first = {name: name for name in names}  # For each name without its score, the first method that has it.
    for name in names:
        stem, _, suffix = name.rpartition("+")
        if suffix in SCORES and SCORES[suffix]().sets_confidence:
            continue
        if ends_in_score(findings, name) and first.setdefault(stem, name) != name and name not in kept:
            found[name] = first[stem]
    return found


def ends_in_score(findings: Findings, name: str) -> bool:
    """Whether a method's last suffix is a score. A run opens without its plug-ins, so the registry may not know it."""
    suffix = name.rpartition("+")[2]
    described = [method.description for method in findings.methods]
    described += [findings.guard.description] if findings.guard else []
    return suffix in SCORES or any(text.endswith(f"ranked by {suffix}") for text in described)


def is_gated(method: str) -> bool:
    return method.endswith(f"+{Gate.name}")


def sidelined(findings: Findings) -> set[str]:
    """Name the rescored methods that are hidden at first. Gates stay in view, and so does the best of the scores."""
    variants = rescored(findings)
    if len(variants) <= _FEW:
        return set()
    best_at_mistakes = max(variants, key=lambda name: findings.estimate("auroc", name).value)
    best = next(iter(by_ood_auroc(findings)), best_at_mistakes)
    return {name for name in variants if name != best and not is_gated(name)}
