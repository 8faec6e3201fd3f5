"""The verdict's words on where the model fails: slices that are worse than the rest, and labels that look wrong."""

from surefoot.core.metric import Estimate
from surefoot.engine.findings import Findings, Slice
from surefoot.guard.info import GUARD
from surefoot.metrics.disparity import FEWEST_GROUPS
from surefoot.metrics.weak_slices import PROPERTIES
from surefoot.report.assessment.commands import stored_settings
from surefoot.report.assessment.slice_limit import limit_in_slices
from surefoot.report.glossary import SHARE
from surefoot.report.slices import estimates
from surefoot.report.words.wording import Point, counted, listed, points, quoted, sentences

_LABEL = "Is it worse on some images?"
_LEADS = {  # by a slice's state, the gravest first
    "misses_more": "It misses measurably more",
    "worse": "It is measurably worse",
    "overconfident": "It is measurably more overconfident",
}
_MOST_NAMED = 4
_NOTABLE_RATIO = 2  # of a cluster's error to the rest's; nearly every model has some clusters that are a little harder
_NOTABLE_NOISE = 0.01  # the verdict speaks of wrong labels if at least this share surely is


def slices_point(findings: Findings) -> Point | None:
    """Name the worst of the user's slices, and the clearest of those that were found. Without either, say nothing."""
    standing_out = [(number, each) for number, each in enumerate(findings.slices) if each.stands_out]
    standing_out.sort(key=lambda pair: (list(_LEADS).index(pair[1].state), pair[1].error_elsewhere - pair[1].error[1]))
    found = _found(findings)
    if not standing_out:
        text = sentences(_none_worse(findings) if findings.slices else "", found)
        return Point(_LABEL, text, tone="bad" if found else "plain") if text else None
    (number, worst), *others = standing_out
    named = [f"{each.by} “{each.name}”" for _, each in others[:_MOST_NAMED]]
    named += [f"{len(others) - _MOST_NAMED:,} more in slices.csv"] * (len(others) > _MOST_NAMED)
    also = f"Also worse than the rest: {listed(named)}." if others else ""
    lead = f"{_LEADS[worst.state]} where {_where(worst)}."
    return Point(
        _LABEL,
        sentences(_compared(findings, worst, number), _guard(findings, number, worst), also, found),
        tone="bad",
        lead=lead,
    )


def labels_point(findings: Findings) -> Point | None:
    """Speak of wrong labels only where each image has one. Pixels and boxes disagree for many other reasons."""
    noise = findings.label_noise
    if noise is None or not noise.of_images or noise.share[1] < _NOTABLE_NOISE or not noise.probably_wrong:
        return None
    text = (
        f"About {SHARE.quote(Estimate(*noise.share))} of the labels look wrong, judging by how often the surest "
        "answers disagree with them. Check label_errors.csv from the top: wrong labels make the model look worse."
    )
    return Point("Labels", text, tone="bad")


def found_title(found: Slice) -> str:
    """Name a slice that was found, as in "the darkest 5% of the images"."""
    titles = {"cluster": f"a group of similar images ({found.name})", "class": f"the “{found.name}” images"}
    return titles.get(found.by, f"the {found.name} of the images")


def found_figures(findings: Findings, found: Slice) -> str:
    return f"{SHARE.quote(Estimate(*found.error))} {findings.slice_error}, against {SHARE.show(found.error_elsewhere)}"


def _where(given: Slice) -> str:
    return f"{given.by} is “{given.name}”"


def _compared(findings: Findings, given: Slice, number: int) -> str:
    among = f"In that slice ({counted(given.count, 'image')})"
    if (screening := findings.profile.screening) and given.sensitivity_elsewhere is not None:
        own, others = SHARE.quote(estimates(findings, number)["sensitivity"]), SHARE.show(given.sensitivity_elsewhere)
        name = findings.classes[screening.positive]
        return f"{among}, it finds {own} of the “{name}” images, against {others} elsewhere."
    if given.state == "worse":
        return f"{among}, {found_figures(findings, given)} elsewhere."
    elsewhere = (
        f"{points(abs(given.overconfidence_elsewhere))} {'above' if given.overconfidence_elsewhere > 0 else 'below'}"
    )
    return f"{among}, its confidence is {points(given.overconfidence)} above its accuracy; elsewhere it is {elsewhere}."


def _guard(findings: Findings, number: int, worst: Slice) -> str:
    """Say so if the guard does not make up for the slice."""
    figures, overall = estimates(findings, number, GUARD), findings.estimate("answered_error", GUARD)
    found, usually = figures.get("sensitivity"), findings.estimate("sensitivity", GUARD)
    if worst.state == "misses_more" and found is not None and found.value < usually.value:
        caught = f"{SHARE.quote(found)} of them there, against {SHARE.show(usually.value)} overall"
        said = f"The guard finds or refers {caught}."
    elif (there := figures.get("answered_error")) is not None and there.low > overall.value:
        wrong = f"{SHARE.quote(there)} are wrong, against {SHARE.show(overall.value)} overall"
        said = f"Of the answers that the guard accepts there, {wrong}."
    else:
        return ""
    if stored_settings(findings).get("guard", {}).get("promise_on") or findings.recalibration:
        return said
    if change := limit_in_slices(findings, worst):
        is_given = findings.guard and any(
            bool(each.subject) == (worst.state == "misses_more") for each in findings.guard.promises
        )
        instead = ", in place of the level that you gave" if is_given else ""
        return f"{said} To limit that in every slice, repeat the run with {change.spelt_for(findings)}{instead}."
    return f"{said} A promise within every slice would need more labelled images in each, or a better model."


def _none_worse(findings: Findings) -> str:
    columns = list(dict.fromkeys(each.by for each in findings.slices))
    untested = sum(each.state == "too_few_groups" for each in findings.slices)
    units = "images" if findings.groups == findings.images["test"] else "independent groups"
    why = f"that takes at least {FEWEST_GROUPS} {units} in a slice and as many outside it"
    if untested == len(findings.slices):
        return f"The slices by {quoted(columns)} cannot be compared: {why}."
    rest = f"{untested:,} of {len(findings.slices):,} could not be compared: {why}." if untested else ""
    return sentences(f"No slice by {quoted(columns, joint='or')} is measurably worse than the rest.", rest)


def _found(findings: Findings) -> str:
    """Prefer a slice that a word describes to a cluster, which only pictures do. A weak class is named elsewhere."""
    named = [each for each in findings.weak_slices if each.by in PROPERTIES]
    clusters = (each for each in findings.weak_slices if each.by == "cluster")
    notable = named or [each for each in clusters if each.error[0] >= _NOTABLE_RATIO * each.error_elsewhere]
    if not notable:
        return ""
    first, others = notable[0], len(findings.weak_slices) - 1
    shown = f"examples, and {counted(others, 'other weak slice')}" if others else "examples"
    return f"In {found_title(first)}, {found_figures(findings, first)} elsewhere. The report shows {shown}."
