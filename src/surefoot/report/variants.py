"""Which of a run's many methods deserve room: most may differ from another only in the score that orders answers."""

from surefoot.engine.findings import Findings
from surefoot.ood.gate import Gate
from surefoot.ood.registry import SCORES
from surefoot.report.comparisons import by_ood_auroc, recommended

_FEW = 2  # variants, which are then all shown


def rescored(findings: Findings) -> dict[str, str]:
    """Each method that gives the very probabilities of another, with that other."""
    names, found = [method.name for method in findings.methods], {}
    kept = {findings.baseline, *recommended(findings)}
    first = {name: name for name in names}  # by stem: the stem itself if it was run, or else its first score
    for name in names:
        stem = name.rpartition("+")[0]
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
    """The variants that wait to be asked for: all but gates and the best at unknowns, or at mistakes."""
    variants = rescored(findings)
    if len(variants) <= _FEW:
        return set()
    best_at_mistakes = max(variants, key=lambda name: findings.estimate("auroc", name).value)
    best = next(iter(by_ood_auroc(findings)), best_at_mistakes)
    return {name for name in variants if name != best and not is_gated(name)}
