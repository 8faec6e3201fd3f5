"""Reduces logits over classes to outcomes: each answer's class, confidence, NLL and Brier score."""

import math
from functools import cache, lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.metric import Outcomes
from surefoot.core.odds import top_class
from surefoot.core.tiles import LOG2_E, empty_like

_MANY = 256  # from this many classes on, it is quicker to keep each answer's logits next to each other in memory
_WIDEST_MARGIN = 1e6  # a larger lead of the top logit, such as over classes that are ruled out, counts as this


class Softmax(NamedTuple):
    """The softmax of (runs, classes, answers) logits, with the top class set apart.

    Leaving that class out of the sums is what keeps answers in order where their confidence rounds to 1. Every field
    but `others` is (runs, 1, answers). The last four are None without a truth.
    """

    others: Tensor  # the probabilities, with 0 for the top class, and for every class of a void answer
    predicted: Tensor  # in a tie, the first class
    confidence: Tensor
    rank: Tensor  # the log-odds of the confidence
    truth: Tensor | None = None  # a void answer has its predicted class here, so that its losses are finite
    true_probability: Tensor | None = None
    nll: Tensor | None = None
    weights: Tensor | None = None  # 0 for a void answer and 1 for the others; None if none can be void

    @classmethod
    def of(cls, logits: Tensor, truth: Tensor | None, has_void: bool = False, divisor: float = 1) -> Self:
        """Compute it for `logits / divisor`, in any memory layout. With `has_void`, the truth may hold -1."""
        odds, predicted = _against_top_class(logits)
        weights = None
        if truth is not None and has_void:
            is_labelled = truth >= 0
            truth, weights = truth.where(is_labelled, predicted), is_labelled.to(logits.dtype)
        shortfall = _take_and_clear(odds, truth, predicted)
        # The other classes' odds are multiplied by the power of 2 that brings the largest to 2, lest all underflow.
        power = torch.rsub(odds.amax(1, keepdim=True).clamp_(min=-_WIDEST_MARGIN * divisor), 1, alpha=LOG2_E / divisor)
        rest = torch.add(power, odds, alpha=LOG2_E / divisor, out=odds).exp2_().sum(1, keepdim=True)
        rank = power.sub(rest.clamp(min=1).log2_()).div_(LOG2_E)
        scale = power.neg_().exp2_()
        total = rest.mul_(scale).add_(1)
        confidence = total.reciprocal()
        others = odds.mul_(scale.mul_(confidence) if weights is None else scale.mul_(confidence).mul_(weights))
        if shortfall is None:
            return cls(others, predicted, confidence, rank)
        nll = total.log_().sub_(shortfall, alpha=1 / divisor)
        probability = _exp_(shortfall, divisor).mul_(confidence)
        return cls(others, predicted, confidence, rank, truth, probability, nll, weights)

    def brier_without_others(self) -> Tensor:
        """Return each answer's Brier score, less the sum of the squares of `others`."""
        assert self.true_probability is not None
        return torch.rsub(self.true_probability, 1, alpha=2).addcmul_(self.confidence, self.confidence).clamp_(min=0)


def _against_top_class(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy of (runs, classes, answers) logits with the top one subtracted, and its class."""
    # A class axis that is short goes outermost, where reductions over it are quicker.
    is_long = logits.shape[1] >= _MANY and logits.stride(1) == 1
    odds = empty_like(logits.mT).mT if is_long else empty_like(logits)
    if not logits.is_cpu:
        top, predicted = logits.max(1, keepdim=True)
    elif is_long:
        predicted = top_class(logits.mT.flatten(0, 1)).view(len(logits), 1, -1)
        top = logits.gather(1, predicted)
    else:
        # On a CPU, `max` with indices is many times slower than pooling with the answers as channels, which are last.
        logits = odds.copy_(logits)
        pooled = functional.max_pool2d(logits[:, :, None].movedim(3, 1), (logits.shape[1], 1), return_indices=True)
        top, predicted = (each.view(len(logits), 1, -1) for each in pooled)
    return torch.sub(logits, top, out=odds), predicted


def _take_and_clear(odds: Tensor, truth: Tensor | None, predicted: Tensor) -> Tensor | None:
    """Return the true classes' entries of (runs, classes, answers) log-odds, and then rule out the top classes."""
    if not (odds.is_cpu and odds.is_contiguous() and odds.shape[0] > 1):
        taken = None if truth is None else odds.gather(1, truth)
        odds.scatter_(1, predicted, -math.inf)
        return taken
    # With several runs on a CPU, flat indices are twice as quick.
    flat, (runs, classes, width) = odds.view(-1), odds.shape
    first = _first_class_places(runs, classes, width)
    taken = None if truth is None else flat.index_select(0, first.add(truth, alpha=width).view(-1)).view(truth.shape)
    flat.numpy()[first.add(predicted, alpha=width).numpy().ravel()] = -math.inf
    return taken


@lru_cache(maxsize=4)
def _first_class_places(runs: int, classes: int, width: int) -> Tensor:
    return torch.arange(width) + torch.arange(runs)[:, None, None] * (classes * width)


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
    softmax = Softmax.of(logits.T[None], None if truth is None else truth[None, None], has_void)
    predicted, confidence, rank = softmax.predicted[0, 0], softmax.confidence[0, 0], softmax.rank[0, 0]
    if softmax.truth is None or softmax.nll is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    truth, others = softmax.truth[0, 0], softmax.others[0].T
    weights = None if softmax.weights is None else softmax.weights[0, 0]
    squares = torch.linalg.vector_norm(others, dim=1).square_() if others.is_contiguous() else others.square().sum(1)
    losses = {"nll": softmax.nll[0, 0], "brier": squares.add_(softmax.brier_without_others()[0, 0])}

    @cache
    def probs() -> Tensor:
        top = confidence if weights is None else confidence * weights
        return others.scatter_(1, predicted[:, None], top[:, None])

    correct = predicted == truth
    return Outcomes(
        confidence, rank, correct, predicted, positions, blocks, truth, losses, probs, logits, weights=weights
    )


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each answer's class and confidence, from (answers, classes) logits. On maps, `max` is far slower."""
    odds, predicted = _against_top_class(logits.T[None])
    return predicted[0, 0], _exp_(odds).sum(1)[0].reciprocal_()


def _exp_(values: Tensor, divisor: float = 1) -> Tensor:
    """Exponentiate `values / divisor` in place. On a CPU, this is nearly three times as quick as `exp_`."""
    return values.mul_(LOG2_E / divisor).exp2_()
