"""Converting between logits and log-odds. Log-odds still rank answers whose probabilities round to 0 or 1."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.core.tiles import LOG2_E

RULED_OUT = -1e4  # stands in for the log-odds of a class whose probability is 0
NEGLIGIBLE = -80.0  # a floor for log-probabilities. Much below it, `exp` underflows and is many times slower.
# On maps, argmax is several times slower than amax. So the top logit is subtracted, and each class adds this tiny mark
# times its number. Rounding swallows the mark everywhere but at the top class's 0, and amax then finds it there.
CLASS_MARK = -(2.0**-80)
_MANY_LOGITS = 1 << 16  # from here on, NumPy's quicker argmax is worth more than keeping a guard's work recordable


def top_class(logits: Tensor) -> Tensor:
    """Return the argmax of (rows, classes, *spatial) logits as (rows, 1, *spatial). In a tie the first class wins."""
    if logits.dim() == 2:
        is_eager = logits.is_cpu and logits.dtype == torch.float32 and not torch.compiler.is_compiling()
        if is_eager and logits.numel() >= _MANY_LOGITS and logits.is_contiguous():
            return torch.from_numpy(logits.numpy(force=True).argmax(1))[:, None]
        return logits.max(1, keepdim=True).indices
    marked = (logits - logits.amax(1, keepdim=True)).add_(_classes(logits) * CLASS_MARK)
    return (marked.amax(1, keepdim=True) / CLASS_MARK).long().clamp(0, logits.shape[1] - 1)  # NaN is reported later


def _classes(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (logits.dim() - 2))


def exp_(values: Tensor) -> Tensor:
    """Do what `Tensor.exp_` does, more quickly on a CPU. Values below `NEGLIGIBLE` count as that."""
    return values.clamp_(min=NEGLIGIBLE).mul_(LOG2_E).exp2_()


def log_sum_exp(values: Tensor) -> Tensor:
    """Do what `logsumexp(1)` does, more quickly on a CPU. The highest value along that axis must be finite."""
    top = values.amax(1, keepdim=True)
    return exp_(values - top).sum(1).log() + top[:, 0]


class Odds(NamedTuple):
    """Logits, split into the top class and each other class's log-odds against it."""

    others: Tensor  # (rows, classes, *spatial). The top class's own entry is set far below all the others.
    top: Tensor  # (rows, 1, *spatial) class numbers

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        top = top_class(logits)
        return cls((logits - logits.gather(1, top)).clamp_(min=RULED_OUT).scatter_(1, top, 10 * RULED_OUT), top)

    @property
    def is_top(self) -> Tensor:
        return _classes(self.others) == self.top

    @property
    def against(self) -> Tensor:
        """The (rows, 1, *spatial) log-odds against the top class: log((1 - p) / p), where p is its probability."""
        return log_sum_exp(self.others)[:, None]


def top_log_odds(logits: Tensor) -> Tensor:
    """Return the (rows, *spatial) log-odds of the top class against all the others."""
    return -Odds.of(logits).against[:, 0]


def log_odds_of_class(logits: Tensor, number: int) -> Tensor:
    """Return the (rows,) log-odds of one class against all the others, from (rows, classes) logits."""
    logits = logits.clamp(min=RULED_OUT)
    return logits[:, number] - torch.cat([logits[:, :number], logits[:, number + 1 :]], 1).logsumexp(1)


def all_log_odds(logits: Tensor) -> Tensor:
    """Return each class's log-odds against all the others. Both the logits and the result are (rows, classes)."""
    odds = Odds.of(logits)
    against = odds.against
    log_probs = odds.others - against.exp().log1p_()
    return (log_probs - exp_(log_probs.clone()).neg_().log1p_()).scatter_(1, odds.top, -against)


def log_odds_of_pair(logits: Tensor) -> Tensor:
    """Return the log-odds of the second class, from the (rows, 2, *spatial) logits of a pair such as (wrong, right)."""
    return logits[:, 1] - logits[:, 0]


def pair_of_logits(log_odds: Tensor) -> Tensor:
    """Return (rows, 2, *spatial) logits whose second class has these log-odds. It inverts `log_odds_of_pair`."""
    return torch.stack([torch.zeros_like(log_odds), log_odds], dim=1)
