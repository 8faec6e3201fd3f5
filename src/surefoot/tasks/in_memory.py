"""For a user's own loop: labels beside logits in memory, checked; and the task that their shape calls for."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.task import Task
from surefoot.data.classes import numbered
from surefoot.data.multi_label import multi_label_error
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.segmentation.data.one_hot import without_one_hot
from surefoot.tasks.segmentation.pixels import VOID, bands, shaped_for
from surefoot.tasks.segmentation.task import Segmentation

_MOST_FITTED = 1 << 24  # logits

_numbered = lru_cache(maxsize=4)(numbered)  # asked for at every batch


def given_labels(labels: Any, outputs: Any) -> Tensor:
    """The labels of these outputs as a tensor. One-hot masks become class numbers."""
    try:  # torch would read a pandas Series by its index
        tensor = torch.as_tensor(labels.to_numpy(copy=True) if hasattr(labels, "iloc") else labels)
    except (TypeError, ValueError) as error:
        raise InputError(
            "The labels should be class numbers. For names, give the outputs as a data frame with those as its columns."
        ) from error
    return without_one_hot(tensor, outputs)


def as_labels(labels: Tensor, logits: Tensor, void: int | Sequence[int] | None = None) -> Tensor:
    """One class number for each answer, on the logits' device. Masks may have void pixels."""
    if logits.dim() == 2 and labels.shape == logits.shape and ((labels == 1).sum(1) > 1).any():
        raise multi_label_error("Some images have several labels set")
    labels = shaped_for(labels, logits).to(logits.device)
    void = _void_labels(logits, void)
    classes = logits.shape[1]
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
        mend = f"Number them from 0 to {classes - 1}" + (", or name it as void" if logits.dim() > 2 else "")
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
