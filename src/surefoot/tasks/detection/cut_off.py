"""The lowest score that a guard acts on, and the check that new boxes were not cut off above it.

Detectors drop their weak boxes, by default under a score such as 0.25. A guard that was calibrated on weaker boxes
would then miss more objects than it promised, with nothing to show it.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple, Self

from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.tasks.detection.boxes import Array, Found
from surefoot.tasks.detection.quality import WEAKEST

_MOST_KEPT = 1000  # how many calibration images' scores a guard stores
_FEWEST_BOXES = 20  # A handful of confident boxes is never refused.
_RECENT_IMAGES = 200  # small calls are tested together, over so many images
# The chance of refusing honest boxes. A stream is tested again on every call, so its level is the stricter.
_LEVEL, _STREAM_LEVEL = 1e-6, 1e-9


def needed_cut_off(decider: Estimator, threshold: float, floor: float) -> float:
    """The lowest raw score that the decider shows or judges an image by, rounded down.

    Args:
        decider: The guard's last stage.
        threshold: The score from which every box is shown.
        floor: The lowest score in the calibration data, under which no promise rests on any box.
    """
    hints = [WEAKEST] if "by_image" in decider.tensors else []
    for_misses = max(floor, min([*decider.tensors["class_score"].tolist(), *hints], default=threshold))
    return threshold if for_misses >= threshold else _rounded_down(for_misses)


@dataclass(frozen=True)
class CutOff:
    """What a guard keeps of its calibration data, to tell whether new boxes were cut off."""

    needed: float
    weakest: Sequence[float]  # the lowest score from `needed` on in each image that has one, in rising order

    @classmethod
    def fit(cls, members: Sequence[Sequence[Found]], decider: Estimator, threshold: float) -> Self:
        """Fit on the calibration images' saved boxes. `members` has a list of them for each member of an ensemble."""
        scores = [[found.table.numpy()[:, 5] for found in member] for member in members]
        floors = [min((float(each.min()) for each in member if len(each)), default=0) for member in scores]
        needed = needed_cut_off(decider, threshold, min(floors))
        if len(members) > 1:  # scores are averaged, so a member's weakest boxes count too
            needed = min(needed, _rounded_down(min(floors)))
        by_member = [[_weakest(each, needed) for each in member] for member in scores]
        weakest = sorted(filter(math.isfinite, map(max, zip(*by_member, strict=True))))
        step = math.ceil(len(weakest) / _MOST_KEPT) or 1
        return cls(needed, weakest[step - 1 :: step])

    @property
    def requirement(self) -> str:
        return f"The guard needs all of the detector's boxes down to a score of {self.needed:g}."


class _Image(NamedTuple):
    lowest: float
    boxes: int
    key: int  # the same boxes given again are no new evidence


class CutOffCheck:
    """Refuses boxes that were evidently cut off, in one call or over the recent ones."""

    def __init__(self, cut_off: CutOff) -> None:
        self._cut_off = cut_off
        self._recent: tuple[_Image, ...] = ()  # replaced whole, so that threads need no lock

    def __call__(self, tables: Sequence[Tensor], source: str) -> None:
        """Raise an InputError if the boxes were cut off. `tables` has a (boxes, 6) tensor for each image."""
        given = [
            _Image(float(table[:, 5].min()), len(table), hash(table.numpy().tobytes()))
            for table in tables
            if len(table)
        ]
        recent, self._recent = (*self._recent, *given)[-_RECENT_IMAGES:], ()
        if any(image.lowest <= self._cut_off.needed for image in given):
            return
        self._check(set(given), _LEVEL, source)
        self._check(set(recent), _STREAM_LEVEL, "The recent input to this guard")
        self._recent = recent

    def _check(self, images: set[_Image], level: float, source: str) -> None:
        """An exact rank test: the chance that all the images with a weaker box would be calibration images."""
        if sum(image.boxes for image in images) < _FEWEST_BOXES:
            return
        needed, known = self._cut_off.needed, len(self._cut_off.weakest)
        lowest = min(image.lowest for image in images)
        weaker = bisect_left(self._cut_off.weakest, lowest)
        if math.prod((known - at) / (known + len(images) - at) for at in range(weaker)) < level:
            raise InputError(
                f"{source} seems to have been cut off: in {len(images):,} images with boxes, none scores under "
                f"{lowest:.3g}, while {weaker / known:.0%} of such calibration images had a weaker box that counts. "
                f"{self._cut_off.requirement} Without them it misses more objects than its report says. Run the "
                f"detector with a cut-off under {needed:g} (in Ultralytics, conf={min(needed, 0.001):g})."
            )


def _weakest(scores: Array, needed: float) -> float:
    return float(scores[scores >= needed].min(initial=math.inf))


def _rounded_down(score: float) -> float:
    """Round a score down to two significant digits."""
    return float(Context(prec=2, rounding=ROUND_FLOOR).create_decimal(repr(score)))
