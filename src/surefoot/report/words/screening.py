"""The positive class, in words."""

from surefoot.core.metric import Estimate
from surefoot.report.assessment.screening import ScreeningResult
from surefoot.report.glossary import NUMBER, SHARE
from surefoot.report.words.wording import percent, sentences


def finds_and_clears(result: ScreeningResult) -> str:
    """Give the model's sensitivity and specificity as a clause for the headline. It is empty if either is unknown."""
    found, cleared = (result.model.metrics[name] for name in ("sensitivity", "specificity"))
    if not (found.defined and cleared.defined):
        return ""
    finds = f"finds {SHARE.show(found.value)} of the “{result.name}” images"
    return f"{finds} and clears {SHARE.show(cleared.value)} of the others"


def model_figures(result: ScreeningResult) -> str:
    """Say how many positives the model finds, and how far its two answers can be trusted."""
    sensitivity, specificity = (result.model.metrics[name] for name in ("sensitivity", "specificity"))
    if not (sensitivity.defined and specificity.defined):
        return ""
    return sentences(
        f"It finds {SHARE.quote(sensitivity)} of the “{result.name}” images (sensitivity), and clears "
        f"{SHARE.quote(specificity)} of the others (specificity).",
        _predictive_value(result, result.model.metrics["ppv"]),
    )


def _predictive_value(result: ScreeningResult, ppv: Estimate) -> str:
    if not ppv.defined:
        return ""
    return f"{_at_prevalence(result)}, {SHARE.quote(ppv)} of its “{result.name}” answers are right."


def _at_prevalence(result: ScreeningResult) -> str:
    """Begin a sentence with the prevalence that its figures are for."""
    if result.terms.prevalence is None:
        return f"At the test set's prevalence of {SHARE.show(result.prevalence)}"
    return f"At your prevalence of {percent(result.prevalence)}"


def guard_benefit(result: ScreeningResult) -> str:
    """Say what a guard with costs or a prevalence decides, and how that turns out."""
    own, missed = result.guard.metrics, Estimate(*result.guard.details["screening_shares"][:, 1, 0].tolist())
    outcome = sentences(
        f"It answers “no” to {SHARE.quote(missed)} of the “{result.name}” images." if missed.defined else "",
        _predictive_value(result, own["ppv"]),
    )
    if (costs := result.terms.costs) is None:
        return sentences("Its probabilities are calibrated for your prevalence.", outcome)
    bare, blind = result.model.metrics["cost"].value, costs.without_a_model(result.prevalence)
    against = f"{NUMBER.show(bare)} for the model's own answers, and {NUMBER.show(blind)} with no model"
    is_dearer = result.has_promise and own["cost"].value > min(bare, blind)
    return sentences(
        "It saves nothing at your costs, since the promise comes first." if is_dearer else "",
        f"An image costs {NUMBER.quote(own['cost'])} on average, against {against}.",
        outcome,
    )


def cost_rule(result: ScreeningResult) -> str:
    """Say which decision costs least at which probability. It is empty if the run has no costs."""
    if (costs := result.terms.costs) is None:
        return ""
    no, yes = (f"{100 * each:.3g}%" for each in costs.thresholds)
    rule = f"By your costs, it answers “no” where the chance of “{result.name}” is under {no}"
    if no != yes:
        rule += f", “yes” from {yes}, and refers the images between."
    else:
        rule += ", and otherwise “yes”: a referral is never the cheapest decision."
    return sentences(rule, "The promise overrules that where it must, at a higher cost." if result.has_promise else "")
