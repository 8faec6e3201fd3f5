"""Saves the recommended method's boxes as a COCO file, each with what is known of its uncertainty."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError
from surefoot.core.predictions import Predictions
from surefoot.core.storage import check_replaceable, replacing
from surefoot.core.task import Evidence
from surefoot.tasks.detection.metrics.matched import MatchedBoxes
from surefoot.tasks.detection.shapes import Masks, OrientedBoxes

_OPENING = '{"info": {"written_by": "surefoot"'
_NEGLIGIBLE = 1e-3  # class probabilities under this are left out


def check_destination(path: Path) -> None:
    """Refuse a `task.save` that cannot be written, before any work is done."""
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"task.save should be a JSON file in a folder that exists, not {path}.")
    check_replaceable(path, _OPENING, "task.save")


def save_boxes(path: Path, evidence: Evidence, classes: tuple[str, ...]) -> None:
    ids = evidence.images.ids
    runs = zip(ids, evidence.replay(range(len(ids))), strict=True)
    content = {
        "info": {"written_by": "surefoot", "method": evidence.method},
        "images": [{"id": name, "file_name": name} for name in ids],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
        "annotations": [{"image_id": name} | box for name, (_, run) in runs for box in _boxes(run(), classes)],
    }
    with replacing(path, "task.save") as partial:
        partial.write_text(json.dumps(content), encoding="utf-8")


def _boxes(output: Predictions, classes: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    matched: MatchedBoxes = output.extras["boxes"]
    shapes = matched.shapes[0]
    masks = shapes.as_json() if isinstance(shapes, Masks) else None
    confidences = output.logits.softmax(1)[:, 1].tolist()
    for row, (x1, y1, x2, y2, label, score) in enumerate(matched.table.tolist()):
        box = {"category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        box["confidence"] = confidences[row]
        if masks:
            box["segmentation"] = masks[row]
        elif isinstance(shapes, OrientedBoxes):
            box["poly"] = shapes.corners[row].ravel().tolist()
        if "expected_iou" in output.extras:
            box["expected_iou"] = float(output.extras["expected_iou"][row])
        if matched.spread is not None and matched.spread[row].isfinite().all():
            box["corner_spread"] = matched.spread[row].tolist()
        if matched.probs is not None:
            probs = zip(classes, matched.probs[row].tolist(), strict=True)
            box["probabilities"] = {name: chance for name, chance in probs if chance >= _NEGLIGIBLE}
        yield box
