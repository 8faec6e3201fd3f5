"""The distance to the k-th nearest familiar image, on unit features (Sun et al. 2022). The search is exact."""

import math

import torch
from torch import Tensor

from surefoot.core.predictions import FeatureSet
from surefoot.ood.features import FeatureScore, Tensors, unit

_CHUNK = 7 << 20  # similarities in memory at a time
_GROUP = 16


class Knn(FeatureScore):
    name = "knn"
    needs_every_class = True
    keeps_features = True

    @staticmethod
    def fit_features(reference: FeatureSet) -> Tensors:
        return {"bank": unit(reference.features)}

    @staticmethod
    def score_features(fitted: Tensors, features: Tensor) -> Tensor:
        return -kth_distance(fitted["bank"], features, neighbours(len(fitted["bank"])))


def neighbours(images: int) -> float:
    """k: the paper's 50 in 50,000, in proportion. It is not rounded, so that folds of like size share a scale."""
    return min(max(images / 1000, 1), 50)


def kth_distance(bank: Tensor, features: Tensor, k: float) -> Tensor:
    """From (rows, width) features to a bank of unit ones. A fractional k lies between two neighbours."""
    queries = unit(features)
    # An exported graph cannot loop over a batch of unknown size.
    chunks = [queries] if torch.compiler.is_exporting() else queries.split(max(1, _CHUNK // len(bank)))
    places = torch.cat([_highest(chunk @ bank.T, math.ceil(k))[:, math.floor(k) - 1 :] for chunk in chunks])
    # Taken anew, since 2 - 2 cos loses the digits of a short distance.
    distances = [torch.linalg.vector_norm(bank[place] - queries, dim=1) for place in places.unbind(1)]
    return distances[0] + k % 1 * (distances[-1] - distances[0])


def _highest(values: Tensor, count: int) -> Tensor:
    """`topk`'s indices, sooner: the best values can only be in the groups with the best maxima, or left over."""
    width = values.shape[1]
    groups = width // _GROUP
    if groups < 8 * count:
        return values.topk(count).indices
    maxima = values[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1)
    starts = torch.arange(_GROUP, device=values.device)[:, None] * groups
    places = (maxima.topk(count, sorted=False).indices[:, None] + starts).flatten(1)
    left = torch.arange(groups * _GROUP, width, device=values.device)
    places = torch.cat([places, left.expand(values.shape[0], -1)], 1)
    return places.gather(1, values.gather(1, places).topk(count).indices)
