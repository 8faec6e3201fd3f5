"""Which of a run's many methods deserve room: most may differ from another only in the score that orders answers."""

import math

import torch

from surefoot.core.tally import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.scores.gate import Gate

_FEW = 2  # variants, which are then all shown


def rescored(findings: Findings) -> dict[str, str]:
    """Each method that gives the very probabilities of another, with that other."""
    names, advice, found = [method.name for method in findings.methods], findings.advice, {}
    kept = {names[0], *(choice.method for choice in (advice.one_pass, advice.any_cost) if choice)}
    first = {name: name for name in names}
    for name in names:
        stem, _, suffix = name.rpartition("+")
        if suffix in SCORES and first.setdefault(stem, name) != name and name not in kept:
            found[name] = first[stem]
    return found


def is_gated(method: str) -> bool:
    return method.endswith(f"+{Gate.name}")


def mean_over(estimates: list[Estimate]) -> Estimate:
    """Without an interval, but with the draws that a paired difference needs."""
    draws = [estimate.draws for estimate in estimates if estimate.draws is not None]
    value = sum(estimate.value for estimate in estimates) / len(estimates) if estimates else math.nan
    return Estimate(value, draws=torch.stack(draws).mean(0) if estimates and len(draws) == len(estimates) else None)


def on_unknowns(findings: Findings, metric: str, method: str) -> Estimate:
    """The mean over the run's unknown sets."""
    return mean_over([findings.estimate(metric, method, Condition(name)) for name in findings.ood])


def by_ood_auroc(findings: Findings) -> dict[str, Estimate]:
    """The one-pass methods with their `ood_auroc`, the highest first."""
    found = {each.name: on_unknowns(findings, "ood_auroc", each.name) for each in findings.methods if each.passes == 1}
    return dict(sorted(((name, each) for name, each in found.items() if each.defined), key=lambda pair: -pair[1].value))


def sidelined(findings: Findings) -> set[str]:
    """The variants that wait to be asked for: all but gates and the best at unknowns, or at mistakes."""
    variants = rescored(findings)
    if len(variants) <= _FEW:
        return set()
    best = next(iter(by_ood_auroc(findings)), None) or max(
        variants, key=lambda name: findings.estimate("auroc", name).value
    )
    return {name for name in variants if name != best and not is_gated(name)}
