"""Outputs that a user hands over as a tensor, checked and turned into logits."""

from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.odds import pair_of_logits
from surefoot.core.probabilities import SLACK, ProbabilityCheck, misses_sum_of_one


def with_class_axis(values: Any, labels: Tensor | None) -> Tensor:
    """(N, width, *spatial). One sigmoid output may come without that axis."""
    values = values.to_numpy(copy=True) if hasattr(values, "iloc") else values  # torch reads a Series by its index
    values = values.detach() if isinstance(values, Tensor) else torch.as_tensor(values, dtype=torch.float64)
    like_labels = labels is not None and values.shape == labels.shape
    if values.dim() == 1 or (like_labels and values.dim() > 2 and values.shape[1] > 1):
        values = values[:, None]
    if values.dim() < 2 or values.shape[1] == 0:
        raise InputError(f"The outputs have the shape {list(values.shape)}. It should be (N, classes).")
    return values


def check_not_probabilities(values: Tensor, check: ProbabilityCheck, mend: str) -> None:
    """Refuse (N, width, *spatial) logits that, with all that `check` saw before them, are evidently probabilities."""
    if check.update(values.movedim(1, -1)):
        raise check.error(mend)


def as_logits(values: Any, labels: Tensor | None, are_probabilities: bool) -> Tensor:
    """(N, classes, *spatial) float32. One sigmoid output, with or without its axis, becomes two classes."""
    values = with_class_axis(values, labels)
    if are_probabilities:
        values = _logs(values if values.dtype == torch.float64 else values.float())
    elif values.shape[1] == 1:
        values = pair_of_logits(values[:, 0])
    values = values.float()
    if values.numel() and not (values.sum().isfinite() or values.amax(1).isfinite().all()):
        raise InputError("The outputs hold NaN or infinity. Check the model, and its input's normalisation.")
    return values


def _logs(probs: Tensor) -> Tensor:
    if probs.shape[1] == 1:
        probs = torch.cat([1 - probs, probs], dim=1)
    if probs.numel() and (probs.amin() < -SLACK or probs.amax() > 1 + SLACK):
        raise InputError(
            "These probabilities are negative, above 1, or do not sum to 1. If they are logits, pass logits=."
        )
    if probs.numel() and (probs.sum(1) - 1).abs().amax() > 2 * SLACK and misses_sum_of_one(probs.movedim(1, -1)).any():
        raise InputError(
            "These probabilities do not sum to 1. If they are logits, pass logits=. If they are a multi-label model's "
            "independent sigmoids, judge one label at a time."
        )
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log_()
