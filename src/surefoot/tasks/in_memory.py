"""Reads the labels that `Scorer` and `fit_temperature` are given, and picks the task from the shape of the outputs.

Beyond what `core.arrays` accepts, masks may be one-hot, and may be larger than the logits.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import Void, check_foreground_marks, checked_labels, foreground_marks
from surefoot.core.errors import InputError
from surefoot.core.metric import MetricType
from surefoot.core.screening import Screening, screening_for
from surefoot.core.task import Task
from surefoot.data.classes import multi_label_error, numbered
from surefoot.metrics.registry import for_every_task
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.segmentation.data.masks import without_one_hot
from surefoot.tasks.segmentation.pixels import VOID, bands, shaped_for
from surefoot.tasks.segmentation.task import Segmentation

_MOST_FITTED_LOGITS = 1 << 24

_numbered = lru_cache(maxsize=4)(numbered)  # the class names are needed for every batch


def given_labels(labels: Any, outputs: Any) -> Tensor:
    """Convert the labels of these outputs to a tensor. One-hot masks become class numbers."""
    try:  # torch would read a pandas Series by its index
        tensor = torch.as_tensor(labels.to_numpy(copy=True) if hasattr(labels, "iloc") else labels)
    except (TypeError, ValueError) as error:
        raise InputError(
            "The labels should be class numbers. For names, give the outputs as a data frame with those as its columns."
        ) from error
    return without_one_hot(tensor, outputs)


def as_labels(labels: Tensor, logits: Tensor, void: Void = None) -> Tensor:
    """Return one class number for each image or pixel, on the logits' device. Void pixels get -1."""
    if logits.dim() == 2 and labels.shape == logits.shape and ((labels == 1).sum(1) > 1).any():
        raise multi_label_error("Some images have several labels set")
    return checked_labels(shaped_for(labels, logits).to(logits.device), logits.shape[1], void)


def labelled_rows(logits: Tensor, labels: Tensor, void: Void) -> tuple[Tensor, Tensor]:
    """Return (answers, classes) logits and their labels. Large masks give a uniform sample of their labelled pixels."""
    if logits.dim() == 2 or not len(logits):
        return logits, as_labels(labels, logits, void)
    if len(labels) != len(logits):
        shaped_for(labels, logits)  # raises the error that gives both shapes
    check_foreground_marks(foreground_marks(labels, logits, void))
    share = _MOST_FITTED_LOGITS / (labels.numel() * logits.shape[1])
    generator, rows, truths = torch.Generator().manual_seed(0), [], []
    for image, label in zip(logits.split(1), labels.split(1), strict=True):
        mask = as_labels(label, image, void)[0]
        for run, band in bands(image[0], mask.shape, 1 << 16):
            truth = mask.flatten()[run]
            kept = (truth != VOID) & (torch.rand(len(truth), generator=generator) < share).to(truth.device)
            rows.append(band.T[kept])
            truths.append(truth[kept])
    return torch.cat(rows), torch.cat(truths)


def task_for(
    logits: Tensor, background: int | None = 0, positive: int | None = None, prevalence: float | None = None
) -> Task:
    """Choose classification for (N, classes) logits, and segmentation for logits with spatial axes."""
    if logits.dim() > 5:
        raise InputError(f"The outputs have the shape {list(logits.shape)}. At most three axes may follow the classes.")
    classes = _numbered(logits.shape[1])
    if logits.dim() == 2:
        return Classification(classes, screening_for(len(classes), positive, prevalence))
    if positive is not None or prevalence is not None:
        raise InputError("positive and prevalence are for classifiers, and these outputs are masks. Leave them out.")
    return Segmentation(classes, background)


def metric_names() -> list[str]:
    """List every metric that outputs in memory can have, whichever task they turn out to be for."""
    own: list[MetricType] = [
        each for task in (Classification((), Screening(1)), Segmentation(())) for each in task.metric_types("labelled")
    ]
    return list(dict.fromkeys(name for each in (*own, *for_every_task()) for name in each.metrics))
