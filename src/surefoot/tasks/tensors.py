"""Outputs and labels that a user hands over as tensors, checked; and the task that their shape calls for."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.task import Task
from surefoot.tasks.classification.task import Classification


def as_logits(values: Any, labels: Tensor, are_probabilities: bool) -> Tensor:
    """(N, classes, *spatial) float32. One sigmoid output, with or without its axis, becomes two classes."""
    values = values.detach() if isinstance(values, Tensor) else torch.as_tensor(values, dtype=torch.float64)
    if values.dim() == 1 or (values.shape == labels.shape and values.dim() > 2 and values.shape[1] > 1):
        values = values[:, None]
    if values.dim() < 2 or values.shape[1] == 0:
        raise InputError(f"The outputs have the shape {list(values.shape)}. It should be (N, classes).")
    if are_probabilities:
        values = _logs(values if values.dtype == torch.float64 else values.float())
    elif values.shape[1] == 1:
        values = torch.cat([torch.zeros_like(values), values], dim=1)
    values = values.float()
    if values.numel() and not (values.sum().isfinite() or values.amax(1).isfinite().all()):
        raise InputError("The outputs hold NaN or infinity. Check the model, and its input's normalisation.")
    return values


def _logs(probs: Tensor) -> Tensor:
    if probs.shape[1] == 1:
        probs = torch.cat([1 - probs, probs], dim=1)
    if probs.numel() and (probs.amin() < 0 or (probs.sum(1) - 1).abs().amax() > 0.02):
        raise InputError("These probabilities are negative or do not sum to 1. If they are logits, pass logits=.")
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log_()


def as_labels(labels: Tensor, logits: Tensor) -> Tensor:
    """One class number for each answer, on the logits' device."""
    wanted, classes = (len(logits), *logits.shape[2:]), logits.shape[1]
    labels = labels[:, 0] if labels.shape == (wanted[0], 1, *wanted[1:]) else labels
    if labels.shape != wanted:
        raise InputError(
            f"Outputs of shape {list(logits.shape)} need labels of {list(wanted)}, not {list(labels.shape)}."
        )
    numbers = labels.to(logits.device, torch.int64)
    if (wrong := (numbers < 0) | (numbers >= classes) | (numbers != labels.to(logits.device))).any():
        value = labels[wrong.to(labels.device)][0].item()
        raise InputError(
            f"The label {value} is out of range for {classes} classes. Number them from 0 to {classes - 1}."
        )
    return numbers


def task_for(logits: Tensor) -> Task:
    if logits.dim() > 2:
        raise InputError(f"The outputs have the shape {list(logits.shape)}. It should be (N, classes).")
    return Classification(_numbered(logits.shape[1]))


@lru_cache(maxsize=4)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
