"""The mean of several passes' or members' probabilities, and how much they disagree."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from surefoot.core.odds import NEGLIGIBLE
from surefoot.core.predictions import Predictions
from surefoot.core.tiles import LEAST_POWER, LOG2_E, tiles

_SCALE = 2.0**32  # keeps the smallest probabilities from underflowing


def entropy(log_probs: Tensor, dim: int = 1) -> Tensor:
    """Return the entropy in nats along `dim`. A class whose log-probability is -inf adds next to nothing."""
    floored = log_probs.clamp(min=NEGLIGIBLE)
    return -(floored * LOG2_E).exp2_().mul_(floored).sum(dim)


def with_absent_class(log_odds: Tensor) -> Tensor:
    """Turn (passes, N, labels, *spatial) log-odds of sigmoids into logits for `mix`, of the classes (absent, present).

    The labels then count as a further spatial axis.
    """
    return torch.stack([torch.zeros_like(log_odds), log_odds], 2)


def mix(passes: Iterable[Tensor], information: bool = True, votes: bool = False) -> Predictions:
    """Average the probabilities of several passes or members, keeping only running sums in memory.

    Args:
        passes: Chunks of (passes, N, classes, *spatial) logits.
        information: Also compute the (N, *spatial) mutual information, in nats.
        votes: Also count the passes that predict each class. The extras then hold `votes` and the number of `passes`.

    Returns:
        Predictions whose logits are the log of the mean probabilities. A single pass is returned as it is.
    """
    chunks = iter(passes)
    first, second = next(chunks), next(chunks, None)
    if second is None and len(first) == 1:
        return Predictions(first[0].float())
    count, shape = 0, (first.shape[2], first.shape[1], *first.shape[3:])
    sums = {"total": first.new_zeros(shape, dtype=torch.float32)}
    sums |= {"votes": torch.zeros_like(sums["total"])} if votes else {}
    sums |= {"certainty": torch.zeros_like(sums["total"][:1])} if information else {}
    for logits in chain([first] if second is None else [first, second], chunks):
        # With the classes outermost, each step is a plain pass over long rows, whatever the number of classes.
        rows = logits.float().movedim(2, 1).flatten(2)
        for tile, *parts in tiles(rows, *(each.flatten(1) for each in sums.values()), narrowest=256):
            _add(tile, **dict(zip(sums, parts, strict=True)))
        count += len(logits)
    mean = sums["total"].clamp_(min=_SCALE * count * 2**-126).div_(_SCALE * count).log_().movedim(0, 1)
    disagreement = (entropy(mean) + sums["certainty"][0] / count).clamp_(min=0) if information else None
    extras = {"votes": sums["votes"].movedim(0, 1), "passes": count} if votes else {}
    return Predictions(mean, mutual_information=disagreement, extras=extras)


def _add(logits: Tensor, total: Tensor, votes: Tensor | None = None, certainty: Tensor | None = None) -> None:
    """Add (tiles, passes, classes, width) logits to the running sums. `certainty` sums the negative entropies."""
    powers = logits.contiguous() if logits.stride(-1) > 1 else logits
    powers = (powers - powers.amax(2, keepdim=True)).mul_(LOG2_E).clamp_(min=LEAST_POWER)
    odds = powers.exp2_() if certainty is None else powers.exp2()
    whole = odds.sum(2, keepdim=True)
    if certainty is not None:
        certainty += (powers.mul_(odds).sum(2, keepdim=True) / (whole * LOG2_E) - whole.log()).sum(1)
    if logits.shape[1] == 1:
        total.addcmul_(odds[:, 0], _SCALE / whole[:, 0])
    else:
        total += (odds * (_SCALE / whole)).sum(1)
    if votes is not None:
        for each in odds.floor_().unbind(1):  # 1 for the top class, and 0 for the others
            votes += each
