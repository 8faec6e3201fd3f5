"""Bounding the error among accepted answers at another prevalence than that of the labelled images.

That error is wrong / (wrong + right), where each is a share of all images: the prevalence times its share of the
positives, plus the rest times its share of the negatives. Those four shares do not depend on the mix of classes. So the
wrong ones are bounded from above and the right ones from below, with the risk divided among the four.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from surefoot.conformal.bounds import Array, upper_bound
from surefoot.conformal.promises import ScoredAnswers

# Each side's shares of the risk. The right answers are many, so their bound is tight even at a small risk.
_WRONG_RISK, _RIGHT_RISK = 0.45, 0.05
_EVERYTHING = np.array([-np.inf])  # the one threshold that even an answer which is referred anyway reaches


@dataclass(frozen=True)
class AnswersAtPrevalence(ScoredAnswers):
    """Answers whose weights give the mix in use, for planning a test. The test itself is on `sides`."""

    sides: Sequence[ScoredAnswers] = ()  # all the answers on the negatives, and on the positives
    mix: Sequence[float] = ()  # the share of each side in use

    def error_bounds(self, thresholds: Array, rest: ScoredAnswers, risk: float) -> Array:
        assert isinstance(rest, AnswersAtPrevalence)
        wrong, right = np.zeros((2, len(thresholds)))
        for share, own, other in zip(self.mix, self.sides, rest.sides, strict=True):
            largest = np.maximum(own.largest(_EVERYTHING), other.largest(_EVERYTHING))
            own_wrong, own_right = (own.shares(each, thresholds, largest) for each in (own.wrong, 1 - own.wrong))
            total = np.broadcast_to(own.shares(np.ones(1), _EVERYTHING, largest), own_wrong.shape)
            wrong += share * upper_bound(own_wrong, total, own.single, risk * _WRONG_RISK).max(0)
            right += share * (1 - upper_bound(total - own_right, total, own.single, risk * _RIGHT_RISK).max(0))
        return wrong / (wrong + right)


def answers_at_prevalence(
    prevalence: float,
    is_positive: NDArray[np.bool_],
    columns: Sequence[Array],
    kept: NDArray[np.bool_],
    images: NDArray[np.int64],
    groups: NDArray[np.int64],
    single: bool,
) -> AnswersAtPrevalence:
    """`is_positive` marks the answers whose true class is the positive one. The rest is as in `ScoredAnswers.of`."""
    masks, mix = (~is_positive, is_positive), (1 - prevalence, prevalence)
    scored = [np.where(kept, columns[0], -np.inf), *columns[1:]]
    sides = [
        ScoredAnswers.of([each[mask] for each in scored], mask[mask], images[mask], groups, single) for mask in masks
    ]
    weights = np.array([share / max(1, mask.sum()) for share, mask in zip(mix, masks, strict=True)])
    weights = (weights / weights.max())[is_positive[kept].astype(int)]
    plain = AnswersAtPrevalence.of(columns, kept, images, groups, single)
    pooled = None if plain.pooled is None else plain.pooled * weights
    return replace(plain, weights=plain.weights * weights, pooled=pooled, sides=sides, mix=mix)
