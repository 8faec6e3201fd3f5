"""How a run's methods stand against each other, for the words, the page and the terminal alike."""

import math

import torch

from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.metrics.paired import difference


def measurable(difference: Estimate) -> bool:
    """Whether its interval leaves out 0. Differences that small are float32's rounding, however steady they are."""
    return (difference.low > 0 or difference.high < 0) and abs(difference.value) > 1e-6


def recommended(findings: Findings) -> list[str]:
    """The method for one pass, then the one for any cost if that is another."""
    choices = (findings.advice.one_pass, findings.advice.any_cost)
    return list(dict.fromkeys(choice.method for choice in choices if choice))


def change(findings: Findings, name: str, method: str, against: str | None = None) -> Estimate:
    """The paired difference on the clean test set; from the baseline, unless another method is named."""
    return difference(findings.estimate(name, method), findings.estimate(name, against), findings.resampling)


def is_contradicted(findings: Findings, method: str) -> bool:
    """Whether a method that the validation images favour is measurably worse than the baseline on the test images."""
    loss = change(findings, findings.profile.ranked_by, method)
    return findings.advice.basis == "validation" and measurable(loss) and loss.value > 0


def best_on_test(findings: Findings, any_cost: bool) -> str | None:
    """Of the methods that measurably beat the baseline when each is taken alone, as the paired column has them."""
    profile, losses = findings.profile, {}
    for method in (each for each in findings.methods if any_cost or each.passes == 1):
        loss, quality = (change(findings, name, method.name) for name in (profile.ranked_by, profile.quality))
        gives_up_quality = profile.selective and quality.high < 0
        if measurable(loss) and loss.value < 0 and not gives_up_quality:
            losses[method.name] = loss.value
    return min(losses, key=losses.__getitem__, default=None)


def mean_over(estimates: list[Estimate]) -> Estimate:
    """Without an interval, but with the draws that a paired difference needs."""
    draws = [estimate.draws for estimate in estimates if estimate.draws is not None]
    value = sum(estimate.value for estimate in estimates) / len(estimates) if estimates else math.nan
    return Estimate(value, draws=torch.stack(draws).mean(0) if estimates and len(draws) == len(estimates) else None)


def mean_over_unknowns(findings: Findings, metric: str, method: str) -> Estimate:
    return mean_over([findings.estimate(metric, method, Condition(name)) for name in findings.ood])


def by_ood_auroc(findings: Findings, any_cost: bool = False) -> dict[str, Estimate]:
    """The one-pass methods, or all, with their `ood_auroc`: the highest first."""
    names = [method.name for method in findings.methods if any_cost or method.passes == 1]
    found = {name: mean_over_unknowns(findings, "ood_auroc", name) for name in names}
    return dict(sorted(((name, each) for name, each in found.items() if each.defined), key=lambda pair: -pair[1].value))
