"""Areas under ranking curves.

Each function takes the numbers of positives and negatives at each level, as (..., levels) with the most confident level
first. A level holds tied answers, so no result depends on their order. An undefined area is NaN.
"""

import torch
from torch import Tensor


def auroc(positives: Tensor, negatives: Tensor) -> Tensor:
    """The chance that a positive outranks a negative, a tie counting half."""
    above = positives.cumsum(-1) - positives / 2
    return (negatives * above).sum(-1) / (positives.sum(-1) * negatives.sum(-1))


def average_precision(positives: Tensor, negatives: Tensor) -> Tensor:
    """The mean, over the positives, of the precision at their level, without interpolation."""
    precision = positives.cumsum(-1) / (positives + negatives).cumsum(-1).clamp_(min=1)
    return (positives * precision).sum(-1) / positives.sum(-1)


def aurc(right: Tensor, wrong: Tensor) -> Tensor:
    """The mean over k of the error rate among the k most confident answers (Geifman et al. 2019).

    Within a level errors come at its own rate r, so the risk at k is r + (errors before − r × answers before) / k,
    whose sum over the level is a difference of harmonic numbers.
    """
    sizes = right + wrong
    accepted = sizes.cumsum(-1)
    harmonic = (accepted + 1).digamma_()
    steps = harmonic.diff(prepend=harmonic.new_ones(*harmonic.shape[:-1], 1).digamma_())
    excess = wrong.cumsum(-1) - wrong / sizes.clamp_(min=1) * accepted
    return (wrong + excess * steps).sum(-1) / accepted[..., -1]


def augrc(right: Tensor, wrong: Tensor) -> Tensor:
    """The area under accepted errors, as a share of all answers, against coverage (Traub et al. 2024)."""
    sizes = right + wrong
    return (sizes * (wrong.cumsum(-1) - wrong / 2)).sum(-1) / sizes.sum(-1).square()


def false_positive_rate(positives: Tensor, negatives: Tensor, kept: float | Tensor = 0.95) -> Tensor:
    """The share of negatives accepted at the highest threshold that accepts at least `kept` of the positives.

    If `kept` is a tensor of several shares, the result has a last axis for them.
    """
    found, accepted = positives.cumsum(-1), negatives.cumsum(-1)
    level = torch.searchsorted(found, kept * found[..., -1:] - 1e-9)
    rates = torch.where(found[..., -1:] > 0, accepted.gather(-1, level) / accepted[..., -1:], torch.nan)
    return rates if isinstance(kept, Tensor) else rates[..., 0]


def rar_at_rer(right: Tensor, wrong: Tensor, max_rer: float) -> Tensor:
    """The most right answers that any threshold accepts with at most `max_rer` wrong ones, both as shares of all."""
    found, errors = right.cumsum(-1), wrong.cumsum(-1)
    total = found[..., -1:].double() + errors[..., -1:]
    levels = torch.searchsorted(errors, ((max_rer + 1e-12) * total).to(errors.dtype), right=True)
    return (found.gather(-1, (levels - 1).clamp(min=0)) * (levels > 0) / total)[..., 0]


def corridor(right: Tensor, wrong: Tensor, unknown: Tensor) -> Tensor:
    """The area under RAR against RER of the pure set, less that of the mix, up to where the mix's curve ends."""
    hits = right.sum(-1)
    pure, mixed = hits + wrong.sum(-1), hits + (wrong + unknown).sum(-1)
    above = right.cumsum(-1) - right / 2
    level_part = hits / pure * (hits / pure - hits / mixed)  # the pure curve stays at its accuracy once it has ended
    return (wrong * above).sum(-1) / pure**2 + level_part - ((wrong + unknown) * above).sum(-1) / mixed**2


def running_totals(positives: Tensor, negatives: Tensor, points: int = 200) -> Tensor:
    """Count the positives and negatives accepted as the threshold falls, as (2, about `points`), for charts."""
    totals = torch.stack([positives, negatives]).cumsum(1)
    travelled = (totals / totals[:, -1:].clamp(min=1)).sum(0)
    stops = torch.linspace(0, 1, points, dtype=totals.dtype) * travelled[-1]
    return totals[:, torch.searchsorted(travelled, stops).clamp(max=len(travelled) - 1).unique()]
