"""What the verdict says of inputs that the model never learned."""

from surefoot.core.exhibits import plain_name
from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.metrics.intervals import combined
from surefoot.metrics.paired import difference, measurably_higher
from surefoot.report import variants
from surefoot.report.comparisons import by_ood_auroc, mean_over_unknowns, measurable
from surefoot.report.glossary import SHARE
from surefoot.report.words.wording import Point, Tone, capital, percent, plain, sentences

_SKILLS: tuple[tuple[float, str, Tone], ...] = (
    (0.95, "drops clearly", "good"),
    (0.8, "drops only in part", "plain"),
    (0, "drops too little", "bad"),
)
_ALIKE = 0.1  # two rates are called the same only if the interval of their difference stays within this
_auroc = plain("ood_auroc")


def on_unknowns(findings: Findings) -> list[Point]:
    """For each unknown set, whether the model's confidence falls on it."""
    found = []
    for name in findings.ood:
        if not (auroc := findings.estimate("ood_auroc", condition=Condition(name))).defined:
            continue
        skill, tone = _skill(auroc)
        text = skill.format(f"the set “{name}”")
        if (flagged := findings.estimate("flagged_ood", condition=Condition(name))).defined:
            sure = f"at least {percent(findings.terms.threshold)} sure"
            text += f": it is {sure} of {SHARE.show(1 - flagged.value)} of those {findings.profile.units}"
        score = f"On “{name}”, its {_auroc.phrase} is {_auroc.quote(auroc)}, where 0.5 is chance and 1 is perfect."
        found.append(
            Point(name, f"{text}.", tone=tone, evidence=tuple(filter(None, (score, flagging(findings, name)))))
        )
    return found


def _skill(auroc: Estimate) -> tuple[str, Tone]:
    if auroc.high < 0.5:
        return "It is surer of {} than of familiar images", "bad"
    if not auroc.low > 0.5:
        return "Its confidence does not measurably drop on {}", "bad"
    how, tone = next((how, tone) for least, how, tone in _SKILLS if auroc.value >= least)
    return f"Its confidence {how} on {{}}", tone


def flagging(findings: Findings, name: str, method: str | None = None) -> str:
    """Whether wrong and unknown inputs are flagged at the same rate."""
    wrong = findings.estimate("flagged_wrong", method)
    unknown = findings.estimate("flagged_ood", method, Condition(name))
    if not unknown.defined:
        return ""
    opening = f"A threshold of {findings.terms.threshold:g} flags {SHARE.show(unknown.value)} of the unknowns"
    if not wrong.defined:
        return f"{opening}."
    gap = combined([(1, unknown), (-1, wrong)])
    if measurable(gap):
        judged = f"not the same rate, but {'higher' if gap.value > 0 else 'lower'} by {SHARE.change(gap)}"
    elif not gap.low < gap.high:
        judged = "too few to compare the rates"
    else:
        span = f"the gap is between {gap.low * 100:+z.1f} and {gap.high * 100:+z.1f} points".replace("-", "−")
        is_narrow = max(-gap.low, gap.high) <= _ALIKE
        judged = f"about the same rate ({span})" if is_narrow else f"too few to tell the rates apart ({span})"
    return f"{opening} and {SHARE.show(wrong.value)} of the mistakes: {judged}."


def best_for_unknowns(findings: Findings) -> Point | None:
    """Intervals that hold for all pairs at once keep the luck of the best of many from passing for a gain."""
    ranked, baseline, label = by_ood_auroc(findings), findings.baseline, "For unknown inputs"
    if len(ranked) < 2 or baseline not in ranked:
        return None
    names, higher = list(ranked), measurably_higher(list(ranked.values()), findings.resampling)
    best, costlier = names[0], _costlier_catcher(findings, names[0])
    score = f"{'mean ' if len(findings.ood) > 1 else ''}{_auroc.phrase}"
    top, usual = (_auroc.show(ranked[name].value) for name in (best, baseline))
    if not higher[0, names.index(baseline)]:
        text = (
            f"No one-pass method catches them measurably better than {plain_name(baseline)}, whose {score} is {usual}."
        )
        return Point(
            label, sentences(text, costlier), evidence=(f"The highest in one pass is {top}, of {plain_name(best)}.",)
        )
    gain = _auroc.change(difference(ranked[best], ranked[baseline], findings.resampling))
    text = f"{'in one pass, ' if costlier else ''}{plain_name(best)} catches them best: its {score} is {top} out of 1"
    text = sentences(f"{capital(text)}, against {usual} for {plain_name(baseline)}.", costlier)
    evidence = [f"That is higher by {gain}."]
    gate = next((name for name in names if variants.is_gated(name)), best)
    if gate != best:
        close = "" if higher[0, names.index(gate)] else ", not measurably less"
        reached = f"{_auroc.show(ranked[gate].value)}{close}"
        evidence.append(f"{capital(plain_name(gate))}, which also catches mistakes, reaches {reached}.")
    kept = {name: mean_over_unknowns(findings, "rar_at_rer", name) for name in dict.fromkeys([best, gate, baseline])}
    if all(each.defined for each in kept.values()):
        shares = ", ".join(f"{SHARE.show(each.value)} for {plain_name(name)}" for name, each in kept.items())
        held = f"With errors held to {percent(findings.terms.max_rer)} of a mix of familiar and unknown inputs"
        evidence.append(f"{held}, the share answered rightly is {shares}.")
    return Point(label, text, evidence=tuple(evidence))


def _costlier_catcher(findings: Findings, one_pass: str) -> str:
    """Empty unless a method of several passes has a higher figure than the best of one pass."""
    ranked = by_ood_auroc(findings, any_cost=True)
    names = list(ranked)
    if not ranked[names[0]].value > ranked[one_pass].value:
        return ""
    higher = measurably_higher(list(ranked.values()), findings.resampling)
    close = "" if higher[0, names.index(one_pass)] else ", not measurably more"
    return f"At any cost, {plain_name(names[0])} reaches {_auroc.show(ranked[names[0]].value)}{close}."
