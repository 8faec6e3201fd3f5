"""Saved boxes that can be read, but plainly not as they were meant. Each of these would pass for a poor detector."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np

from surefoot.core.errors import InputError
from surefoot.tasks.detection.boxes import Array, Found, Objects, overlap
from surefoot.tasks.detection.saved.results import SavedBoxes

_IMAGES, _BOXES = 200, 3  # the most that are looked at: the first images, and the best boxes in each
_FEWEST = 20  # boxes that can show a pattern

Scenes = list[tuple[Array, Objects]]


def check_reading(file: SavedBoxes, found: Sequence[Found], truth: Sequence[Objects], classes: Sequence[str]) -> None:
    scenes = _scenes(found, truth)
    _check_places(file, [scene for scene in scenes if 0 not in scene[1].size])
    if file.names is None:
        _check_classes(file, _confusions(scenes), classes)


def count_confusions(found: Sequence[Found], truth: Sequence[Objects]) -> Counter[tuple[int, int]]:
    """How many of the best boxes lie on an object, by their class and the object's."""
    return _confusions(_scenes(found, truth))


def _scenes(found: Sequence[Found], truth: Sequence[Objects]) -> Scenes:
    pairs = ((boxes.table.numpy(), objects) for boxes, objects in zip(found, truth, strict=True) if len(boxes.table))
    return [(boxes[np.argsort(-boxes[:, 5])[:_BOXES]], objects) for boxes, objects in islice(pairs, _IMAGES)]


def _confusions(scenes: Scenes) -> Counter[tuple[int, int]]:
    """The claimed and the true class of each box that lies on an object."""
    confusions = Counter[tuple[int, int]]()
    for boxes, objects in scenes:
        if len(table := objects.table.numpy()):
            overlaps = overlap(boxes[:, None], table)
            pairs = np.column_stack([boxes[:, 4], table[overlaps.argmax(1), 4]])[overlaps.max(1) >= 0.5]
            confusions.update(map(tuple, pairs.astype(int).tolist()))
    return confusions


def _check_places(file: SavedBoxes, scenes: Scenes) -> None:
    """Boxes may leave the image as often as the objects do; and more often, if they find objects all the same."""

    def outside(shares: Array) -> float:
        return (abs(shares - 0.5) > 0.55).any(1).sum() / max(1, len(shares))

    if sum(len(boxes) for boxes, _ in scenes) < _FEWEST:
        return
    found = np.concatenate([boxes[:, :4] / np.tile(objects.size, 2) for boxes, objects in scenes])
    true = np.concatenate([objects.table[:, :4].numpy() / np.tile(objects.size, 2) for _, objects in scenes])
    # These two slips still find large objects.
    sizes_are_corners = (found[:, 2:] >= 2 * found[:, :2]).all()
    from_a_larger_image = (found[:, :2] > 1).any()
    doubtful = sizes_are_corners or from_a_larger_image or _confusions(scenes).total() < len(found) / 10
    if not file.in_shares and all(boxes[:, :4].max() <= 2 for boxes, _ in scenes):
        fault = "all its boxes lie in the first two pixels"
    elif doubtful and outside(found) > outside(true) + 0.25:
        fault = f"{outside(found):.0%} of its best boxes reach well outside their images"
    else:
        return
    raise InputError(f"{file.path} was read as {file.layout}, but then {fault}. Save them so, cut to the image.")


def _check_classes(file: SavedBoxes, confusions: Counter[tuple[int, int]], classes: Sequence[str]) -> None:
    """A poor detector errs in many ways. One that counts its classes otherwise takes each for just one other."""
    meant: dict[int, int] = {}
    for (given, true), _ in confusions.most_common():
        if given not in meant and true not in meant.values():
            meant[given] = true
    right = sum(count for (given, true), count in confusions.items() if given == true)
    explained = sum(confusions[pair] - 1 for pair in meant.items())  # each pair's first box fits by construction
    if (total := confusions.total()) >= _FEWEST and right < total / 4 and explained > total / 2:
        given, true = next(pair for pair, _ in confusions.most_common() if pair[0] != pair[1])
        raise InputError(
            f"{file.path} seems to number its classes otherwise than the truth: its boxes of {classes[given]} lie on "
            f"objects of {classes[true]}, and most others are astray too. "
            "Give the model's names from class 0 on, one a line: --set task.names=FILE."
        )
