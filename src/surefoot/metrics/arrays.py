"""Runs an accumulator over arrays that are given all at once. Each public function of probabilities is a call to it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import Void, as_tensor, checked_probabilities, labels_for, log_probabilities, with_class_axis
from surefoot.core.errors import InputError
from surefoot.core.metric import Layout, Metric, MetricType, Outcomes
from surefoot.core.odds import top_class
from surefoot.metrics.categorical import categorical_outcomes
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet, needed_for
from surefoot.metrics.ranking import ExactRanking, HistogramRanking

_PIECE_VALUES = 1 << 20  # this many logits are worked on at a time
_OF_EVERY_CLASS = ("nll", "brier", "classwise_ece")  # the other metrics read only the top class
_APPLY_SOFTMAX = "If they are logits, apply softmax first (or sigmoid, to a single output)."


def logits_and_labels(probs: Any, labels: Any, void: Void) -> tuple[Tensor, Tensor]:
    """Check probabilities and labels, and return (N, classes, *spatial) logits and (N, *spatial) class numbers."""
    probs, labels = _checked(probs, labels, void)
    return log_probabilities(probs), labels


def _checked(probs: Any, labels: Any, void: Void) -> tuple[Tensor, Tensor]:
    labels = as_tensor(labels, "The labels")
    probs = checked_probabilities(with_class_axis(probs, labels), _APPLY_SOFTMAX)
    if not probs.numel():
        raise InputError("There are no probabilities to measure.")
    return probs, labels_for(labels, probs, void)


def measure(name: str, accumulator: type[Metric], probs: Any, labels: Any, void: Void, bins: int = 15) -> float:
    """Compute the metric `name` with its accumulator, or return NaN. Masks are ranked by histogram, as in a run."""
    check_bins(bins)
    probs, labels = _checked(probs, labels, void)
    if probs.dim() == 2 and name not in _OF_EVERY_CLASS:
        return _measured(name, accumulator, probs, labels, bins, _top_label_outcomes)
    return measure_logits(name, accumulator, log_probabilities(probs), labels, bins)


def measure_logits(name: str, accumulator: MetricType, logits: Tensor, labels: Tensor, bins: int = 15) -> float:
    """Do what `measure` does, for what `logits_and_labels` has returned."""
    return _measured(name, accumulator, logits, labels, bins, partial(categorical_outcomes, has_void=logits.dim() > 2))


def _measured(
    name: str, accumulator: MetricType, outputs: Tensor, labels: Tensor, bins: int, outcomes_of: Callable[..., Outcomes]
) -> float:
    classes, ranking = outputs.shape[1], HistogramRanking if outputs.dim() > 2 else ExactRanking
    metric_types = needed_for([name], [ranking] if accumulator is ExactRanking else [ranking, accumulator])
    metric_set = MetricSet(metric_types, Layout(classes, blocks=1, bins=bins, by_name=True))
    rows, step = outputs.transpose(0, 1).flatten(1).T, max(1, _PIECE_VALUES // classes)
    for piece, truth in zip(rows.split(step), labels.flatten().split(step), strict=True):
        zeros = truth.new_zeros(1).expand(len(truth))
        with torch.inference_mode():
            metric_set.update([outcomes_of(piece, truth, zeros, zeros)])
    return metric_set.values(resample(1, 1), [name]).get(name, math.nan)


def _top_label_outcomes(probs: Tensor, truth: Tensor, positions: Tensor, blocks: Tensor) -> Outcomes:
    """Compute outcomes that have no losses. That saves taking the logarithm of every class's probability."""
    predicted = top_class(probs)
    top, others = probs.gather(1, predicted)[:, 0], probs.scatter(1, predicted, 0).sum(1)
    rank, predicted = log_probabilities(top) - log_probabilities(others), predicted[:, 0]
    return Outcomes(rank.sigmoid(), rank, predicted == truth, predicted, positions, blocks, truth)


def check_bins(bins: int) -> None:
    """Refuse a number of bins that is not a positive whole number."""
    if not hasattr(bins, "__index__") or bins < 1:
        raise InputError(f"The number of bins must be a whole number of at least 1, not {bins!r}.")
