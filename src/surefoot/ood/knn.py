"""The nearest-neighbour score, and its exact search."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot.core.estimator import Inapplicable
from surefoot.core.predictions import FeatureSet
from surefoot.ood.features import FeatureScore, Tensors, unit

# The most similarities and rows at a time. Each product reads the whole bank, so one of a few rows is slow.
_MOST_VALUES, _MOST_ROWS = 1 << 25, 1024
_GROUP = 16  # similarities that `_highest` rules out together


class KNN(FeatureScore):
    """Minus the distance to the k-th nearest familiar image (Sun et al. 2022).

    Features are scaled to length 1, and the search is exact. `fit` keeps all the features, and needs no labels.

    Args:
        k: Which neighbour counts. A fractional k lies between two. By default it is the number of familiar images over
            1,000, as in the paper, but at least 1 and at most 50.

    Attributes:
        k_: The k that is used.

    Example:
        >>> import torch
        >>> from surefoot import ood
        >>> labels = torch.arange(200) % 2
        >>> features = torch.eye(8)[labels] + torch.randn(200, 8) / 20
        >>> fitted = ood.KNN(k=5).fit(features=features)
        >>> familiar, unknown = fitted.score_samples(features=torch.eye(8)[[0, 7]])
        >>> bool(familiar > unknown)
        True
    """

    name = "knn"
    needs_every_class = True
    keeps_features = True

    def __init__(self, k: float | None = None) -> None:
        self.k = k

    def check_params(self) -> None:
        self._check_number("k")

    @property
    def k_(self) -> float:
        self._check_fitted()
        assert isinstance(self.stage_, KNN)
        return self.stage_._k_among(len(self.stage_.tensors["0/bank"]))

    def fit_features(self, reference: FeatureSet) -> Tensors:
        if not 1 <= self._k_among(images := len(reference.features)) <= images:
            raise Inapplicable(f"k is {self.k}, and must lie between 1 and the {images:,} images that it is fitted on")
        return {"bank": unit(reference.features)}

    def score_features(self, fitted: Tensors, features: Tensor) -> Tensor:
        return -kth_distance(fitted["bank"], features, self._k_among(len(fitted["bank"])))

    def _k_among(self, images: int) -> float:
        """Return k. The default is not rounded, so that folds of similar size give scores on one scale."""
        return min(max(images / 1000, 1), 50) if self.k is None else self.k


def kth_distance(bank: Tensor, features: Tensor, k: float) -> Tensor:
    """Return the distance from each row of features, scaled to length 1, to its k-th nearest row of the bank."""
    queries = unit(features)
    places = torch.cat([_highest(each, math.ceil(k))[:, math.floor(k) - 1 :] for each in _similarities(queries, bank)])
    # The distances are computed directly, since 2 - 2 cos loses the digits of a short distance.
    distances = [torch.linalg.vector_norm(bank[place] - queries, dim=1) for place in places.unbind(1)]
    return distances[0] + k % 1 * (distances[-1] - distances[0])


def _similarities(queries: Tensor, bank: Tensor) -> Iterator[Tensor]:
    """Yield the cosines with the bank for some queries at a time. Each part overwrites the one before it."""
    rows = max(1, min(_MOST_ROWS, _MOST_VALUES // len(bank)))
    if torch.compiler.is_exporting() or len(queries) <= rows:  # a graph cannot loop over a batch of unknown size
        yield queries @ bank.T
        return
    buffer = queries.new_empty(rows, len(bank))
    for part in queries.detach().split(rows):
        yield torch.mm(part, bank.detach().T, out=buffer[: len(part)])


def _highest(values: Tensor, count: int) -> Tensor:
    """Return the indices of `topk`, but faster, by searching only the groups of columns with the highest maxima."""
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
