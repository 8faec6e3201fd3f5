"""Between logits and log-odds, which keep answers apart where probabilities round to 0 and 1."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.core.tiles import LOG2_E

RULED_OUT = -1e4  # stands in for the log-odds of a class that has none
NEGLIGIBLE = -80.0  # as a logarithm. Much below it `exp` underflows, which is many times slower.
# Several times quicker than argmax: each class adds its own tiny mark, which only the top one's 0 does not absorb.
CLASS_MARK = -(2.0**-80)


def top_class(logits: Tensor) -> Tensor:
    """(rows, 1, *spatial): the first of the likeliest."""
    if logits.dim() == 2:
        return logits.max(1, keepdim=True).indices
    marked = (logits - logits.amax(1, keepdim=True)).add_(_classes(logits) * CLASS_MARK)
    return (marked.amax(1, keepdim=True) / CLASS_MARK).long().clamp(0, logits.shape[1] - 1)  # NaN is reported later


def _classes(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (logits.dim() - 2))


class Odds(NamedTuple):
    others: Tensor  # (rows, classes, *spatial): each class's log-odds against the top one, whose own place is far below
    top: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        top = top_class(logits)
        return cls((logits - logits.gather(1, top)).clamp_(min=RULED_OUT).scatter_(1, top, 10 * RULED_OUT), top)

    @property
    def is_top(self) -> Tensor:
        return _classes(self.others) == self.top

    @property
    def against(self) -> Tensor:
        """log((1 - p) / p) of the top class, as (rows, 1, *spatial)."""
        second = self.others.amax(1, keepdim=True)
        return (self.others - second).clamp_(min=NEGLIGIBLE).mul_(LOG2_E).exp2_().sum(1, keepdim=True).log() + second


def top_log_odds(logits: Tensor) -> Tensor:
    """(rows, *spatial): of the top class against all the others."""
    return -Odds.of(logits).against[:, 0]


def log_odds_of_pair(logits: Tensor) -> Tensor:
    """Of the second of two classes, such as (wrong, right)."""
    return logits[:, 1] - logits[:, 0]


def pair_of_logits(log_odds: Tensor) -> Tensor:
    """(rows, 2, *spatial), which `log_odds_of_pair` undoes."""
    return torch.stack([torch.zeros_like(log_odds), log_odds], dim=1)
