"""What tasks share whose answer is a distribution over classes, for an image or for each of its pixels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Raw
from surefoot.core.tally import Outcomes
from surefoot.core.task import Task
from surefoot.methods.mixture import mix

_CHUNK = 1 << 18  # logits; what a processor's cache holds through the steps below
_LOWEST = -1e30  # stands in for the -inf of a class that is ruled out
_UNDERFLOW = 1e-30  # odds below this are summed again, as logarithms


@dataclass(frozen=True)
class Categorical(Task):
    def merge(self, passes: Iterable[Raw], batch: Batch) -> Output:
        return mix(passes)


def categorical_outcomes(
    logits: Tensor, truth: Tensor | None, positions: Tensor, blocks: Tensor, among: Tensor | None = None
) -> Outcomes:
    """From (answers, classes) logits, in any memory layout.

    `among` picks the answers that count; `truth`, `positions` and `blocks` are then of those alone.
    """
    step = max(1, _CHUNK // logits.shape[1]) if logits.is_cpu else len(logits)
    summary = logits.new_empty(4, len(logits))
    for part, into in zip(logits.T.split(step, dim=1), summary.split(step, dim=1), strict=True):
        _summarise(part, *into)
    top, negated, others, squares = summary if among is None else (row.index_select(0, among) for row in summary)
    predicted, rank = negated.neg_().long(), others.log().neg_()
    if len(rank) and others.amin() < _UNDERFLOW:
        far = (others < _UNDERFLOW).nonzero()[:, 0]
        rest = logits[far if among is None else among[far]].scatter_(1, predicted[far, None], _LOWEST)
        rank[far] = top[far] - rest.logsumexp(1)
    confidence = (others + 1).reciprocal_()
    if truth is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    true_logits = logits.gather(1, truth[:, None])[:, 0] if among is None else logits[among, truth]
    nll = (top - true_logits).add_(others.log1p())
    brier = squares.add_(1).mul_(confidence.square()).add_(1).sub_(nll.neg().exp_(), alpha=2).clamp_(min=0)

    @cache
    def probs() -> Tensor:
        counted = logits.T if among is None else logits.T.index_select(1, among)
        return (counted - top).exp_().mul_(confidence).T

    losses = {"nll": nll, "brier": brier}
    return Outcomes(confidence, rank, predicted == truth, predicted, positions, blocks, truth, losses, probs)


def _summarise(logits: Tensor, top: Tensor, negated: Tensor, others: Tensor, squares: Tensor) -> None:
    """From (classes, answers): the top logit, minus its class, and the other classes' summed odds and their squares.

    Leaving the top class out of the sum is what keeps answers in order where their confidence rounds to 1.
    """
    odds = logits - torch.amax(logits, 0, out=top)
    # The first class whose odds are 0. This is several times quicker than argmax across channels.
    classes = torch.arange(0, -len(logits), -1, dtype=logits.dtype, device=logits.device)[:, None]
    torch.amax(torch.add(classes, odds, alpha=-_LOWEST), 0, out=negated)
    odds.exp_().scatter_(0, negated.neg().long()[None], 0.0)
    torch.sum(odds, 0, out=others)
    torch.sum(odds.mul_(odds), 0, out=squares)
