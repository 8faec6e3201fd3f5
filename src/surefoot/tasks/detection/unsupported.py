"""Telling instance masks and oriented boxes from upright boxes, and refusing by name the forms that cannot be read.

Judged by upright boxes, either would get figures that say little about what the model is used for.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from surefoot.core.errors import InputError
from surefoot.tasks.detection.boxes import Array

BOXES_ONLY = "--set task.boxes_only=true"


def masks_error(subject: str, mend: str) -> InputError:
    """The error for a model whose masks cannot be reached. `subject` starts its sentence, as in "DETR predicts"."""
    return InputError(f"{subject} instance masks in a form that surefoot cannot run. {mend}")


def oriented_error(subject: str, mend: str = "Convert them to YOLO-OBB or DOTA labels first.") -> InputError:
    """The error for boxes that are given by an angle. `subject` starts its sentence, as in "results.json holds"."""
    return InputError(
        f"{subject} oriented (rotated) boxes by their angles, which tools measure in different ways. {mend}"
    )


def are_oriented(polygons: Sequence[Array]) -> bool:
    """Whether polygons are rotated boxes: all have four vertices, some are tilted, and most are parallelograms.

    A rotated rectangle is a parallelogram once its vertices are given as shares of the image.
    """
    if not polygons or any(len(each) != 4 for each in polygons):
        return False
    corners = np.stack(polygons)
    skew = abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3])
    is_parallelogram = (skew <= np.ptp(corners, axis=1) / 5).all(1)
    return bool(is_parallelogram.mean() > 0.5 and not all(map(_is_upright_box, polygons)))


def has_mask(entry: Mapping[str, Any]) -> bool:
    """Whether an entry of COCO results has a real mask, and not an empty one or just its box as a polygon."""
    shape = entry.get("segmentation")
    if isinstance(shape, list) and len(shape) == 1 and isinstance(shape[0], list) and len(shape[0]) in (8, 10):
        return "bbox" not in entry or not _is_upright_box(np.array(shape[0], dtype=np.float64).reshape(-1, 2))
    return any(shape) if isinstance(shape, list) else shape is not None


def any_oriented(entries: Sequence[Mapping[str, Any]], keys: Set[str]) -> bool:
    """Whether a COCO file has a rotated box, as Ultralytics, Detectron2, MMRotate or CVAT writes one.

    `keys` are all that its entries use. Without those of an angle, the first entry stands for the others.
    """
    return any(map(_is_oriented, entries if keys & {"attributes", "rbox"} else entries[:1]))


def _is_oriented(entry: Mapping[str, Any]) -> bool:
    attributes = entry.get("attributes")
    is_turned = isinstance(attributes, dict) and is_tilt(attributes.get("rotation"))
    has_corners = "rbox" in entry or ("poly" in entry and "score" in entry)
    return is_turned or has_corners or (isinstance(entry.get("bbox"), list) and len(entry["bbox"]) in (5, 8))


def is_tilt(degrees: Any) -> bool:
    """Whether a box that is rotated by this angle, which may be text or missing, differs from the unrotated one."""
    try:
        return float(degrees) % 180 != 0
    except (TypeError, ValueError):
        return False


def _is_upright_box(polygon: Array) -> bool:
    return len(set(polygon[:, 0])) <= 2 and len(set(polygon[:, 1])) <= 2
