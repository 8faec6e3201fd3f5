"""The advice in words: which method to use, what it buys and what it costs."""

from collections.abc import Iterable
from dataclasses import replace

from surefoot.core.tally import Estimate
from surefoot.engine.findings import Choice, Findings
from surefoot.report.comparisons import best_on_test, change, measurable, recommended
from surefoot.report.glossary import Metric, metric
from surefoot.report.words.wording import Point, Tone, counted, listed


def advice_clause(findings: Findings) -> str:
    """For the headline; empty where there was nothing to choose from."""
    first, *dearer = recommended(findings)
    if any(_contradicted(findings, method) for method in (first, *dearer)):
        return "the validation and test images disagree on a remedy"
    if first != findings.baseline:
        return f"use {first}" + (f", or {dearer[0]} if cost is no object" if dearer else "")
    if dearer:
        return f"keep it as it is, or use {dearer[0]} if cost is no object"
    if len(findings.methods) == 1:
        return ""
    if findings.advice.basis == "validation":
        return f"no method tried is measurably better on {_basis(findings)}"
    return f"no method tried is {'clearly' if best_on_test(findings, any_cost=True) else 'measurably'} better"


def advice_points(findings: Findings) -> list[Point]:
    one_pass, any_cost = findings.advice.one_pass, findings.advice.any_cost
    if len(findings.methods) == 1:
        return [Point("Remedy", f"Only {any_cost.method} was evaluated, so there is nothing to compare it with.")]
    if one_pass is None or all(method.passes == 1 for method in findings.methods):
        return [_point(findings, "Remedy", any_cost)]
    if one_pass.method == any_cost.method:
        point = _point(findings, "Remedy", one_pass)
        same = f"No costlier method has a measurably lower {_criterion(findings)}."
        return [replace(point, evidence=(*point.evidence, same))]
    return [
        _point(findings, "In one pass", one_pass, any_cost=False),
        _point(findings, "At any cost", any_cost, cheaper=one_pass.method),
    ]


def _contradicted(findings: Findings, method: str) -> bool:
    loss = change(findings, findings.profile.ranked_by, method)
    return findings.advice.basis == "validation" and measurable(loss) and loss.value > 0


def _basis(findings: Findings) -> str:
    """The images that the advice rests on. The test images' number stands at the top of the report."""
    if findings.advice.basis == "validation":
        return f"the {counted(findings.images['validation'], 'validation image')}"
    return "the unreserved test images" if findings.guard and findings.guard.reserved else "the test images"


def _criterion(findings: Findings) -> str:
    profile = findings.profile
    proviso = f", short of giving up {metric(profile.quality).phrase}" if profile.selective else ""
    return f"{metric(profile.ranked_by).phrase} on {_basis(findings)}{proviso}"


def _point(findings: Findings, label: str, choice: Choice, any_cost: bool = True, cheaper: str | None = None) -> Point:
    baseline, profile = findings.baseline, findings.profile
    tie = f"There is no measurable difference from the best, {choice.best}, in {_criterion(findings)}."
    tie = "" if choice.best == choice.method else tie
    if choice.method == baseline:
        unbeaten = f"No method within this budget has a lower {_criterion(findings)}."
        text = f"{tie or unbeaten} {_gain_on_test(findings, any_cost)}".rstrip()
        return Point(label, text, lead=f"Keep {baseline}.")
    comparisons = [_against(findings, choice.method, baseline, (profile.ranked_by, "ece", profile.quality, "auroc"))]
    if cheaper and cheaper != baseline:
        comparisons.append(_against(findings, choice.method, cheaper, (profile.ranked_by,)))
    if _contradicted(findings, choice.method):
        text = (
            f"The validation images favour {choice.method}, but the test images do not. Are they too few, or unalike?"
        )
        return Point(label, text, tuple(filter(None, comparisons)), "bad", lead="No safe advice.")
    ranked = change(findings, profile.ranked_by, choice.method)
    tone: Tone = "good" if measurable(ranked) and ranked.value < 0 else "plain"
    text = f"{_buys(findings, choice.method)} {_costs(findings, choice.method)}".lstrip()
    return Point(label, text, (), tone, f"Use {choice.method}.", tuple(filter(None, (*comparisons, tie))))


def _gain_on_test(findings: Findings, any_cost: bool) -> str:
    """Why the advice is to keep the baseline, where the paired column shows a gain."""
    if (method := best_on_test(findings, any_cost)) is None:
        return ""
    row = metric(findings.profile.ranked_by)
    gain = f"{method} {_effect(row, change(findings, row.name, method))}"
    if findings.advice.basis == "validation":
        return f"On the test images, which the advice leaves aside, {gain}: more validation images may bear that out."
    return f"Taken alone on all test images, {gain}. The advice is more cautious: it compares all pairs at once."


def _buys(findings: Findings, method: str) -> str:
    """Its measurable effects, good and bad, in the metrics that are easiest to picture."""
    profile = findings.profile
    names = [name for name in (profile.quality, "ece", *profile.brief) if measurable(change(findings, name, method))]
    if not names and measurable(change(findings, profile.ranked_by, method)):
        names = [profile.ranked_by]
    moves = [
        f"{row.phrase} from {row.show(findings.estimate(row.name).value)} "
        f"to {row.show(findings.estimate(row.name, method).value)}"
        for row in map(metric, names)
    ]
    return f"It takes {listed(moves)}." if moves else ""


def _against(findings: Findings, method: str, other: str, names: Iterable[str]) -> str:
    """What the method buys, and loses, in those of the metrics that both have."""
    changes = {metric(name): found for name in names if (found := change(findings, name, method, other)).defined}
    effects = listed([_effect(row, found) for row, found in changes.items() if measurable(found)])
    level = listed([row.phrase for row, found in changes.items() if not measurable(found)], "or")
    if effects:
        return f"Against {other} it {effects}" + (f", with no measurable difference in {level}." if level else ".")
    return level and f"Against {other} it shows no measurable difference in {level} on the test images."


def _effect(row: Metric, difference: Estimate) -> str:
    verb = "worsens" if row.gain(difference.value) < 0 else "cuts" if difference.value < 0 else "raises"
    return f"{verb} {row.phrase} by {row.change(difference)}"


def _costs(findings: Findings, name: str) -> str:
    baseline = findings.methods[0]
    method = next(method for method in findings.methods if method.name == name)
    costs = [counted(method.trainings, "more training run")] if method.trainings else []
    if method.passes > baseline.passes:
        timed = f" ({method.seconds / baseline.seconds:.1f}× the time)" if method.seconds and baseline.seconds else ""
        costs.append(f"{counted(method.passes, 'pass')} an image{timed}")
    return f"It costs {listed(costs)}." if costs else "It costs no extra pass or training."
