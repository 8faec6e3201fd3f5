"""The gate's neighbour search. Familiarity is −log(1 − cosine) to a near neighbour in a bank of bounded size."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.predictions import FeatureSet
from surefoot.ood.features import FeatureScore, Tensors, unit
from surefoot.ood.mahalanobis import Mahalanobis

FURTHEST_RANK = 10  # a search may use any neighbour up to this one
SAME_IMAGE = 1 - 1e-5  # a cosine above this is that of an image with itself, but for rounding
_BANK = 2048


class Neighbours(NamedTuple):
    """What a search finds for each row."""

    familiarity: Tensor
    place: Tensor  # of the nearest entry of the bank
    cosine: Tensor  # with that entry


class Nearest(FeatureScore):
    """A bank of unit features. The gate fits and searches it, and it is not offered as a score of its own."""

    name = "nearest"

    def fit_features(self, reference: FeatureSet) -> Tensors:
        return {"bank": unit(bank_rows(reference.features))}

    def score_features(self, fitted: Tensors, features: Tensor) -> Tensor:
        return self.search(fitted, features, None).familiarity

    @staticmethod
    def search(fitted: Tensors, features: Tensor, ranks: Tensor | None, barred: Tensor | None = None) -> Neighbours:
        """Measure (rows, width) features against the bank.

        `ranks` holds two ranks, counted from 0: that of the neighbour to go by, and that for an image which is in the
        bank itself. Without it, the nearest entry counts. `barred` marks the (rows, bank) pairs that do not count.
        """
        cosines = _directions(fitted, features) @ fitted["bank"].T
        cosines = cosines if barred is None else cosines.masked_fill_(barred, -1)
        if ranks is None:
            nearest, place = cosines.max(1)
            return Neighbours(_familiarity(nearest), place, nearest)
        top, places = cosines.topk(min(FURTHEST_RANK + 1, len(fitted["bank"])))
        usual, past_itself = top.index_select(1, ranks).unbind(1)
        chosen = torch.where(top[:, 0] > SAME_IMAGE, past_itself, usual)
        return Neighbours(_familiarity(chosen), places[:, 0], top[:, 0])


class WhitenedNearest(Nearest):
    """A bank that is whitened by the covariance within classes, so directions that separate classes count more."""

    name = "whitened-nearest"

    def fit_features(self, reference: FeatureSet) -> Tensors:
        fitted = {name: Mahalanobis().fitted(reference)[name] for name in ("origin", "whitening")}
        return fitted | {"bank": _directions(fitted, bank_rows(reference.features))}


def bank_rows(column: Tensor) -> Tensor:
    """Return the rows that a bank keeps: all of them, or so many as fit, evenly spaced."""
    places = torch.arange(_BANK, device=column.device) * len(column) // _BANK
    return column if len(column) <= _BANK else column.index_select(0, places)


def _familiarity(cosines: Tensor) -> Tensor:
    return -(1 - cosines).clamp(min=1e-5).log()


def _directions(fitted: Tensors, features: Tensor) -> Tensor:
    return unit((unit(features) - fitted["origin"]) @ fitted["whitening"] if "whitening" in fitted else features)
