"""A detector's tables and remarks."""

import math
from typing import Any

from surefoot.core.exhibits import CLASS_TABLE, Table, cell, plain_name
from surefoot.core.task import Evidence
from surefoot.tasks.detection.metrics.counts import BoxDetails
from surefoot.tasks.detection.metrics.errors import ERRORS
from surefoot.tasks.detection.metrics.precision import METRICS
from surefoot.tasks.detection.metrics.thresholds import FEWEST_OBJECTS, Thresholds
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.shapes import Shape

_MATCHED_BY = {
    "mask": "Every IoU is that of the masks, so calibration, thresholds and promises are about the masks. Only map and "
    "the other mAPs without “mask” in their names are of the boxes around them.",
    "oriented": "Every IoU is that of the oriented boxes, for mAP too. The tables list the upright box around each.",
}


def with_spread(evidence: Evidence) -> Evidence:
    """Find the first method whose boxes have a standard deviation over passes or members, or else the baseline."""
    for each in evidence.others:
        if each.evaluation.details["boxes"][:, BoxDetails.SPREAD].isfinite().any():
            return each
    return evidence


def threshold_table(evidence: Evidence, classes: tuple[str, ...], options: DetectionOptions) -> Table:
    rows = [
        (name, int(objects), "this class" if objects >= FEWEST_OBJECTS else "all classes", *map(cell, figures))
        for name, (objects, *figures) in zip(classes, evidence.evaluation.details["thresholds"].tolist(), strict=True)
        if objects
    ]
    aim = f"a precision of {options.precision:g}" if options.precision else "the best LRP (or set task.precision)"
    explanation = (
        f"Accept a box of {plain_name(evidence.method)} from this raw score on, for {aim}. "
        f"A class with under {FEWEST_OBJECTS} objects shares the threshold of all classes. "
        "Precision, recall and LRP are out of sample: each fifth of the "
        "images is judged at a threshold chosen on the rest. The guard has thresholds of its own, which export --json "
        "writes; a promise holds only for those."
    )
    columns = ("class", "objects", "chosen_on", *Thresholds.columns[1:])
    title = "Thresholds for use without the guard"
    return Table("thresholds", title, explanation, columns, _commonest_first(rows), shareable=True)


def class_table(evidence: Evidence, classes: tuple[str, ...], ap_name: str) -> Table:
    """`ap_name` is "map", or "mask_map" for masks."""
    details = evidence.evaluation.details
    counts, hits, scores = details["class_bins"]
    boxes, objects = counts.sum(1), details["thresholds"][:, 0]
    means = [(table.sum(1) / boxes).tolist() for table in (hits, scores, (hits - scores).abs())]
    aps = [details["ap"][:, list(METRICS).index(name)].tolist() for name in ("map", "map50")]
    recalls = details["class_recall"].T.tolist()
    columns = zip(classes, objects.long().tolist(), boxes.long().tolist(), *means, *aps, *recalls, strict=True)
    rows = [(name, true, found, *map(cell, figures)) for name, true, found, *figures in columns if true or found]
    explanation = (
        f"For {plain_name(evidence.method)}. Where the scores are honest, the mean confidence equals the precision. "
        "Recall, with its 95% interval, is the share of the objects that a box matches."
    )
    names: tuple[str, ...] = ("class", "objects", "boxes", "precision", "confidence", "ece", ap_name, f"{ap_name}50")
    names += ("recall", "recall_low", "recall_high")
    return Table(CLASS_TABLE, "Class by class", explanation, names, _commonest_first(rows), shareable=True)


def box_table(evidence: Evidence, classes: tuple[str, ...]) -> Table:
    boxes = evidence.evaluation.details["boxes"]
    boxes = boxes[boxes[:, BoxDetails.HIT].argsort(stable=True)]
    rows = [
        (evidence.images.ids[int(image)], classes[int(label)], score, "hit" if hit else "false alarm", iou)
        + tuple(None if math.isnan(value) else round(value, 3) for value in geometry)
        + ((None, None) if math.isnan(rival) else (classes[int(rival)], chance))
        + (None if hit else ERRORS[int(error)],)
        for score, image, label, hit, iou, *geometry, rival, chance, error in boxes.tolist()
    ]
    corners = ("x1", "y1", "x2", "y2")
    columns = ("id", "class", "score", "outcome", "iou", *corners, *(f"sd_{name}" for name in corners))
    columns += ("next_class", "its_probability", "error")
    filled = [at for at in range(len(columns)) if any(row[at] is not None for row in rows)]
    explanation = (
        f"Up to {BoxDetails.MOST_BOXES:,} of the surest boxes of {plain_name(evidence.method)}, false alarms first."
    )
    kept = tuple(tuple(row[at] for at in filled) for row in rows)
    return Table("boxes", "Boxes", explanation, tuple(columns[at] for at in filled) or columns, kept)


def notes(evidence: Evidence, options: DetectionOptions, shape: Shape) -> list[str]:
    counted = (
        f"Boxes with a raw score of at least {options.threshold:g} (task.threshold) are counted and calibrated, and "
        "are right if they match an object at IoU 0.5; accuracy is their precision. mAP ranks all boxes by raw score."
    )
    lowest = evidence.evaluation.details["lowest_score"].tolist()
    matched_by = [] if shape == "box" else [_MATCHED_BY[shape]]
    return [counted, *matched_by, *(f"The lowest score seen is {score:.3g}." for score in lowest)]


def _commonest_first(rows: list[tuple[Any, ...]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(sorted(rows, key=lambda row: -row[1]))
