"""The tables of what went wrong: the types of error, the sizes of object, the misses and the unlabelled objects."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.core.exhibits import Table, cell, plain_name
from surefoot.core.task import Evidence
from surefoot.metrics.registry import METRICS
from surefoot.tasks.detection.metrics.breakdown import APART, CAUSES, MOST_LISTED
from surefoot.tasks.detection.metrics.errors import ERRORS
from surefoot.tasks.detection.metrics.matched import SIZES

_MEANINGS = (
    "It fits an object of another class.",
    "It is on an object of its class, with an IoU from 0.1 to 0.5.",
    "It is only near an object of another class.",
    "A surer one already found its object.",
    "It is near no labelled object.",
    "Nothing found the object.",
)
_CORNERS = ("x1", "y1", "x2", "y2")


def breakdown_tables(evidence: Evidence, classes: Sequence[str], ap_name: str) -> Iterator[Table]:
    """Yield those of the tables that have rows. `ap_name` is "map", or "mask_map" for masks."""
    tables = _errors(evidence, ap_name), _sizes(evidence, ap_name), _misses(evidence, classes)
    return (table for table in (*tables, _unlabelled(evidence, classes)) if table.rows)


def _with_interval(*names: str) -> tuple[str, ...]:
    return tuple(name + end for name in names for end in ("", "_low", "_high"))


def _errors(evidence: Evidence, ap_name: str) -> Table:
    figures, metric = evidence.evaluation.details["errors"].tolist(), METRICS[f"{ap_name}50"].phrase
    rows = [
        (name, meaning, int(count), int(counted), *map(cell, cost))
        for name, meaning, (count, counted, *cost) in zip(ERRORS, _MEANINGS, figures, strict=True)
    ]
    explanation = (
        f"For {plain_name(evidence.method)}, costliest first. A type's cost is the gain in {metric} if it alone were "
        "mended (TIDE, Bolya et al. 2020), with its 95% interval. Like mAP, it is over the detections of any score, "
        "and the gains need not add up. The counts at the threshold are all the false alarms and misses."
    )
    columns = ("error", "meaning", "at_any_score", "at_threshold", *_with_interval("gain_if_mended"))
    costliest_first = tuple(sorted(rows, key=lambda row: -float(row[4] or 0)))
    return Table("errors", "What went wrong", explanation, columns, costliest_first, shareable=True)


def _sizes(evidence: Evidence, ap_name: str) -> Table:
    details = evidence.evaluation.details
    recall, calibration = details["size_recall"], details["size_calibration"]
    figures = torch.column_stack([details["size_ap"].flatten(1), recall[:, 1:], calibration[:, 1:]]).tolist()
    counts = torch.column_stack([recall[:, 0], calibration[:, 0]]).long().tolist()
    rows = [(size, *count, *map(cell, own)) for size, count, own in zip(SIZES, counts, figures, strict=True)]
    explanation = (
        f"For {plain_name(evidence.method)}, with 95% intervals. As in COCO, small is under 32×32 pixels of area and "
        "large is over 96×96. AP and recall go by the object's size. Confidence, precision and ECE go by the "
        "detection's own."
    )
    columns = ("size", "objects", "boxes", *_with_interval(ap_name, f"{ap_name}50", "recall"), "confidence")
    kept = tuple(row for row in rows if row[1] or row[2]) if recall[:, 0].any() else ()  # unless no size is known
    return Table("by_size", "By size", explanation, columns + _with_interval("precision", "ece"), kept, shareable=True)


def _misses(evidence: Evidence, classes: Sequence[str]) -> Table:
    misses = evidence.evaluation.details["misses"]
    rows = [
        (name, label, CAUSES[int(cause)], cell(score), *corners)
        for (name, label, *corners), (cause, score) in zip(
            _places(misses, evidence, classes), misses[:, 7:].tolist(), strict=True
        )
    ]
    explanation = (
        f"Up to {MOST_LISTED:,} of the objects that {plain_name(evidence.method)} missed, largest first. The score is "
        "that of the detection that came nearest. “Low score” means that it fits, but is under the threshold, and "
        "“merged” that it found a neighbour."
    )
    return Table("misses", "Misses", explanation, ("id", "class", "cause", "score", *_CORNERS), tuple(rows))


def _unlabelled(evidence: Evidence, classes: Sequence[str]) -> Table:
    boxes = evidence.evaluation.details["unlabelled"]
    pairs = zip(_places(boxes, evidence, classes), boxes[:, 0].tolist(), strict=True)
    rows = [(name, label, score, *corners) for (name, label, *corners), score in pairs]
    explanation = (
        f"False alarms whose IoU with every labelled object is under {APART}, and which score higher than half of "
        "the hits of their class. They still count as false alarms. Label those that are real, and run again."
    )
    return Table(
        "unlabelled", "Probably unlabelled objects", explanation, ("id", "class", "score", *_CORNERS), tuple(rows)
    )


def _places(rows: Tensor, evidence: Evidence, classes: Sequence[str]) -> Iterator[tuple[str | float, ...]]:
    """Yield the image's id, the class's name and the corners of each row of a detail of `MistakeLists`."""
    for image, label, *corners in rows[:, 1:7].tolist():
        yield evidence.images.ids[int(image)], classes[int(label)], *(round(value, 3) for value in corners)
