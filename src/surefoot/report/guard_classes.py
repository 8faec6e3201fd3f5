"""How the guard did on each class, for the page and for guard_classes.csv."""

import torch

from surefoot.core.exhibits import Table, cell
from surefoot.engine.findings import CLEAN, Findings
from surefoot.guard.info import GUARD
from surefoot.report.assessment.classes import class_results, never_found

# Each column is a ratio of two of the guard's sums.
_SHARES = {
    "answered": ("answered", "all"),
    "wrong_of_answered": ("wrong", "answered"),
    "missed": ("wrong", "all"),
    "wrong_when_named": ("misnamed", "named"),
    "set_coverage": ("covered", "all"),
    "margin_coverage": ("held", "with_margin"),
}


def tables(findings: Findings) -> list[Table]:
    """Give the table of the guard's figures by class, or none if it was measured on no labelled image."""
    sums = findings.evaluations[GUARD, CLEAN].details if findings.guard else {}
    if "all" not in sums:
        return []
    results = class_results(findings)
    present, unfound = ({result.name for result in group} for group in (results, never_found(findings, results)))
    shares = {name: sums[part] / sums[whole] for name, (part, whole) in _SHARES.items() if part in sums}
    order = shares["missed"].nan_to_num(-1).argsort(descending=True, stable=True)
    explanation = (
        "Of each true class: the share answered, the error among those, and the share accepted but wrong (missed). "
        "Then the error among the accepted answers that name it."
    )
    if findings.profile.selective:  # a false answer has no true class, and a miss is no answer at all
        shares = {name: shares[name] for name in ("answered", "wrong_of_answered", "margin_coverage") if name in shares}
        explanation = f"Of the {findings.profile.units} of each class: the share answered, and the error among those."
        if "margin_coverage" in shares:
            explanation += " Then the share of its hits whose margin holds the true box."
        if "members" in sums:
            shares["missed"] = sums["missed"] / sums["members"]
            order = shares["missed"].nan_to_num(-1).argsort(descending=True, stable=True)
            explanation += " Then the share of the class's images in which it is neither answered nor referred."
    figures = torch.stack(list(shares.values()), 1).tolist()
    # A class that the model never answers with gives the guard nothing to count, and must not vanish for that.
    shown = [each for each in order.tolist() if sums["all"][each] or findings.classes[each] in present]
    shown.sort(key=lambda each: findings.classes[each] not in unfound)
    rows = [(findings.classes[each], *map(cell, figures[each])) for each in shown]
    explanation += " A bound on the error holds over all, not by class."
    return [Table("guard_classes", "Class by class", explanation, ("class", *shares), tuple(rows))] if rows else []
