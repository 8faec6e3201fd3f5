"""A segmenter's tables."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.exhibits import CLASS_TABLE, Table, cell, plain_name
from surefoot.core.task import Evidence
from surefoot.metrics.per_class import PerClass
from surefoot.tasks.segmentation.metrics.overlap import Cases

QUALITY_EXPLAINED = (
    "The quality score needs no truth. It is the Dice that the method's own probabilities expect, allowing for "
    "classes that it may have missed."
)


def class_table(evidence: Evidence, classes: Sequence[str]) -> Table:
    details = evidence.evaluation.details
    if "cases" not in details:
        raise InputError(f"{evidence.images.name}: no test image has a labelled pixel. Give more images.")
    figures = dict(zip(PerClass.columns, details["per_class"].T, strict=True))
    figures |= {"dice": details["dice"], **dict(zip(("iou", "iou_low", "iou_high"), details["iou"].T, strict=True))}
    columns = (
        "iou",
        "iou_low",
        "iou_high",
        "dice",
        "recall",
        "precision",
        "confidence",
        "ece",
        "recall_low",
        "recall_high",
    )
    rows = [
        (name, int(figures["support"][number]), *(cell(figures[column][number]) for column in columns))
        for number, name in enumerate(classes)
        if not figures["iou"][number].isnan()
    ]
    explanation = (
        f"For {plain_name(evidence.method)}, lowest IoU first, with its 95% interval. Dice is the mean over cases. "
        "Precision, confidence and ECE are over the pixels that are predicted as the class."
    )
    ordered = tuple(sorted(rows, key=lambda row: row[2] or 0))
    return Table(CLASS_TABLE, "Class by class", explanation, ("class", "pixels", *columns), ordered, shareable=True)


def case_table(evidence: Evidence) -> Table:
    columns, rows = ("quality", "dice", "accuracy", "ece", "foreground_ece", "agreement"), []
    for each in (evidence, *evidence.others):
        cases = case_columns(each)
        for row in cases["quality"].argsort(stable=True).tolist():
            case = evidence.images.ids[int(cases["position"][row])]
            pixels = int(cases["pixels"][row])
            rows.append((each.method, case, *(cell(cases[column][row]) for column in columns), pixels))
    explanation = f"For each method, the cases that a person should check come first. {QUALITY_EXPLAINED}"
    return Table("cases", "Case by case", explanation, ("method", "case", *columns, "pixels"), tuple(rows))


def case_columns(evidence: Evidence) -> dict[str, Tensor]:
    return dict(zip(Cases.columns, evidence.evaluation.details["cases"].T, strict=True))
