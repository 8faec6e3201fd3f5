"""What tasks share whose answer is a distribution over classes, for an image or for each of its pixels."""

import math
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

_CHUNK = 1 << 19  # logits; what a processor's cache holds through the steps below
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
    step = max(1, _CHUNK // logits.shape[1]) if logits.is_cpu else max(1, len(logits))
    by_class, summary = logits.T, logits.new_empty(5, len(logits))
    labels = torch.zeros(len(logits), dtype=torch.int64, device=logits.device) if truth is None or among is not None else truth
    if truth is not None and among is not None:
        labels.scatter_(0, among, truth)
    for parts in zip(*(each.split(step, dim=1) for each in (by_class, labels[None], summary)), strict=True):
        _summarise(*parts)

    def counted(values: Tensor) -> Tensor:
        return values if among is None else values.index_select(-1, among)

    top, negated, shortfall, others, squares = map(counted, summary)
    predicted, rank = negated.neg_().long(), others.log().neg_()
    if len(rank) and others.amin() < _UNDERFLOW:
        far = (others < _UNDERFLOW).nonzero()[:, 0]
        rest = logits[far if among is None else among[far]].scatter_(1, predicted[far, None], _LOWEST)
        rank[far] = top[far] - rest.logsumexp(1)
    confidence = others.add_(1).reciprocal()
    if truth is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    nll = others.log_().sub_(shortfall)
    brier = squares.add_(1).mul_(confidence).sub_(_exp_(shortfall), alpha=2).mul_(confidence).add_(1).clamp_(min=0)

    @cache
    def probs() -> Tensor:
        return _exp_(counted(by_class) - top).mul_(confidence).T

    losses = {"nll": nll, "brier": brier}
    return Outcomes(confidence, rank, predicted == truth, predicted, positions, blocks, truth, losses, probs)


def _summarise(logits: Tensor, labels: Tensor, summary: Tensor) -> None:
    """Fills in the summary of (classes, answers) logits: the top logit; minus its class; the true logit less the top
    one; and the sum of the other classes' odds against the top one, and of their squares.

    Leaving the top class out of the sum is what keeps answers in order where their confidence rounds to 1.
    """
    top, negated, shortfall, others, squares = summary
    odds = logits.clone(memory_format=torch.contiguous_format)  # the one read from main memory
    odds -= torch.amax(odds, 0, out=top)
    torch.gather(odds, 0, labels, out=shortfall[None])
    # The first class that falls short by 0. This is several times quicker than argmax.
    classes = torch.arange(0, -len(odds), -1, dtype=odds.dtype, device=odds.device)[:, None]
    torch.amax(torch.add(classes, odds, alpha=-_LOWEST), 0, out=negated)
    _exp_(odds).scatter_(0, negated.neg().long()[None], 0.0)
    torch.sum(odds, 0, out=others)
    torch.sum(odds.mul_(odds), 0, out=squares)


def _exp_(values: Tensor) -> Tensor:
    """In place, and nearly three times as quick as torch's own on a CPU."""
    return values.mul_(math.log2(math.e)).exp2_()
