"""Chooses the level of a promise to suggest within the slices of a column, among those that each could certify."""

from dataclasses import replace

from surefoot.conformal.bounds import binomial_bound, fewest_flawless
from surefoot.core.metric import Estimate
from surefoot.engine.findings import Findings, Slice
from surefoot.guard.info import GUARD, OTHER_THRESHOLDS
from surefoot.metrics.intervals import Z95
from surefoot.report.assessment.commands import Change, stored_settings
from surefoot.report.slices import estimates

_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_USUAL_RESERVE = 0.5  # the least share of the images that a run reserves by itself


def limit_in_slices(findings: Findings, worst: Slice) -> Change | None:
    """Suggest the strictest round promise that should hold in every slice of this one's column, if there is any.

    It is on the misses if the slice misses more of the positive class, and otherwise on the error.
    """
    screening, guard = findings.profile.screening, findings.guard
    assert guard is not None
    subject = findings.classes[screening.positive] if screening and worst.state == "misses_more" else ""
    share = stored_settings(findings).get("guard", {}).get("reserve") or _USUAL_RESERVE
    share *= findings.images.get("validation", findings.images["test"]) / findings.images["test"]
    single = not (guard.dense or guard.grouped)

    def can_be_certified(number: int, own: Slice, level: float) -> bool:
        def reserved(figure: Estimate) -> float:
            return share * min(_trials(figure), own.count * findings.groups / findings.images["test"])

        if subject:  # a threshold can refer all of the class, so only the number of its images counts
            found = estimates(findings, number).get("sensitivity")
            return found is not None and found.defined and reserved(found) >= fewest_flawless(level, single)
        figures = estimates(findings, number, GUARD)
        errors = (figures.get(f"answered_error{end}") for end in ("", *(f":{each:g}" for each in OTHER_THRESHOLDS)))
        return any(
            reserved(each) >= fewest_flawless(level, single)
            and binomial_bound(each.high * reserved(each), reserved(each)) <= level
            for each in errors
            if each is not None and each.defined
        )

    slices = [(number, each) for number, each in enumerate(findings.slices) if each.by == worst.by]
    asked = next((each.asked for each in guard.promises if each.subject == subject), 0)
    for level in sorted({max(each, asked) for each in _LEVELS}):
        if all(can_be_certified(*each, level) for each in slices):
            change = Change.promises(findings, {subject: level})
            on = Change("--promise-on", worst.by, f"promise_on={worst.by!r}")
            return replace(change, keyword=f"{change.keyword}, {on.keyword}", further=(on,))
    return None


def _trials(share: Estimate) -> float:
    """Return the number of independent trials whose Wilson interval would be that of this share."""
    at_value = share.value**2 + (1 - share.value) ** 2
    at_ends = share.low * share.high + (1 - share.low) * (1 - share.high)
    return Z95**2 * at_ends / (at_value - at_ends) if at_value > at_ends else 0
