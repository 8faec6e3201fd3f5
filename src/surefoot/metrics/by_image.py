"""The answers on unknown images, kept by image, to tell afterwards which of them a threshold lets through."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.core.metric import Evaluation, Metric, Outcomes, Resampling

_SAMPLED = 128
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and never fall in step with an image's rows


class ByImage(Metric):
    """Detail `ranks_by_image`: the rows of `KeptAnswers`."""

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
    """For pixels, whose outcomes come a piece of one image at a time."""

    def sample(self, column: Tensor) -> Tensor:
        if len(column) <= _SAMPLED:
            return column
        return column[((torch.arange(_SAMPLED, device=column.device) * _GOLDEN).frac() * len(column)).long()]


@dataclass(frozen=True)
class KeptAnswers:
    """An entry for each answer that was kept."""

    positions: Tensor
    predicted: Tensor
    ranks: Tensor
    weights: Tensor  # how many answers each stands for
    accepted: Tensor

    @classmethod
    def of(cls, evaluation: Evaluation) -> "KeptAnswers":
        positions, predicted, ranks, weights = evaluation.details.get("ranks_by_image", torch.zeros(4, 0)).double()
        return cls(positions.long(), predicted.long(), ranks, weights, ranks >= evaluation.details["cut"])

    def share(self, among: Tensor, images: int) -> Tensor:
        """For each image, the share of its answers that are among these; 0 if it has none."""
        part, whole = (self.positions.bincount(each, images) for each in (self.weights * among, self.weights))
        return part.double() / whole.clamp(min=1)

    def surest(self, count: int) -> list[int]:
        """The images with the highest ranked answers."""
        return list(dict.fromkeys(self.positions[self.ranks.argsort(descending=True, stable=True)].tolist()))[:count]
