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

_CHUNK = 1 << 18  # logits; what a processor's cache holds through the steps below
_LOWEST = -1e30  # stands in for the -inf of a class that is ruled out
_LOG2_E = math.log2(math.e)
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
    by_class = logits.T
    odds, summary = torch.empty_like(by_class), logits.new_empty(4, len(logits))
    for parts in zip(*(each.split(step, dim=1) for each in (by_class, odds, summary)), strict=True):
        _summarise(*parts)

    def counted(values: Tensor) -> Tensor:
        return values if among is None else values.index_select(-1, among)

    top, negated, others, squares = map(counted, summary)
    predicted, rank = negated.neg_().long(), others.log().neg_()
    if len(rank) and others.amin() < _UNDERFLOW:
        far = (others < _UNDERFLOW).nonzero()[:, 0]
        rest = logits[far if among is None else among[far]].scatter_(1, predicted[far, None], _LOWEST)
        rank[far] = top[far] - rest.logsumexp(1)
    total = others + 1
    confidence = total.reciprocal()
    if truth is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    columns = truth if among is None else truth.new_zeros(len(logits)).scatter_(0, among, truth)
    nll = (top - counted(by_class.gather(0, columns[None])[0])).add_(total.log_())
    brier = squares.add_(1).mul_(confidence.square()).add_(1).sub_(nll.mul(-_LOG2_E).exp2_(), alpha=2).clamp_(min=0)

    @cache
    def probs() -> Tensor:
        return counted(odds).scatter_(0, predicted[None], 1.0).mul_(confidence).T

    losses = {"nll": nll, "brier": brier}
    return Outcomes(confidence, rank, predicted == truth, predicted, positions, blocks, truth, losses, probs)


def _summarise(logits: Tensor, odds: Tensor, summary: Tensor) -> None:
    """From (classes, answers) logits, fills in each class's odds against the top one, whose own are left at 0.

    The summary's rows are the top logit, minus its class, the summed odds, and their summed squares. Leaving the top
    class out of the sum is what keeps answers in order where their confidence rounds to 1.
    """
    top, negated, others, squares = summary
    torch.sub(logits, torch.amax(logits, 0, out=top), out=odds)
    # The first class that falls short by 0. This is several times quicker than argmax, as exp2 is than exp.
    classes = torch.arange(0, -len(logits), -1, dtype=logits.dtype, device=logits.device)[:, None]
    scratch = torch.add(classes, odds, alpha=-_LOWEST)
    torch.amax(scratch, 0, out=negated)
    odds.mul_(_LOG2_E).exp2_().scatter_(0, negated.neg().long()[None], 0.0)
    torch.sum(odds, 0, out=others)
    torch.sum(torch.mul(odds, odds, out=scratch), 0, out=squares)
