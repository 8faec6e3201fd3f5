"""Outputs and labels that a user hands over as tensors, checked; and the task that their shape calls for."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.odds import pair_of_logits
from surefoot.core.task import Task
from surefoot.data.classes import numbered
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.segmentation.pixels import VOID, bands, stretches_to
from surefoot.tasks.segmentation.task import Segmentation

_MOST_FITTED = 1 << 24  # logits

_numbered = lru_cache(maxsize=4)(numbered)  # asked for at every batch


def as_logits(values: Any, labels: Tensor | None, are_probabilities: bool) -> Tensor:
    """(N, classes, *spatial) float32. One sigmoid output, with or without its axis, becomes two classes."""
    values = values.detach() if isinstance(values, Tensor) else torch.as_tensor(values, dtype=torch.float64)
    like_labels = labels is not None and values.shape == labels.shape
    if values.dim() == 1 or (like_labels and values.dim() > 2 and values.shape[1] > 1):
        values = values[:, None]
    if values.dim() < 2 or values.shape[1] == 0:
        raise InputError(f"The outputs have the shape {list(values.shape)}. It should be (N, classes).")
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
    if probs.numel() and (probs.amin() < 0 or (probs.sum(1) - 1).abs().amax() > 0.02):
        raise InputError("These probabilities are negative or do not sum to 1. If they are logits, pass logits=.")
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log_()


def shaped_for(labels: Tensor, logits: Tensor) -> Tensor:
    """As (N, *spatial). Masks may be larger than the logits."""
    wanted = (len(logits), *logits.shape[2:])
    labels = labels[:, 0] if labels.dim() == logits.dim() and labels.shape[1] == 1 else labels
    if labels.shape[:1] != wanted[:1] or not stretches_to(logits.shape[1:], labels.shape[1:]):
        raise InputError(
            f"Outputs of shape {list(logits.shape)} need labels of {list(wanted)}, not {list(labels.shape)}."
        )
    return labels


def as_labels(labels: Tensor, logits: Tensor, void: int | Sequence[int] | None = None) -> Tensor:
    """One class number for each answer, on the logits' device. Masks may have void pixels."""
    labels, void, classes = shaped_for(labels, logits).to(logits.device), _void_labels(logits, void), logits.shape[1]
    numbers = labels.to(torch.int64)
    if not labels.numel():
        return numbers
    whole = not labels.is_floating_point() or bool((numbers == labels).all())
    low, high = map(int, numbers.aminmax())
    known = numbers
    for value in (each for each in void if low <= each <= high):
        known = known.masked_fill(numbers == value, VOID)
    stray = low < 0 and bool(((numbers < 0) & ~torch.isin(numbers, numbers.new_tensor(void))).any())
    if stray or not whole or (high >= classes and known.aminmax().max >= classes):
        wrong = ((numbers < 0) | (numbers >= classes)) & ~torch.isin(numbers, numbers.new_tensor(void))
        mend = f"Number them from 0 to {classes - 1}" + ", or name it as void" * (logits.dim() > 2)
        label = labels[wrong | (numbers != labels)][0].item()
        raise InputError(f"The label {label} is out of range for {classes} classes. {mend}.")
    return known


def _void_labels(logits: Tensor, stated: int | Sequence[int] | None) -> Sequence[int]:
    """Unless it is stated, 255 marks a mask's unlabelled pixels, where that is not a class."""
    if stated is None:
        return [255] if logits.dim() > 2 and logits.shape[1] <= 255 else []
    if logits.dim() == 2:
        raise InputError("void= is for masks. Leave unlabelled images out of the batch instead.")
    return [stated] if isinstance(stated, int) else stated


def binary_marks(labels: Tensor, logits: Tensor, void: int | Sequence[int] | None) -> set[int]:
    """Which of 1 and 255 these masks hold, where either could be the foreground."""
    if void is not None or logits.dim() == 2 or logits.shape[1] != 2:
        return set()
    return {value for value in (1, 255) if (labels == value).any()}


def check_marks(marks: set[int]) -> None:
    if marks == {255}:
        raise InputError(
            "The masks hold 255 but no 1, with two classes. "
            "If 255 is the foreground, pass masks // 255. If it marks unlabelled pixels, pass void=255."
        )


def labelled_rows(logits: Tensor, labels: Tensor, void: int | Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """(answers, classes) logits and their labels. Of many pixels, a uniform sample of bounded size."""
    if logits.dim() == 2 or not len(logits):
        return logits, as_labels(labels, logits, void)
    if len(labels) != len(logits):
        shaped_for(labels, logits)
    check_marks(binary_marks(labels, logits, void))
    share = _MOST_FITTED / (labels.numel() * logits.shape[1])
    generator, rows, truths = torch.Generator().manual_seed(0), [], []
    for image, label in zip(logits.split(1), labels.split(1), strict=True):
        mask = as_labels(label, image, void)[0]
        for run, band in bands(image[0], mask.shape, 1 << 16):
            truth = mask.flatten()[run]
            kept = (truth != VOID) & (torch.rand(len(truth), generator=generator) < share).to(truth.device)
            rows.append(band.T[kept])
            truths.append(truth[kept])
    return torch.cat(rows), torch.cat(truths)


def task_for(logits: Tensor, background: int | None = 0) -> Task:
    if logits.dim() > 5:
        raise InputError(f"The outputs have the shape {list(logits.shape)}. At most three axes may follow the classes.")
    classes = _numbered(logits.shape[1])
    return Classification(classes) if logits.dim() == 2 else Segmentation(classes, background)
