"""How the class numbers in saved boxes relate to the detector's own.

They can differ in COCO results. Ultralytics, for one, writes category 1 for the class that its model calls 0.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from surefoot.core.errors import InputError
from surefoot.data.classes import name_key
from surefoot.tasks.detection.data.annotations import Annotations, positions
from surefoot.tasks.detection.saved.results import SavedBoxes
from surefoot.tasks.synonyms import BACKGROUND_NAMES

_FEWEST = 5  # it takes this many boxes on objects to show where the numbers start
_COCO_CLASSES, _LAST_COCO_ID = 80, 90


def indexes_a_list(file: SavedBoxes, truth: Annotations) -> bool:
    """Say whether the file's category ids are positions in a list of names: the user's, or that of YOLO's labels."""
    return file.numbered_as_truth and not file.lists_categories and (file.names is not None or truth.is_yolo)


def first_category(files: Sequence[SavedBoxes], truth: Annotations, confusions: Counter[tuple[int, int]]) -> int:
    """Decide whether category ids that index a list count from 0 or from 1.

    `confusions` counts the boxes that lie on an object, by their category id and the object's class.
    """
    file, used = files[0], set(torch.cat([each.table[:, 4] for each in files]).tolist())
    if not used or 0 in used:
        return 0
    names = file.names or truth.classes
    meant = dict(enumerate(positions(file.names, truth.classes, file.path))) if file.names and truth.classes else None

    def agreeing(first: int) -> int:
        return sum(
            count
            for (top_label, true), count in confusions.items()
            if true == (top_label - first if meant is None else meant.get(top_label - first))
        )

    from_zero, from_one = agreeing(0), agreeing(1)
    if names and len(names) in used:  # which a list that counts from 0 does not have
        return int(file.names is None or from_one >= from_zero)
    if max(from_zero, from_one) >= max(_FEWEST, 4 * min(from_zero, from_one)):
        return int(from_one > from_zero)
    if file.names is None and names and max(used) < len(names):
        raise InputError(
            f"{file.path} has no box of category 0 or {len(names)}, so it is unclear whether it counts from 0 or 1. "
            "Give a name for each number from 0 on, one a line (any will do for an unused 0): --set task.names=FILE."
        )
    return 0


def guard_numbering(file: SavedBoxes, truth: Annotations, classes: Sequence[str], first: int) -> dict[str, Any]:
    """Return, as JSON, what a guard needs to read more boxes of this detector.

    `labels` has the class, or -1, of each of the detector's own numbers. If its COCO results number the classes
    differently, `category_ids` has the same for those. `by_id` says that the run's boxes were COCO results.
    """
    if file.names is not None and file.has_own_numbers:
        written = dict(enumerate(positions(file.names, classes, file.path), first))
    else:
        numbers = positions(truth.classes or classes, classes, file.path)
        places = truth.class_ids or {place: place for place in range(len(numbers))}
        listed = places.items() if file.numbered_as_truth else enumerate(places.values())
        written = {label + first: numbers[place] for label, place in listed}
    own = {label: written[category] for category, label in _own_labels(file, truth, written, first).items()}
    numbering = {"labels": _as_json(own), "by_id": file.numbered_as_truth}
    return numbering if own == written else numbering | {"category_ids": _as_json(written)}


def guard_classes(file: SavedBoxes, classes: Sequence[str], numbering: Mapping[str, Any]) -> dict[int, int]:
    """Map each class number in new boxes to a position in a guard's `classes`, or to -1, by its `guard_numbering`."""
    if file.names is not None:
        return dict(enumerate(positions(file.names, classes, file.path)))
    if "category_ids" in numbering:
        stored = numbering["category_ids" if file.numbered_as_truth else "labels"]
    elif file.in_memory or file.numbered_as_truth == numbering["by_id"]:
        stored = numbering["labels"]
    else:
        raise InputError(
            f"{file.path} and the run's boxes are in formats that number classes differently. "
            "Save these as those were, or with their class names."
        )
    return {int(label): number for label, number in stored.items()}


def _own_labels(file: SavedBoxes, truth: Annotations, written: Mapping[int, int], first: int) -> dict[int, int]:
    """Map each class number that the file may use to the detector's own number."""
    if not file.numbered_as_truth or (file.table[:, 4] == 0).any():
        return {category: category for category in written}
    names = dict(enumerate(map(name_key, file.names or ()), first)) if file.has_own_numbers else {}
    ids = [category for category in written if category > 0 and names.get(category) != "n/a"]
    is_padded = truth.is_yolo and written.get(0) == -1 and names.get(0) not in {*BACKGROUND_NAMES, "n/a"}
    is_ultralytics = first or file.writer == "Ultralytics" or is_padded
    is_coco = (len(ids), max(ids, default=0)) == (_COCO_CLASSES, _LAST_COCO_ID)
    if (is_ultralytics and is_coco) or (file.writer == "MMDetection" and 0 not in written):
        return {category: label for label, category in enumerate(ids)}
    return {category: category - 1 for category in ids} if is_ultralytics else {each: each for each in written}


def _as_json(classes: Mapping[int, int]) -> dict[str, int]:
    return {str(label): number for label, number in classes.items()}
