"""What the verdict says of inputs that the model never learned."""

from surefoot.core.tally import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.metrics.intervals import combined
from surefoot.metrics.paired import difference, measurably_higher
from surefoot.report import variants
from surefoot.report.comparisons import by_ood_auroc, mean_over_unknowns, measurable
from surefoot.report.glossary import SHARE, metric
from surefoot.report.words.wording import Point, Tone, percent

_SKILLS: tuple[tuple[float, str, Tone], ...] = (
    (0.95, "well", "good"),
    (0.8, "only in part", "plain"),
    (0, "poorly", "bad"),
)
_ALIKE = 0.1  # two rates are called the same only if the interval of their difference stays within this
_auroc = metric("ood_auroc")


def on_unknowns(findings: Findings) -> Point | None:
    lines, rates, tones = [], [], set()
    for name in findings.ood:
        if (auroc := findings.estimate("ood_auroc", condition=Condition(name))).defined:
            skill, tone = _skill(auroc)
            tones.add(tone)
            lines.append(f"{skill.format(name)} (AUROC {_auroc.show(auroc.value)}).")
            if rate := flagging(findings, name):
                rates.append(f"“{name}”: {rate}" if len(findings.ood) > 1 else rate)
    if not lines:
        return None
    overall: Tone = "bad" if "bad" in tones else "plain" if "plain" in tones else "good"
    if len(lines) == 1:
        return Point("Unfamiliar inputs", lines[0], tone=overall, evidence=tuple(rates))
    text = f"Tried on {len(lines)} sets that it never learned:"
    return Point("Unfamiliar inputs", text, tuple(lines), overall, evidence=tuple(rates))


def _skill(auroc: Estimate) -> tuple[str, Tone]:
    if auroc.high < 0.5:
        return "It is surer of “{}” than of familiar inputs", "bad"
    if not auroc.low > 0.5:
        return "Its confidence does not measurably tell “{}” from familiar inputs", "bad"
    how, tone = next((how, tone) for least, how, tone in _SKILLS if auroc.value >= least)
    return f"Its confidence tells “{{}}” from familiar inputs {how}", tone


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
    ranked, baseline, label = by_ood_auroc(findings), findings.baseline, "For unknowns"
    if len(ranked) < 2 or baseline not in ranked:
        return None
    names, higher = list(ranked), measurably_higher(list(ranked.values()), findings.resampling)
    best, mean = names[0], "mean " if len(findings.ood) > 1 else ""
    costlier = _costlier_catcher(findings, best)
    if not higher[0, names.index(baseline)]:
        top = f"The highest {mean}OoD AUROC in one pass is {_auroc.show(ranked[best].value)}, of {best}."
        text = f"No one-pass method catches them measurably better than {baseline}"
        text += f", whose {mean}OoD AUROC is {_auroc.show(ranked[baseline].value)}. {costlier}".rstrip()
        return Point(label, text, evidence=(top,))
    gain = _auroc.change(difference(ranked[best], ranked[baseline], findings.resampling))
    text = f"Its {mean}OoD AUROC is {_auroc.show(ranked[best].value)}. {costlier}".rstrip()
    evidence = [f"{best} is above {baseline} by {gain}."]
    gate = next((name for name in names if variants.is_gated(name)), best)
    if gate != best:
        close = "" if higher[0, names.index(gate)] else ", not measurably less"
        evidence.append(f"{gate}, which also heeds mistakes, reaches {_auroc.show(ranked[gate].value)}{close}.")
    kept = {name: mean_over_unknowns(findings, "rar_at_rer", name) for name in dict.fromkeys([best, gate, baseline])}
    if all(each.defined for each in kept.values()):
        shares = ", ".join(f"{name} {SHARE.show(each.value)}" for name, each in kept.items())
        held = f"with errors held to {percent(findings.terms.max_rer)} of the mix"
        evidence.append(f"Inputs answered rightly, {held}: {shares}.")
    lead = f"In one pass, {best} catches them best." if costlier else f"{best} catches them best."
    return Point(label, text, tone="good", lead=lead, evidence=tuple(evidence))


def _costlier_catcher(findings: Findings, one_pass: str) -> str:
    """Empty unless a method of several passes has a higher figure than the best of one pass."""
    ranked = by_ood_auroc(findings, any_cost=True)
    names = list(ranked)
    if not ranked[names[0]].value > ranked[one_pass].value:
        return ""
    higher = measurably_higher(list(ranked.values()), findings.resampling)
    close = "" if higher[0, names.index(one_pass)] else ", not measurably more"
    return f"At any cost, {names[0]} reaches {_auroc.show(ranked[names[0]].value)}{close}."
