"""A classifier's tables and pictures."""

from collections.abc import Callable

from torch import Tensor

from surefoot.core.exhibits import CLASS_TABLE, Gallery, Table, cell, plain_name
from surefoot.core.task import Evidence
from surefoot.metrics.by_image import KeptAnswers
from surefoot.metrics.per_class import PerClass
from surefoot.tasks.pictures import FOOLED_TITLE, picture

_PICTURES = 16


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(0)


def class_table(evidence: Evidence, classes: tuple[str, ...]) -> Table:
    figures = evidence.evaluation.details["per_class"]
    columns = dict(zip(PerClass.columns, figures.T, strict=True))
    order = columns["recall"].nan_to_num(nan=2).argsort(stable=True)
    present = order[(columns["support"] + columns["predicted"])[order] > 0].tolist()
    rows = [(classes[number], *map(_cell, PerClass.columns, figures[number].tolist())) for number in present]
    explanation = (
        f"For {plain_name(evidence.method)}, lowest recall first. "
        "Support and recall (with its 95% interval) are over the true members of a class; "
        "precision, confidence and ECE are over the answers that name it."
    )
    return Table(CLASS_TABLE, "Class by class", explanation, ("class", *PerClass.columns), tuple(rows), shareable=True)


def mistakes_table(evidence: Evidence, classes: tuple[str, ...]) -> Table:
    rows = tuple((evidence.images.ids[row[0]], *row[1:]) for row in _mistakes(evidence, classes))
    explanation = (
        f"Up to 1,000 mistakes of {plain_name(evidence.method)}, the most confident first. Some may be wrong labels."
    )
    return Table("mistakes", "Mistakes", explanation, ("id", "label", "predicted", "confidence"), rows)


def mistakes_gallery(evidence: Evidence, classes: tuple[str, ...]) -> Gallery:
    worst = _mistakes(evidence, classes)[:_PICTURES]
    pictures = (
        picture(batch.images[0], f"“{predicted}” at {confidence:.1%}; labelled “{truth}”")
        for (_, truth, predicted, confidence), (batch, _) in zip(
            worst, evidence.replay([position for position, *_ in worst]), strict=True
        )
        if batch.images is not None
    )
    explanation = f"Where {plain_name(evidence.method)} was surest and wrong. Look for labels that are wrong, too."
    return Gallery("The most confident mistakes", explanation, tuple(pictures))


def fooled_gallery(
    evidence: Evidence, classes: tuple[str, ...], to_probs: Callable[[Tensor], Tensor] = _softmax
) -> Gallery:
    """Picture the unknown images with the surest answers. `to_probs` turns one image's logits into probabilities."""
    positions = KeptAnswers.of(evidence.evaluation).surest(_PICTURES)
    kinds = evidence.images.kinds
    pictures = []
    for position, (batch, run) in zip(positions, evidence.replay(positions), strict=True):
        assert batch.images is not None
        confidence, predicted = to_probs(run().logits[0]).max(0)
        really = f"really “{kinds[position]}”" if kinds else evidence.images.ids[position]
        pictures.append(picture(batch.images[0], f"“{classes[predicted]}” at {confidence:.1%}\n{really}"))
    explanation = f"Those on which {plain_name(evidence.method)} was surest, and what it took them for."
    return Gallery(FOOLED_TITLE, explanation, tuple(pictures))


def _mistakes(evidence: Evidence, classes: tuple[str, ...]) -> list[tuple[int, str, str, float]]:
    return [
        (int(position), classes[int(truth)], classes[int(predicted)], confidence)
        for position, truth, predicted, confidence in evidence.evaluation.details["mistakes"].tolist()
    ]


def _cell(column: str, value: float) -> float | None:
    return int(value) if column in ("support", "predicted") else cell(value)
