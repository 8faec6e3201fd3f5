"""Whether one method does worse than another on some class, measured on the same images."""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.metric import Evaluation
from surefoot.metrics.per_class import PerClass

_LEVEL = 0.1  # one-sided, over all classes. A false alarm costs little, since another method is advised instead.
_FEWEST_CHANGES = 3  # blocks; with fewer, no loss can reach that level
_FEWEST_ANSWERS = 5  # of a class, for it to be no chance that another method gives none
_SMALLEST_LOSS, _SMALLEST_SHARE = 0.01, 0.05  # a loss matters from one point, or from this share of what there was


class ClassLoss(NamedTuple):
    label: int
    metric: str  # "recall" or "iou"
    before: float
    after: float


def worst_class_loss(baseline: Evaluation, other: Evaluation) -> ClassLoss | None:
    """The class that measurably loses most recall, or IoU where there is one; None if no class does.

    Args:
        baseline: The evaluation to compare with, which has the detail `iou_by_block` or `recall_by_block`.
        other: That of another method on the same images.
    """
    metric = next((name for name in ("iou", "recall") if f"{name}_by_block" in baseline.details), None)
    if metric is None:
        return None
    old, new = (each.details[f"{metric}_by_block"].double() for each in (baseline, other))
    before, after = (parts.sum(0) / wholes.sum(0).clamp(min=1) for parts, wholes in (old, new))
    losses = _losses_by_block(old, new)
    # The rarer classes are also tested as one, since each of them may be too small to show a loss.
    sizes = old[1].sum(0)
    rare = (sizes > 0) & (sizes < sizes[sizes > 0].mean() / 2)
    suspect = _are_positive(losses)
    if rare.sum() > 1 and _matters(before[rare].mean(), after[rare].mean()):
        suspect |= rare & _are_positive(losses[:, rare].sum(1, keepdim=True))
    harmed = (suspect & _matters(before, after)) | _abandoned(baseline, other, len(before))
    if not harmed.any():
        return None
    label = int((before - after).where(harmed, -1).argmax())
    return ClassLoss(label, metric, before[label].item(), after[label].item())


def _losses_by_block(old: Tensor, new: Tensor) -> Tensor:
    """(blocks, classes): what each block adds to the fall of each ratio, from the ratios' parts and wholes.

    For recall, whose wholes stay the same, this is the number of answers lost less those gained, over the class's size.
    """
    ratio = (old[0] + new[0]).sum(0) / (old[1] + new[1]).sum(0).clamp(min=1)
    parts, wholes = old - new
    return (parts - ratio * wholes) / old[1].sum(0).clamp(min=1)


def _are_positive(losses: Tensor) -> Tensor:
    """McNemar's test for clustered data, shared among the columns that changed enough."""
    testable = (losses != 0).sum(0) >= _FEWEST_CHANGES
    critical = NormalDist().inv_cdf(1 - _LEVEL / max(2, int(testable.sum())))
    return testable & (losses.sum(0) > critical * losses.norm(dim=0))


def _matters(before: Tensor, after: Tensor) -> Tensor:
    return before - after > (_SMALLEST_SHARE * before).clamp(max=_SMALLEST_LOSS)


def _abandoned(baseline: Evaluation, other: Evaluation, classes: int) -> Tensor:
    """The classes that occur, and that the baseline gives but the other method never does: it cannot find them."""
    if "per_class" not in baseline.details:
        return torch.zeros(classes, dtype=torch.bool)
    old, new = (dict(zip(PerClass.columns, each.details["per_class"].T, strict=True)) for each in (baseline, other))
    return (old["support"] > 0) & (old["predicted"] >= _FEWEST_ANSWERS) & (new["predicted"] == 0)
