"""The mean of several passes' or members' probabilities, and how much they disagree."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from surefoot.core.odds import NEGLIGIBLE
from surefoot.core.pipeline import Output


def entropy(log_probs: Tensor, dim: int = 1) -> Tensor:
    """In nats. A class that is ruled out adds next to nothing."""
    floored = log_probs.clamp(min=NEGLIGIBLE)
    return -(floored.exp() * floored).sum(dim)


def mix(passes: Iterable[Tensor]) -> Output:
    """From chunks of (passes, N, classes, *spatial) logits, holding only running sums. One pass stays as it is."""
    chunks = iter(passes)
    first, second = next(chunks), next(chunks, None)
    if second is None and len(first) == 1:
        return Output(first[0].float())
    count = 0
    total = first.new_zeros((), dtype=torch.float32)
    certainty = first.new_zeros((), dtype=torch.float32)
    for logits in chain([first] if second is None else [first, second], chunks):
        # With the classes outermost, each step is a plain pass over long rows, whatever the number of classes.
        log_probs = logits.float().movedim(2, 0).contiguous().log_softmax(0).clamp_(min=-1e4)
        probs = log_probs.exp()
        certainty = certainty + log_probs.mul_(probs).sum((0, 1))
        total = (probs.sum(1) if len(logits) > 1 else probs[:, 0]).add_(total)
        count += len(logits)
    mean = (total / count).clamp_(min=torch.finfo(torch.float32).tiny).log_().movedim(0, 1)
    return Output(mean, mutual_information=(entropy(mean) + certainty / count).clamp_(min=0))
