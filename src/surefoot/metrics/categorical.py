"""Reduces logits over classes to outcomes: each answer's class, confidence, NLL and Brier score."""

from functools import cache

import torch
from torch import Tensor

from surefoot.core.metric import Outcomes
from surefoot.core.odds import CLASS_MARK
from surefoot.core.tiles import LOG2_E, tiles

_MANY = 256  # from this many classes on, it is quicker to keep each answer's logits next to each other in memory
_LOWEST = -1e30  # stands in for the -inf of a class that is ruled out
_UNDERFLOW = 1e-30  # smaller sums of odds are computed again in log space


def categorical_outcomes(
    logits: Tensor, truth: Tensor | None, positions: Tensor, blocks: Tensor, has_void: bool = False
) -> Outcomes:
    """Compute the outcomes of some images or pixels, in one pass over their logits.

    Args:
        logits: (answers, classes), in any memory layout.
        truth: (answers,) class numbers, or None for unlabelled images.
        positions: (answers,), the position of each answer's image in its set.
        blocks: (answers,), the bootstrap block of each answer.
        has_void: Whether `truth` may hold -1. Such answers get a weight of 0.
    """
    by_class, summary = logits.T, logits.new_empty(5, len(logits))
    marks = torch.arange(len(by_class), dtype=logits.dtype, device=logits.device)[:, None] * CLASS_MARK
    for tile in tiles(by_class, *summary[:, None]):
        _summarise(marks, *tile)
    top, mark, total, others, squares = summary
    ties = total.sub_(others).round_().sub_(1)  # classes as likely as the top one, which were left out with it
    predicted, rank = mark.div_(CLASS_MARK).long(), others.add_(ties).log().neg_()
    if len(rank) and (not rank.is_cpu or others.amin() < _UNDERFLOW):  # a GPU redoes all, to avoid a sync
        far = (others < _UNDERFLOW).nonzero()[:, 0] if rank.is_cpu else torch.arange(len(rank), device=rank.device)
        rest = logits[far].scatter_(1, predicted[far, None], _LOWEST)
        rank[far] = (top[far] - rest.logsumexp(1)).where(others[far] < _UNDERFLOW, rank[far])
    confidence = others.add_(1).reciprocal()
    if truth is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    weights = None
    if has_void:
        void = truth.clamp(max=0)
        truth, weights = (truth - void).addcmul_(void, predicted, value=-1), void.float().add_(1)  # a finite loss
    shortfall = by_class.gather(0, truth[None])[0].sub_(top)
    nll = others.log_().sub_(shortfall)
    # With c the confidence, the sum of (p - y)² is c² × the squared odds, less 2 c × the true class's odds, plus 1.
    squared_odds = squares.add_(ties).add_(1)
    brier = squared_odds.mul_(confidence).sub_(_exp_(shortfall), alpha=2).mul_(confidence).add_(1).clamp_(min=0)

    @cache
    def probs() -> Tensor:
        if weights is None and logits.is_contiguous() and len(by_class) >= _MANY:
            return logits.softmax(1)
        return _exp_(by_class - top).mul_(confidence if weights is None else confidence * weights).T

    losses = {"nll": nll, "brier": brier}
    return Outcomes(
        confidence,
        rank,
        predicted == truth,
        predicted,
        positions,
        blocks,
        truth,
        losses,
        probs,
        logits,
        weights=weights,
    )


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each answer's class and confidence, from (answers, classes) logits. On maps, `max` is far slower."""
    outcomes = categorical_outcomes(logits, None, logits[:0, 0], logits[:0, 0])
    return outcomes.predicted, outcomes.confidence


def _summarise(marks: Tensor, logits: Tensor, *summary: Tensor) -> None:
    """Reduce (tiles, classes, answers) logits over the classes, writing into the five tensors of `summary`.

    They are the top logit, the mark that identifies its class, the sum of all classes' odds against the top class, the
    sum of those odds that are below 1, and the sum of their squares. Leaving the top class out of a sum is what keeps
    answers in order where their confidence rounds to 1.
    """
    top, mark, total, others, squares = summary
    # This copy is the only read from main memory. A short class axis goes outermost, where sums over it are quicker.
    odds = logits.clone(memory_format=torch.contiguous_format if logits.shape[1] < _MANY else torch.preserve_format)
    odds -= torch.amax(odds, 1, keepdim=True, out=top)
    torch.add(marks, odds, alpha=LOG2_E, out=odds)
    torch.amax(odds, 1, keepdim=True, out=mark)
    torch.sum(odds.exp2_(), 1, keepdim=True, out=total)
    torch.sum(odds.frac_(), 1, keepdim=True, out=others)
    torch.sum(odds.mul_(odds), 1, keepdim=True, out=squares)


def _exp_(values: Tensor) -> Tensor:
    """Exponentiate in place. On a CPU, this is nearly three times as quick as `exp_`."""
    return values.mul_(LOG2_E).exp2_()
