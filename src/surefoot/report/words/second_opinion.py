"""The verdict's two sentences about a second opinion: when to ask for one, and when it outdoes the model."""

from dataclasses import replace

from surefoot.core.metric import Estimate
from surefoot.engine.findings import Condition, Findings
from surefoot.guard.info import GUARD
from surefoot.metrics.paired import difference
from surefoot.report.assessment.commands import takes_images
from surefoot.report.comparisons import measurable
from surefoot.report.glossary import SHARE
from surefoot.report.words.wording import Point, sentences

_MANY_UNKNOWNS = 0.1  # the share that the guard accepts, at the low end of its interval
_WORTH_SAYING = 0.01  # of accuracy


def better_encoder(findings: Findings) -> Estimate | None:
    """The accuracy of the second opinion's encoder by itself, if that is measurably above the model's."""
    found = (findings.estimate("encoder_accuracy", method.name) for method in findings.methods)
    if (accuracy := next((each for each in found if each.defined), None)) is None:
        return None
    gain = difference(accuracy, findings.estimate("accuracy"), findings.resampling)
    return accuracy if measurable(gain) and gain.value >= _WORTH_SAYING else None


def leaking_set(findings: Findings) -> str | None:
    """The unknown set of which the guard accepts most, if that is a lot and a second opinion is yet to be tried."""
    accepted = {name: findings.estimate("answered", GUARD, Condition(name)) for name in findings.ood}
    leaking = [name for name, share in accepted.items() if share.low >= _MANY_UNKNOWNS]
    return max(leaking, key=lambda name: accepted[name].value) if leaking and findings.offers_second_opinion else None


def with_better_encoder(findings: Findings, fitness: Point) -> Point:
    if (accuracy := better_encoder(findings)) is None:
        return fitness
    said = (
        f"By itself, the second opinion's general encoder classifies these images better, with {SHARE.quote(accuracy)} "
        "right, so consider building your model on it."
    )
    return replace(fitness, text=sentences(fitness.text, said))


def with_suggestion(findings: Findings, breakage: Point) -> Point:
    if (name := leaking_set(findings)) is None:
        return breakage
    options = ["--second-opinion", "--images FOLDER"] if findings.command else ["second_opinion=True", "images="]
    option = options[0] if takes_images(findings) else " with ".join(options)
    said = f"The guard lets much of “{name}” through: try {option}, which shows each image to a general model too."
    return replace(breakage, text=sentences(breakage.text, said))
