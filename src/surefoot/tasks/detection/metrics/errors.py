"""Sorts a detector's mistakes into the types of TIDE (Bolya et al. 2020), at IoU 0.5."""

from typing import NamedTuple

import numpy as np

from surefoot.tasks.detection.boxes import ORDINARY, Array
from surefoot.tasks.detection.metrics.matching import FALSE, NEAR, Matches, Pairs

ERRORS = ("wrong class", "loose fit", "wrong class and loose fit", "duplicate", "background", "miss")
WRONG_CLASS, LOOSE_FIT, BOTH, DUPLICATE, BACKGROUND, MISS = range(len(ERRORS))
NONE = -1


class Errors(NamedTuple):
    """What is wrong with a batch's boxes, whatever their scores."""

    types: Array  # of each box: a position in `ERRORS`, or NONE if it is not a false alarm
    mended: Array  # of each box: the class of the object that it would find if its error were mended, or NONE
    missed: Array  # of each object: nothing finds it, nor would if the classes and fits were mended


def errors_of(boxes: Array, objects: Array, matches: Matches, near: Pairs, cap: int) -> Errors:
    """Classify each false alarm by the objects that it overlaps most, of its own class and of any other.

    Args:
        boxes: The table of the boxes.
        objects: The table of the objects.
        matches: Their matches.
        near: The pairs of a box and an object that overlap at all closely.
        cap: The most boxes of a class in an image that AP looks at.
    """
    is_false, is_ordinary = matches.coco[0] == FALSE, objects[:, 5] == ORDINARY
    near = near.take(is_false[near.box] & is_ordinary[near.object])
    same_class = boxes[near.box, 4] == objects[near.object, 4]
    (own_iou, own), (other_iou, other) = (near.take(which).best(len(boxes)) for which in (same_class, ~same_class))
    # A false alarm that fits an object of its class lost that object to a better box.
    tests = ~is_false, (own_iou >= NEAR) & (own_iou < 0.5), other_iou >= 0.5, own_iou >= 0.5, other_iou < NEAR
    types = np.select(tests, [NONE, LOOSE_FIT, WRONG_CLASS, DUPLICATE, BACKGROUND], BOTH).astype(np.int8)

    within_cap, missed = matches.place < cap, is_ordinary.copy()
    missed[matches.partner[within_cap & (matches.partner >= 0)]] = False
    aimed_at = np.where(types == LOOSE_FIT, own, other)
    rows = np.flatnonzero(((types == LOOSE_FIT) | (types == WRONG_CLASS)) & within_cap)
    rows = rows[missed[aimed_at[rows]]]
    rows = rows[np.argsort(-boxes[rows, 5], kind="stable")]
    found, best = np.unique(aimed_at[rows], return_index=True)  # only the surest box on an object can find it
    mended = np.full(len(boxes), NONE, dtype=np.int32)
    mended[rows[best]], missed[found] = objects[found, 4], False
    return Errors(types, mended, missed)
