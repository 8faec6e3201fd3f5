"""What a segmenter's guard hands back: maps of each image, and a decision on the image as a whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.columns import join
from surefoot.tasks.answers import Answers, Row
from surefoot.tasks.segmentation.pixels import BAND_VALUES

_MAPS = ("label", "confidence", "accepted", "unfamiliar", "uncertainty", "foreground", "suspected")


@dataclass(frozen=True, eq=False, repr=False)
class Masks(Answers):
    """`label`, `confidence`, `accepted` and `unfamiliar` are maps, with a value for each pixel."""

    uncertainty: Any  # a map of the entropy, as a share of the most that there can be
    foreground: Any  # a map of booleans
    expected_dice: Tensor  # one for each image
    # One for each image. Both are None for a guard that has no threshold on the expected Dice.
    image_accepted: Tensor | None = None
    image_unfamiliar: Tensor | None = None
    # A map for each --max-miss, of the pixels that have another label but are too likely to be of its classes.
    suspected: Any = None
    suspected_classes: tuple[str, ...] = ()  # what each of those maps is about: a class, or "foreground"

    columns = (*Answers.columns, "foreground_share", "referred_share", "expected_dice")

    @property
    def mask(self) -> Any:
        return self.label

    def answered_rows(self) -> Iterator[Row]:
        """An image's label and `referred_share` are of its foreground, or of all of it if it has none."""
        for index, file in enumerate(self.file):
            foreground, expected = self.foreground[index], float(self.expected_dice[index])
            among = foreground if foreground.any() else ~foreground
            accepted = _mean(self.accepted[index], among)
            if self.image_accepted is None or self.image_unfamiliar is None:  # so most of those pixels decide
                confidence, unfamiliar = _mean(self.confidence[index], among), _mean(self.unfamiliar[index], among)
                decision = confidence, accepted > 0.5, 2 * unfamiliar > 1 - accepted
            else:
                decision = expected, bool(self.image_accepted[index]), bool(self.image_unfamiliar[index])
            counts = _sum(self.label[index], among, partial(torch.bincount, minlength=len(self.classes)))
            shares = {"foreground_share": _share(foreground), "referred_share": 1 - accepted}
            yield self.row(file, int(counts.argmax()), *decision) | shares | {"expected_dice": expected}

    @property
    def _per_image(self) -> list[str]:
        return [name for name in super()._per_image if name != "suspected_classes"]

    def transposed(self) -> Self:
        maps = {name: each for name in _MAPS if (each := getattr(self, name)) is not None}
        return replace(
            self, **{name: join([one.transpose(-3, -1)[None] for one in each]) for name, each in maps.items()}
        )


def _share(marked: Tensor) -> float:
    return int(marked.count_nonzero()) / marked.numel()


def _mean(values: Tensor, among: Tensor) -> float:
    return float(_sum(values, among, partial(torch.sum, dtype=torch.float64))) / int(among.count_nonzero())


def _sum(values: Tensor, among: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The `total` of the chosen pixels' values. It is taken in parts, since a large image's would fill the memory."""
    parts = zip(values.flatten().split(BAND_VALUES), among.flatten().split(BAND_VALUES), strict=True)
    return torch.stack([total(part[chosen]) for part, chosen in parts]).sum(0)
