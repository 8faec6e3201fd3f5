"""The gate's measures of familiarity: -log(1 - cosine) to the nearest image of a bounded bank."""

import torch
from torch import Tensor

from surefoot.core.pipeline import Reference
from surefoot.posthoc.scores.features import FeatureScore, Tensors, unit
from surefoot.posthoc.scores.mahalanobis import Mahalanobis

_BANK = 2048


class Nearest(FeatureScore):
    """No score by itself: the gate fits it as one, and then searches it."""

    name = "nearest"

    @staticmethod
    def describe(reference: Reference) -> Tensors:
        return {"bank": unit(bank_rows(reference.features))}

    @staticmethod
    def search(fitted: Tensors, features: Tensor, barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The familiarity, and the nearest image's place. `barred` marks the (rows, bank) pairs that do not count."""
        cosines = _directions(fitted, features) @ fitted["bank"].T
        nearest, place = (cosines if barred is None else cosines.masked_fill_(barred, -1)).max(1)
        return -(1 - nearest).clamp(min=1e-5).log(), place


class WhitenedNearest(Nearest):
    """After whitening the spread within classes, which lets the directions that tell them apart count for more."""

    name = "whitened-nearest"

    @staticmethod
    def describe(reference: Reference) -> Tensors:
        fitted = {name: Mahalanobis.fitted(reference)[name] for name in ("origin", "whitening")}
        return fitted | {"bank": _directions(fitted, bank_rows(reference.features))}


def bank_rows(column: Tensor) -> Tensor:
    """The rows that a bank keeps, evenly spaced."""
    places = torch.arange(_BANK, device=column.device) * len(column) // _BANK
    return column if len(column) <= _BANK else column.index_select(0, places)


def _directions(fitted: Tensors, features: Tensor) -> Tensor:
    return unit((unit(features) - fitted["origin"]) @ fitted["whitening"] if "whitening" in fitted else features)
