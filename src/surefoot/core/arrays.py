"""Checks the outputs and labels that a user passes in memory, and converts them to logits and class numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.core.cores import across_cores
from surefoot.core.errors import InputError
from surefoot.core.odds import pair_of_logits
from surefoot.core.probabilities import SLACK, ProbabilityCheck, in_unit_range, misses_sum_of_one

Void = int | Sequence[int] | None  # the labels of unlabelled pixels; None means 255, unless that is a class

_VOID = -1  # what such a label becomes
SUREST = 100.0  # the log-odds that stand for a probability of 1, and with a minus for 0
_PASS_AS_LOGITS = "If they are logits, pass logits=."
_NOT_FINITE = "The outputs hold NaN or infinity. Check the model, and its input's normalisation."
IF_REGIONS = (
    "If the model has a sigmoid for each of several overlapping regions, list them in task.regions, or make a Scorer "
    "with multilabel=True."
)


def as_tensor(values: Any, what: str, dtype: torch.dtype | None = None) -> Tensor:
    """Convert a list, NumPy array or pandas object to a tensor of `dtype`. A tensor keeps its own type.

    `what` names the values in an error, as in "The outputs".
    """
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.array(array.tolist())
        # torch refuses reversed views, and warns about read-only arrays.
        shareable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
        return torch.as_tensor(array if shareable else array.copy(), dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} should be an array of numbers, with rows of equal length.") from error


def with_class_axis(values: Any, labels: Tensor | None) -> Tensor:
    """Return outputs as (N, width, *spatial). A single sigmoid output may be given without the second axis."""
    is_float32 = isinstance(values, np.ndarray) and values.dtype == np.float32  # it then needs no copy
    values = as_tensor(values, "The outputs", None if is_float32 else torch.float64)
    like_labels = labels is not None and values.shape == labels.shape
    if values.dim() == 1 or (like_labels and values.dim() > 2 and values.shape[1] > 1):
        values = values[:, None]
    if values.dim() < 2 or values.shape[1] == 0:
        raise InputError(f"The outputs have the shape {list(values.shape)}. It should be (N, classes).")
    return values


def check_not_probabilities(values: Tensor, check: ProbabilityCheck, mend: str) -> None:
    """Refuse (N, width, *spatial) logits if they, and all that `check` saw before, are evidently probabilities."""
    if check.update(values.movedim(1, -1)):
        raise check.error(mend)


def as_logits(values: Any, labels: Tensor | None, are_probabilities: bool, mend: str = _PASS_AS_LOGITS) -> Tensor:
    """Convert outputs to float32 logits of shape (N, classes, *spatial). One sigmoid output becomes two classes.

    Args:
        values: The logits or probabilities.
        labels: Their labels, if known. The shape tells whether `values` has a class axis.
        are_probabilities: Whether `values` was declared to hold probabilities.
        mend: The sentence that tells the user what to do if they are logits after all.
    """
    values = with_class_axis(values, labels)
    if are_probabilities:
        return log_probabilities(checked_probabilities(values, mend))
    values = (pair_of_logits(values[:, 0]) if values.shape[1] == 1 else values).float()
    if values.numel() and not (math.isfinite(_sum(values)) or values.amax(1).isfinite().all()):
        raise InputError(_NOT_FINITE)
    return values


def _sum(values: Tensor) -> float:
    """Sum in the threads that count pixels next. After an operator, torch's own keep a core busy for milliseconds."""
    if not (values.is_cpu and values.dim() > 2 and values.is_contiguous()):
        return float(values.sum())
    return sum(map(float, across_cores(torch.sum, values.view(-1).split(1 << 22), values.device)))


def checked_probabilities(probs: Tensor, mend: str = _PASS_AS_LOGITS) -> Tensor:
    """Check (N, width, *spatial) probabilities, and return them as floats. One sigmoid output becomes two classes."""
    probs = probs if probs.dtype == torch.float64 else probs.float()
    if probs.shape[1] == 1:
        probs = torch.cat([1 - probs, probs], dim=1)
    if probs.numel() and not in_unit_range(probs):
        if probs.isnan().any():
            raise InputError(_NOT_FINITE)
        raise InputError(f"These probabilities are negative, above 1, or do not sum to 1. {mend}")
    if probs.numel() and (probs.sum(1) - 1).abs().amax() > 2 * SLACK and misses_sum_of_one(probs.movedim(1, -1)).any():
        of_labels = (
            "If they are a multi-label model's independent sigmoids, "
            "give surefoot.Scorer or calibration.PerLabel their multi-hot labels."
        )
        of_sigmoids = of_labels if probs.dim() == 2 else IF_REGIONS
        raise InputError(f"These probabilities do not sum to 1. {mend} {of_sigmoids}")
    return probs


def log_probabilities(probs: Tensor) -> Tensor:
    """Return finite float32 logits for these probabilities."""
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log_().float()


def as_log_odds(values: Tensor, are_probabilities: bool, mend: str = _PASS_AS_LOGITS) -> Tensor:
    """Convert a multi-label model's outputs, each of a sigmoid of its own, to finite float32 log-odds."""
    if values.numel() and not values.amax() <= (1 + SLACK if are_probabilities else torch.inf):
        fault = "hold NaN" if values.isnan().any() else f"are above 1, so they are no probabilities. {mend}"
        raise InputError(f"The outputs {fault.rstrip('.')}.")
    if not are_probabilities:
        return values.float().nan_to_num(posinf=SUREST, neginf=-SUREST)
    if values.numel() and values.amin() < -SLACK:
        raise InputError(f"The outputs are negative, so they are no probabilities. {mend}")
    probs = values if values.dtype == torch.float64 else values.float()
    return probs.clamp(0, 1).logit_().float().clamp_(-SUREST, SUREST)


def as_multi_hot(labels: Tensor, outputs: Tensor) -> Tensor:
    """Check that there is a 0 or a 1 for each of a multi-label model's outputs, and return them as booleans."""
    if labels.shape != outputs.shape:
        raise InputError(
            f"Multi-label outputs of shape {list(outputs.shape)} need labels of that shape, not {list(labels.shape)}. "
            "Give 1 where an image has a label, and 0 where it has not."
        )
    present = labels.bool()
    if labels.dtype != torch.bool and not torch.equal(labels, present.to(labels.dtype)):
        raise InputError(
            f"The labels hold {labels[labels != present][0].item():g}, so they are neither one-hot nor multi-hot. "
            "Give 1 where an image has a label, and 0 where it has not."
        )
    return present.to(outputs.device, copy=present is labels)  # the caller may fill its own tensor again


def labels_for(labels: Tensor, logits: Tensor, void: Void = None) -> Tensor:
    """Check that there is one label for each row or pixel of the logits, and return `checked_labels`."""
    wanted = (len(logits), *logits.shape[2:])
    if labels.dim() == logits.dim() and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != wanted:
        raise InputError(
            f"Outputs of shape {list(logits.shape)} need labels of {list(wanted)}, not {list(labels.shape)}. "
            "Give one class number for each answer."
        )
    check_foreground_marks(foreground_marks(labels, logits, void))
    return checked_labels(labels.to(logits.device), logits.shape[1], void)


def checked_labels(labels: Tensor, classes: int, void: Void = None) -> Tensor:
    """Return (N, *spatial) labels as int64, with -1 for void pixels. A label that is no class raises an InputError."""
    are_masks = labels.dim() > 1
    void = _void_labels(void, are_masks, classes)
    numbers = labels.to(torch.int64)
    if not labels.numel():
        return numbers
    whole = not labels.is_floating_point() or bool((numbers == labels).all())
    low, high = _extremes(numbers)
    known = numbers
    for value in (each for each in void if low <= each <= high):
        known = known.where(numbers != value, _VOID)
    stray = low < 0 and bool(((numbers < 0) & ~torch.isin(numbers, numbers.new_tensor(void))).any())
    if stray or not whole or (high >= classes and _extremes(known)[1] >= classes):
        wrong = ((numbers < 0) | (numbers >= classes)) & ~torch.isin(numbers, numbers.new_tensor(void))
        mend = f"Number them from 0 to {classes - 1}" + (", or name it as void" if are_masks else "")
        label = labels[wrong | (numbers != labels)][0].item()
        raise InputError(f"The label {label} is out of range for {classes} classes. {mend}.")
    return known


def _extremes(numbers: Tensor) -> list[int]:
    if numbers.is_cpu:  # NumPy wakes none of torch's threads
        return [int(numbers.numpy().min()), int(numbers.numpy().max())]
    return torch.stack(numbers.aminmax()).tolist()


def _void_labels(stated: Void, are_masks: bool, classes: int) -> Sequence[int]:
    if stated is None:
        return [255] if are_masks and classes <= 255 else []
    if not are_masks:
        raise InputError("void= is for masks. Leave unlabelled images out of the batch instead.")
    return [stated] if isinstance(stated, int) else stated


def foreground_marks(labels: Tensor, logits: Tensor, void: Void) -> set[int]:
    """Find which of 1 and 255 occur in masks of two classes, where either value could mean the foreground."""
    if void is not None or logits.dim() == 2 or logits.shape[1] != 2:
        return set()
    return {value for value in (1, 255) if (labels == value).any()}


def check_foreground_marks(marks: set[int]) -> None:
    """Refuse masks of two classes that hold 255 but never 1, since 255 may mean either foreground or void."""
    if marks == {255}:
        raise InputError(
            "The masks hold 255 but no 1, with two classes. "
            "If 255 is the foreground, pass masks // 255. If it marks unlabelled pixels, pass void=255."
        )
