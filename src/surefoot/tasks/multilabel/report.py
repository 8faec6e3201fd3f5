"""A multi-label model's tables, notes and pictures."""

import torch
from torch import Tensor

from surefoot.calibration.per_label import PerLabel, own_thresholds
from surefoot.core.errors import some
from surefoot.core.exhibits import CLASS_TABLE, Gallery, Table, cell, plain_name
from surefoot.core.task import Evidence
from surefoot.tasks.pictures import picture

_PICTURES = 12


def tables(evidence: Evidence, classes: tuple[str, ...], tag_threshold: float) -> list[Table]:
    return [
        _label_table(evidence, classes, tag_threshold),
        *_threshold_table(evidence, classes),
        _mistakes_table(evidence, classes),
    ]


def _with_interval(name: str, table: Tensor) -> dict[str, Tensor]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), table.T, strict=True))


def _tag_columns(evidence: Evidence) -> dict[str, Tensor]:
    """Return the figures that depend on the thresholds, each with an entry for every label."""
    details = evidence.evaluation.details
    positives, tags, right, confidence = details["label_counts"].T
    return {
        **_with_interval("recall", details["label_recall"]),
        "tags": tags.long(),
        **_with_interval("precision", details["label_precision"]),
        "confidence": confidence / tags,
        "f1": 2 * right / (positives + tags),
    }


def _rows(
    classes: tuple[str, ...], columns: dict[str, Tensor], order: Tensor
) -> tuple[tuple[str | float | None, ...], ...]:
    lists = [column[order].tolist() for column in columns.values()]
    cells = [column if not column or isinstance(column[0], int) else list(map(cell, column)) for column in lists]
    return tuple(zip((classes[label] for label in order.tolist()), *cells, strict=True))


def _label_table(evidence: Evidence, classes: tuple[str, ...], tag_threshold: float) -> Table:
    details = evidence.evaluation.details
    auroc, ap = details["label_areas"].unbind(1)
    columns = {"images": details["label_counts"][:, 0].long(), **_tag_columns(evidence)}
    columns |= _with_interval("ap", ap) | _with_interval("auroc", auroc)
    order = columns["recall"].nan_to_num(nan=2).argsort(stable=True)
    explanation = (
        f"For {plain_name(evidence.method)}, lowest recall first, with 95% intervals. Recall is over the images that "
        f"have a label; precision and confidence are over its tags, at a threshold of {tag_threshold:g}. "
        "Average precision (ap) and AUROC need no threshold."
    )
    return Table(CLASS_TABLE, "Label by label", explanation, ("class", *columns), _rows(classes, columns, order), True)


def _threshold_table(evidence: Evidence, classes: tuple[str, ...]) -> list[Table]:
    """Tabulate the recommended method's calibration and thresholds, or else those of the first method that has any."""
    methods = sorted((evidence, *evidence.others), key=lambda each: each.method != evidence.recommended)
    fitted = [(each, stage) for each in methods for stage in each.stages if isinstance(stage, PerLabel)]
    if not fitted:
        return []
    method, stage = fitted[0]
    columns = {"images": method.evaluation.details["label_counts"][:, 0].long(), "threshold": own_thresholds(stage)}
    columns |= {name: stage.tensors[name].cpu() for name in ("slope", "offset")} | _tag_columns(method)
    explanation = (
        f"For {plain_name(method.method)}. A label is given where its uncalibrated probability exceeds its threshold, "
        "and its calibrated probability is sigmoid(slope × logit + offset). Each image was judged by thresholds that "
        "were fitted without it."
    )
    rows = _rows(classes, columns, torch.arange(len(classes)))
    return [Table("label_thresholds", "A threshold for each label", explanation, ("class", *columns), rows, True)]


def _mistakes(evidence: Evidence, classes: tuple[str, ...]) -> list[tuple[int, str, bool, float]]:
    return [
        (int(position), classes[int(label)], bool(present), probability)
        for position, label, present, probability in evidence.evaluation.details["mistakes"].tolist()
    ]


def _mistakes_table(evidence: Evidence, classes: tuple[str, ...]) -> Table:
    rows = tuple(
        (evidence.images.ids[position], label, "missed" if present else "false tag", probability)
        for position, label, present, probability in _mistakes(evidence, classes)
    )
    explanation = (
        f"Up to 1,000 mistakes of {plain_name(evidence.method)}, the most confident first. Some may be wrong labels."
    )
    return Table("mistakes", "Mistakes", explanation, ("id", "label", "mistake", "probability"), rows)


def mistake_galleries(evidence: Evidence, classes: tuple[str, ...]) -> list[Gallery]:
    name, mistakes = plain_name(evidence.method), _mistakes(evidence, classes)

    def gallery(title: str, explanation: str, present: bool) -> Gallery:
        worst = [each for each in mistakes if each[2] == present][:_PICTURES]
        pictures = (
            picture(batch.images[0], f"“{label}” at {probability:.1%}")
            for (_, label, _, probability), (batch, _) in zip(
                worst, evidence.replay([position for position, *_ in worst]), strict=True
            )
            if batch.images is not None
        )
        return Gallery(title, explanation, tuple(pictures))

    return [
        gallery(
            "The most confident false tags",
            f"Where {name} was surest of a label that the image lacks. Look for labels that were left out, too.",
            False,
        ),
        gallery(
            "The most confident misses",
            f"Where {name} gave the lowest probability to a label that the image has.",
            True,
        ),
    ]


def notes(evidence: Evidence, classes: tuple[str, ...], tag_threshold: float) -> list[str]:
    said = [
        f"A tag is a label that is given. The model as it is gives those above a probability of {tag_threshold:g}. "
        "Accuracy, confidence, ECE and the right-or-wrong curves are over the tags, so accuracy equals precision. "
        "NLL, the Brier score and the class-wise ECE are over every label of every image.",
        "The guard's share answered and its error are over the tags. It also refers other labels: those whose absence "
        "is not sure enough, those that the model itself gives, and all those of an unfamiliar image.",
    ]
    positives = evidence.evaluation.details["label_counts"][:, 0].tolist()
    if absent := [name for name, count in zip(classes, positives, strict=True) if not count]:
        said.append(f"No test image has {some(absent)}, so mAP and the other means over labels leave them out.")
    return said
