"""What tasks share whose answer is a distribution over classes, for an image or for each of its pixels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from surefoot.core.columns import join
from surefoot.core.images import Batch
from surefoot.core.metric import Outcomes
from surefoot.core.odds import CLASS_MARK
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import Predictions
from surefoot.core.task import Task
from surefoot.core.tiles import LOG2_E, tiles
from surefoot.predictors.mixture import mix

_MANY = 256  # classes, from which on it is quicker to leave each answer's together
_LOWEST = -1e30  # stands in for the -inf of a class that is ruled out
_UNDERFLOW = 1e-30  # odds below this are summed again, as logarithms


@dataclass(frozen=True)
class Categorical(Task):
    takes_heads = True

    def merge(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        """A pass is logits, or a dict of `logits` with any of `features` and the network's own `score`."""
        scores: list[Tensor] = []

        def logits() -> Iterator[Tensor]:
            for parts in map(named_parts, passes):
                scores.extend([parts["score"]] if "score" in parts else [])
                yield parts["logits"]

        output = self.mixed(logits(), batch)
        return replace(output, score=torch.cat(scores).float().mean(0)) if scores else output

    def mixed(self, passes: Iterable[Tensor], batch: Batch) -> Predictions:
        return mix(passes, information=False)

    def merge_apart(self, passes: Iterable[Raw], batch: Batch) -> Predictions:
        held = list(passes)
        parts = [named_parts(raw) for raw in held]
        names = parts[0].keys() & {"logits", "features"}
        apart = {name: join([each[name] for each in parts]).float().movedim(0, 1) for name in sorted(names)}
        output = replace(self.merge(held, batch), member_logits=apart["logits"], features=apart.get("features"))
        return replace(output, channel_stds=parts[0]["channel_stds"][0]) if "channel_stds" in parts[0] else output


def named_parts(raw: Raw) -> dict[str, Tensor]:
    return raw if isinstance(raw, dict) else {"logits": raw}


def categorical_outcomes(
    logits: Tensor, truth: Tensor | None, positions: Tensor, blocks: Tensor, has_void: bool = False
) -> Outcomes:
    """From (answers, classes) logits, in any memory layout. With `has_void`, a truth of -1 gets no weight."""
    by_class, summary = logits.T, logits.new_empty(5, len(logits))
    marks = torch.arange(len(by_class), dtype=logits.dtype, device=logits.device)[:, None] * CLASS_MARK
    for tile in tiles(by_class, *summary[:, None]):
        _summarise(marks, *tile)
    top, mark, total, others, squares = summary
    ties = total.sub_(others).round_().sub_(1)  # classes as likely as the top one, which were left out with it
    predicted, rank = mark.div_(CLASS_MARK).long(), others.add_(ties).log().neg_()
    if len(rank) and (not rank.is_cpu or others.amin() < _UNDERFLOW):  # an accelerator is not asked, but redoes all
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
        confidence, rank, predicted == truth, predicted, positions, blocks, truth, losses, probs, weights=weights
    )


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each answer's class and confidence, from (answers, classes) logits. On maps, `max` is far slower."""
    outcomes = categorical_outcomes(logits, None, logits[:0, 0], logits[:0, 0])
    return outcomes.predicted, outcomes.confidence


def _summarise(marks: Tensor, logits: Tensor, *summary: Tensor) -> None:
    """Fills in the summary of (tiles, classes, answers) logits: the top logit, and its class's mark; the sum of the
    odds against it; the sum of those below 1; and that of their squares.

    Leaving the top class out of the sum is what keeps answers in order where their confidence rounds to 1.
    """
    top, mark, total, others, squares = summary
    # The one read from main memory. Few classes are put outermost, since sums along a short contiguous axis are slow.
    odds = logits.clone(memory_format=torch.contiguous_format if logits.shape[1] < _MANY else torch.preserve_format)
    odds -= torch.amax(odds, 1, keepdim=True, out=top)
    torch.add(marks, odds, alpha=LOG2_E, out=odds)
    torch.amax(odds, 1, keepdim=True, out=mark)
    torch.sum(odds.exp2_(), 1, keepdim=True, out=total)
    torch.sum(odds.frac_(), 1, keepdim=True, out=others)
    torch.sum(odds.mul_(odds), 1, keepdim=True, out=squares)


def _exp_(values: Tensor) -> Tensor:
    """In place, and nearly three times as quick as torch's own on a CPU."""
    return values.mul_(LOG2_E).exp2_()
