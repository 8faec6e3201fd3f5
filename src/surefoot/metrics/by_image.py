"""Keeps the answers on unknown images, so that the report can show which images a threshold lets through."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from surefoot.core.metric import Evaluation, Metric, Outcomes, Resampling

_SAMPLED = 128
_GOLDEN = (5**0.5 - 1) / 2  # its multiples modulo 1 are evenly spread, and do not line up with an image's rows


class ByImage(Metric):
    """Keeps every answer in the detail `ranks_by_image`, which `KeptAnswers` reads."""

    def update(self, outcomes: Outcomes) -> None:
        rank = outcomes.rank if outcomes.score is None else outcomes.score
        columns = [self.sample(column).float() for column in (outcomes.positions, outcomes.predicted, rank)]
        weight = torch.full_like(columns[0], len(rank) / max(1, len(columns[0])))
        self.keep(answers=torch.stack([*columns, weight], dim=1))

    def sample(self, column: Tensor) -> Tensor:
        return column

    def compute(self, resampling: Resampling) -> Evaluation:
        return Evaluation(details={"ranks_by_image": self.column("answers").T})


class SampledByImage(ByImage):
    """Keeps an evenly spread sample of each piece of an image's pixels."""

    def sample(self, column: Tensor) -> Tensor:
        return evenly_sampled(column)


def evenly_sampled(column: Tensor) -> Tensor:
    """Return an evenly spread sample of a run of pixels. Columns of one length give the same pixels."""
    if len(column) <= _SAMPLED:
        return column
    return column.index_select(0, _even_places(len(column), column.device))


@lru_cache(maxsize=8)
def _even_places(length: int, device: torch.device) -> Tensor:
    return ((torch.arange(_SAMPLED, device=device) * _GOLDEN).frac() * length).long()


@dataclass(frozen=True)
class KeptAnswers:
    """The answers that `ByImage` kept, with an entry for each."""

    positions: Tensor
    predicted: Tensor
    ranks: Tensor
    weights: Tensor  # how many answers each stands for
    accepted: Tensor

    @classmethod
    def of(cls, evaluation: Evaluation) -> "KeptAnswers":
        """Read them from the evaluation of a mix, whose `cut` decides which are accepted."""
        positions, predicted, ranks, weights = evaluation.details.get("ranks_by_image", torch.zeros(4, 0)).double()
        return cls(positions.long(), predicted.long(), ranks, weights, ranks >= evaluation.details["cut"])

    def share(self, among: Tensor, images: int) -> Tensor:
        """For each image, return the share of its answers that the mask `among` marks, or 0 if it has none."""
        part, whole = (self.positions.bincount(each, images) for each in (self.weights * among, self.weights))
        return part.double() / whole.clamp(min=1)

    def surest(self, count: int) -> list[int]:
        """Return the positions of the `count` images that have the highest-ranked answers."""
        return list(dict.fromkeys(self.positions[self.ranks.argsort(descending=True, stable=True)].tolist()))[:count]
