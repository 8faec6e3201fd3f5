"""Masks that have a channel for each class, in place of class numbers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError


def class_numbers(channels: NDArray[Any], name: str) -> NDArray[Any]:
    """From one (classes, *spatial) mask that marks each pixel in exactly one channel, with 1 or with 255."""
    marked = channels != 0
    if not np.isin(channels, (0, 255 if channels.max() == 255 else 1)).all():
        raise InputError(
            f"{name} has {len(channels)} channels, but holds values other than 0 and 1, so it is not one-hot. "
            "Give a mask with one class number for each pixel."
        )
    marks = marked.sum(0, dtype=np.int16)
    if marks.max() > 1:
        raise InputError(
            f"{name} marks some pixels in several channels, but a pixel has one class. Judge one at a time."
        )
    if marks.min() == 0:
        raise InputError(
            f"{name} has {len(channels)} channels, and marks some pixels in none of them. If those are the background, "
            "add a channel for it. If they are unlabelled, give class numbers instead, with 255 for them."
        )
    return marked.argmax(0).astype(np.int16)


def flat_class_numbers(values: NDArray[Any], name: str) -> NDArray[Any]:
    """From a flat image's mask of three axes, whose channels may come first or last."""
    counts = {axis: np.count_nonzero(values, axis) for axis in (0, 2)}
    axis = min(counts, key=lambda axis: (not (counts[axis] == 1).all(), values.shape[axis]))
    return class_numbers(np.moveaxis(values, axis, 0), name)


def without_one_hot(labels: Tensor, outputs: Any) -> Tensor:
    """A batch of masks as class numbers, if they are one-hot for these (N, classes, *spatial) outputs.

    Masks of the outputs' own shape may instead be the binary volumes of one sigmoid, which their values tell.
    """
    shape = tuple(np.shape(outputs))
    if labels.dim() != len(shape) or len(shape) < 4 or shape[1] < 2 or not labels.numel():
        return labels
    same_shape = labels.shape == shape
    if labels.shape[1] == shape[1] and (not same_shape or _seems_one_hot(labels, 1)):
        channels = labels
    elif same_shape and shape[-1] > 1 and _seems_one_hot(labels, -1):
        raise InputError(
            f"The masks of shape {list(shape)} are one-hot along their last axis, so the outputs seem to have their "
            "classes last. Move the classes of both to the second axis, as in x.movedim(-1, 1)."
        )
    elif not same_shape and labels.shape[-1] == shape[1] and labels.shape[1] > 1:
        channels = labels.movedim(-1, 1)
    else:
        return labels
    values = channels.transpose(0, 1).float().numpy(force=True)
    return torch.from_numpy(class_numbers(values, "The batch of masks")).to(labels.device)


def _seems_one_hot(labels: Tensor, axis: int) -> bool:
    """Whether most pixels add up to one mark along this axis. The slices of a volume hardly ever do."""
    marks = labels.sum(axis, dtype=torch.float32)
    mark = 255 if labels.dtype != torch.bool and labels.max() == 255 else 1
    return bool(marks.max() < 1.01 * mark and (marks > 0.99 * mark).float().mean() > 0.5)
