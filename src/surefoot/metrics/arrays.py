"""Runs an accumulator over arrays that are given all at once. Each public function of probabilities is a call to it."""

import math
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import Void, as_tensor, checked_probabilities, labels_for, log_probabilities, with_class_axis
from surefoot.core.errors import InputError
from surefoot.core.metric import Layout, Metric, MetricType, Outcomes
from surefoot.core.odds import top_class
from surefoot.metrics.calibration import Calibration
from surefoot.metrics.categorical import categorical_outcomes
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet, needed_for
from surefoot.metrics.ranking import ExactRanking, HistogramRanking

_PIECE_VALUES = 1 << 20  # this many logits are worked on at a time
# These metrics read only each answer's class and confidence.
_OF_TOP_CLASS = {"accuracy", "balanced_accuracy", "smooth_ece", *Calibration.metrics, *ExactRanking.metrics}
_APPLY_SOFTMAX = "If they are logits, apply softmax first (or sigmoid, to a single output)."


def probs_and_labels(probs: Any, labels: Any, void: Void) -> tuple[Tensor, Tensor]:
    """Check probabilities and labels, and return them as (N, classes, *spatial) and (N, *spatial) class numbers."""
    labels = as_tensor(labels, "The labels")
    probs = checked_probabilities(with_class_axis(probs, labels), _APPLY_SOFTMAX)
    if not probs.numel():
        raise InputError("There are no probabilities to measure.")
    return probs, labels_for(labels, probs, void)


def measure(name: str, accumulator: type[Metric], probs: Any, labels: Any, void: Void, bins: int = 15) -> float:
    """Compute the metric `name` with its accumulator, or return NaN. Masks are ranked by histogram, as in a run."""
    check_bins(bins)
    return measure_checked(name, accumulator, *probs_and_labels(probs, labels, void), bins)


def measure_checked(name: str, accumulator: MetricType, probs: Tensor, labels: Tensor, bins: int = 15) -> float:
    """Do what `measure` does, for what `probs_and_labels` has returned."""
    are_masks, classes = probs.dim() > 2, probs.shape[1]
    ranking = HistogramRanking if are_masks else ExactRanking
    metric_types = needed_for([name], [ranking] if accumulator is ExactRanking else [ranking, accumulator])
    metric_set = MetricSet(metric_types, Layout(classes, blocks=1, bins=bins, by_name=True))
    rows, step = probs.transpose(0, 1).flatten(1).T, max(1, _PIECE_VALUES // classes)
    for piece, truth in zip(rows.split(step), labels.flatten().split(step), strict=True):
        zeros = truth.new_zeros(1).expand(len(truth))
        with torch.inference_mode():
            if name in _OF_TOP_CLASS:
                metric_set.update([_top_class_outcomes(piece, truth, zeros, are_masks)])
            else:
                metric_set.update([categorical_outcomes(log_probabilities(piece), truth, zeros, zeros, are_masks)])
    return metric_set.values(resample(1, 1), [name]).get(name, math.nan)


def _top_class_outcomes(probs: Tensor, truth: Tensor, zeros: Tensor, are_pixels: bool) -> Outcomes:
    """Compute outcomes that have no losses. That saves taking the logarithm of every class's probability."""
    probs = probs.T[None] if are_pixels else probs  # a class's pixels lie side by side
    predicted = top_class(probs)
    top, others = probs.gather(1, predicted).flatten(), probs.scatter(1, predicted, 0).sum(1).flatten()
    rank, predicted = log_probabilities(top) - log_probabilities(others), predicted.flatten()
    weights = (truth >= 0).float() if are_pixels else None
    return Outcomes(rank.sigmoid(), rank, predicted == truth, predicted, zeros, zeros, truth, weights=weights)


def check_bins(bins: int) -> None:
    """Refuse a number of bins that is not a positive whole number."""
    if not hasattr(bins, "__index__") or bins < 1:
        raise InputError(f"The number of bins must be a whole number of at least 1, not {bins!r}.")
