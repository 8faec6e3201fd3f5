"""Conformal prediction sets and conformal risk control. Both bound an expectation."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

FAR = 1e30  # stands in for infinity among scores and thresholds, since JSON has none
NEVER = FAR / 2  # a threshold that only FAR exceeds


def conformal_threshold(scores: ArrayLike, level: float, weights: ArrayLike | None = None) -> float:
    """A new score exceeds this with a chance of at most `level`. Infinite where the scores are too few to tell.

    Of n scores it is the one of rank ceil((n + 1)(1 - level)). With `weights`, which sum to at most 1 within each
    independent group, it is conformal risk control (Angelopoulos et al. 2024) of the share of new scores above it.
    """
    values = np.asarray(scores, dtype=np.float64)
    order = np.argsort(values)
    mass = np.cumsum(np.ones(len(values)) if weights is None else np.asarray(weights, dtype=np.float64)[order])
    place = np.searchsorted(mass, (round(mass[-1], 6) + 1) * (1 - level) - 1e-7) if len(values) else 0
    return float(values[order[place]]) if place < len(values) else math.inf


def fewest_groups(level: float) -> int:
    """That give a finite threshold."""
    return math.ceil(1 / level - 1 - 1e-9)


def lac(probs: Tensor) -> Tensor:
    """How well each class conforms: its probability (Sadinle et al. 2019), which gives the smallest sets."""
    return probs


def aps(probs: Tensor) -> Tensor:
    """Its probability and that of all less likely classes (Romano et al. 2020, without the random term)."""
    rising, order = probs.topk(probs.shape[1], dim=1, largest=False)
    return torch.zeros_like(probs).scatter(1, order, rising.cumsum(1))


CONFORMITIES = {"lac": lac, "aps": aps}
