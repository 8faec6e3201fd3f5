"""The gate's neighbour search. Familiarity is −log(1 − cosine) to a near neighbour in a bank of bounded size."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.odds import top_class
from surefoot.core.predictions import FeatureSet
from surefoot.ood.features import FeatureScore, Tensors, unit
from surefoot.ood.mahalanobis import Mahalanobis

FURTHEST_RANK = 10  # a search may use any neighbour up to this one
SAME_IMAGE = 1 - 1e-5  # a cosine above this is that of an image with itself, but for rounding
_BANK = 2048
_MANY_ROWS = 256
_ROWS, _GROUP = 512, 16  # the rows that a CPU searches at a time, and the entries that it first takes as one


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
        directions, bank = _directions(fitted, features), fitted["bank"]
        # A guard's work on a few images may be recorded, exported or on a GPU, and must then read no value back.
        if directions.is_cpu and not torch.compiler.is_compiling() and len(directions) > _MANY_ROWS:
            usual_rank, rank_past_itself = (0, 0) if ranks is None else ranks.tolist()
            top, places = _highest_in_parts(directions, bank, usual_rank + 1, barred)
            chosen = top[:, -1].clone()
            if rank_past_itself != usual_rank and (itself := top[:, 0] > SAME_IMAGE).any():
                own = None if barred is None else barred[itself]
                chosen[itself] = _highest_in_parts(directions[itself], bank, rank_past_itself + 1, own)[0][:, -1]
            return Neighbours(_familiarity(chosen), places, top[:, 0])
        cosines = directions @ bank.T
        cosines = cosines if barred is None else cosines.masked_fill_(barred, -1)
        top, places = cosines.max(1, keepdim=True) if ranks is None else cosines.topk(min(FURTHEST_RANK + 1, len(bank)))
        chosen = top[:, 0]
        if ranks is not None:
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


def _highest_in_parts(directions: Tensor, bank: Tensor, count: int, barred: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each row's `count` highest cosines, and the place of its nearest entry, on a CPU.

    All the cosines at once would take 8 KB for each row, and so can a new buffer for each part.
    """
    top, buffer = directions.new_empty(len(directions), count), directions.new_empty(_ROWS, len(bank))
    places = torch.empty_like(top, dtype=torch.int64)
    for start in range(0, len(directions), _ROWS):
        part = directions[rows := slice(start, start + _ROWS)]
        cosines = torch.mm(part, bank.T, out=buffer[: len(part)])
        cosines = cosines if barred is None else cosines.masked_fill_(barred[rows], -1)
        if count == 1:
            places[rows] = top_class(cosines)
            top[rows] = cosines.gather(1, places[rows])
        else:
            top[rows], places[rows] = _highest_by_groups(cosines, count) if len(bank) == _BANK else cosines.topk(count)
    return top, places[:, 0]


def _highest_by_groups(cosines: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Do what `topk` does, several times as quickly on a CPU, by looking only into the groups with the highest."""
    groups = cosines.shape[1] // _GROUP
    best = cosines.view(-1, _GROUP, groups).amax(1).topk(count).indices
    candidates = (best[:, :, None] + groups * torch.arange(_GROUP)).flatten(1)
    top, among = cosines.gather(1, candidates).topk(count)
    return top, candidates.gather(1, among)


def _familiarity(cosines: Tensor) -> Tensor:
    return -(1 - cosines).clamp(min=1e-5).log()


def _directions(fitted: Tensors, features: Tensor) -> Tensor:
    return unit((unit(features) - fitted["origin"]) @ fitted["whitening"] if "whitening" in fitted else features)
