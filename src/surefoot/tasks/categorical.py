"""What tasks share whose answer is a distribution over classes, for an image or for each of its pixels."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.pipeline import Output, Raw
from surefoot.core.tally import Outcomes
from surefoot.core.task import Task
from surefoot.methods.mixture import mix

_CHUNK = 1 << 18  # logits; what a processor's cache holds through the steps below
_LOWEST = -1e30  # stands in for the -inf of a class that is ruled out


@dataclass(frozen=True)
class Categorical(Task):
    def merge(self, passes: Iterable[Raw], batch: Batch) -> Output:
        return mix(passes)


def categorical_outcomes(logits: Tensor, truth: Tensor | None, positions: Tensor, blocks: Tensor) -> Outcomes:
    """From (answers, classes) logits, in any memory layout."""
    step = max(1, _CHUNK // logits.shape[1]) if logits.is_cpu else len(logits)
    parts = zip(*map(_summary, logits.split(step)), strict=True)
    top, predicted, runner_up, others, squares = (torch.cat(part) for part in parts)
    rank = top - runner_up - others.log()
    confidence = rank.sigmoid()
    if truth is None:
        return Outcomes(confidence, rank, torch.zeros_like(rank, dtype=torch.bool), predicted, positions, blocks)
    correct = predicted == truth
    log_confidence = torch.nn.functional.logsigmoid(rank)
    nll = top - logits.gather(1, truth[:, None])[:, 0] - log_confidence
    summed_squares = confidence.square() + (1 - confidence).square() * squares / others.square()
    losses = {"nll": nll, "brier": (summed_squares + 1 - 2 * nll.neg().exp()).clamp_(min=0)}
    return Outcomes(confidence, rank, correct, predicted, positions, blocks, truth, losses, lambda: logits.softmax(1))


def _summary(logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The top logit and its class; the runner-up; and, relative to that, the other classes' summed odds and squares.

    Leaving the top class out of the sum is what keeps answers in order where their confidence rounds to 1.
    """
    top, predicted = logits.max(1)
    odds = logits.scatter(1, predicted[:, None], _LOWEST)
    runner_up = odds.amax(1)
    odds.sub_(runner_up[:, None]).exp_()
    return top, predicted, runner_up, odds.sum(1), odds.square_().sum(1)
