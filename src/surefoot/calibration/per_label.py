"""Calibration and thresholds for a multi-label model, whose every output is a sigmoid of its own."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.arrays import as_log_odds, as_multi_hot, as_tensor, check_not_probabilities
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.estimator_arrays import ArrayStyle, check_order, column_names
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.probabilities import ProbabilityCheck

Array = NDArray[np.float64]

_BINS = 64  # each label's scores are summed into so many bins on either side of the truth, and the fit reads only those
_MOST_VALUES = 1 << 24  # of larger maps, `fit` takes a uniform sample of the pixels
_VALUES_AT_ONCE = 1 << 18  # as many as a CPU's cache holds
_FLATTEST = 0.01  # the least slope, for scores that are scaled to a standard deviation of 1
_SATURATED = 17.0  # the log-odds from which a float32 sigmoid gives 1
_ROUNDS = 15  # of expectation-maximisation
# Before the data is seen, the labels' slopes are taken to differ by a fifth and their offsets by 1. That belief counts
# for as much as two labels.
_SLOPE_SPREAD, _OFFSET_SPREAD, _PRIOR_LABELS = 0.2, 1.0, 2
_PRIOR_POSITIVES = 10  # a label with this many positives gets a threshold halfway between its own and the shared one
_LOWEST_THRESHOLD = 0.1  # for a label that the model cannot find, F1 would be best if every image were tagged


class PerLabel(Estimator):
    """Platt scaling and a threshold for each label of a multi-label model. Rare labels borrow from the others.

    Each label's probability becomes sigmoid(slope × logit + offset). The labels' lines share a Gaussian prior, which is
    itself fitted (empirical Bayes), so a label with few positives stays near the line that the others have. Slopes are
    positive, so no label's average precision changes.

    A label's threshold is the one with the highest expected F1, which is half of that F1 (Lipton et al. 2014). It is
    shrunk towards the threshold that suits all labels together, and is never below a probability of 0.1.

    The methods take NumPy arrays, lists or tensors, and return tensors for tensors and otherwise NumPy arrays. Further
    axes after the labels, as for overlapping regions of an image, are calibrated alike.

    Attributes:
        slope_: (labels,) factors on the logits.
        offset_: (labels,) what is then added to them.
        thresholds_: (labels,) the model's own, uncalibrated probability above which `predict` gives each label.
        stage_: The fitted step, as a run or a guard would hold it.

    Example:
        >>> import torch
        >>> from surefoot import calibration
        >>> true_logits = 2 * torch.randn(20000, 2, generator=torch.Generator().manual_seed(0)) - 2
        >>> labels = torch.bernoulli(true_logits.sigmoid(), generator=torch.Generator().manual_seed(1))
        >>> fitted = calibration.PerLabel().fit(true_logits * torch.tensor([2.0, 1.0]), labels)
        >>> fitted.slope_.round(1).tolist()
        [0.5, 1.0]
        >>> fitted.predict([[3.0, -3.0]])
        array([[ True, False]])
    """

    name = "per-label"
    column_names_: tuple[str, ...] = ()  # of the data frame that it was fitted on

    def fit(self, logits: Any = None, labels: Any = None, *, probs: Any = None) -> Self:
        """Fit on held-out outputs, which the model was not trained on, and return the calibrator.

        Args:
            logits: (N, labels, *spatial), each the input of a sigmoid.
            labels: 0 or 1, in the same shape.
            probs: Probabilities of the same shape, in place of `logits`.
        """
        log_odds, _ = _read(logits, probs)
        if labels is None:
            raise InputError("fit needs labels=: 1 where an image has a label, and 0 where it has not.")
        present = as_multi_hot(as_tensor(labels, "The labels"), log_odds)
        rows, marks = (each.movedim(1, -1).flatten(0, -2) for each in (log_odds, present))
        if (share := _MOST_VALUES / max(1, rows.numel())) < 1:
            kept = (torch.rand(len(rows), generator=torch.Generator().manual_seed(0)) < share).to(rows.device)
            rows, marks = rows[kept], marks[kept]
        unused = marks.new_zeros(len(rows), dtype=torch.int64)
        self.stage_ = self._fit_stage(
            LabelledPredictions(rows, labels=unused, blocks=unused, seeds=unused, multi_hot=marks)
        )
        self.column_names_ = column_names(logits if probs is None else probs)
        return self

    def predict_proba(self, logits: Any = None, *, probs: Any = None) -> Any:
        """Return each label's calibrated probability, as (N, labels, *spatial).

        Args:
            logits: New outputs, with as many labels as in `fit`.
            probs: Probabilities in place of `logits`.
        """
        output, style = self._calibrate(logits, probs)
        return style.convert(output.logits.to(style.dtype).sigmoid())

    def predict(self, logits: Any = None, *, probs: Any = None) -> Any:
        """Return (N, labels, *spatial) booleans that mark the labels above their thresholds.

        Args:
            logits: New outputs, with as many labels as in `fit`.
            probs: Probabilities in place of `logits`.
        """
        output, style = self._calibrate(logits, probs)
        return style.convert(output.extras["tagged"])

    @property
    def slope_(self) -> Any:
        return self._fitted("slope").double().numpy()

    @property
    def offset_(self) -> Any:
        return self._fitted("offset").double().numpy()

    @property
    def thresholds_(self) -> Any:
        self._check_fitted()
        return own_thresholds(self.stage_).numpy()

    def _fitted(self, name: str) -> Tensor:
        self._check_fitted()
        return self.stage_.tensors[name].cpu()

    def _calibrate(self, logits: Any, probs: Any) -> tuple[Predictions, ArrayStyle]:
        log_odds, style = _read(logits, probs)
        if log_odds.shape[1] != (labels := len(self._fitted("slope"))):
            raise InputError(f"These outputs have {log_odds.shape[1]} labels, but it was fitted on {labels}.")
        check_order(column_names(logits if probs is None else probs), self.column_names_)
        return self.stage_(Predictions(log_odds)), style

    # The rest is what a run calls, and what `fit` and `predict_proba` are built on.

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        """Fit to (rows, labels) log-odds and the rows' `multi_hot` truth. A row is an image or a pixel."""
        present = held_out.multi_hot
        if present is None or not present.any() or present.all():
            raise Inapplicable("it needs labels that are present in some images, and absent from others")
        bins = _Bins.of(held_out.logits.cpu(), present.cpu())
        lines = _shrunk_lines(bins)
        slope = lines[:, 0] / bins.scale
        found = {"slope": slope, "offset": lines[:, 1] - slope * bins.centre, "threshold": _thresholds(bins, lines)}
        tensors = {name: torch.from_numpy(values).float() for name, values in found.items()}
        return self.with_state(tensors, f"for each label: slopes from {slope.min():.3g} to {slope.max():.3g}")

    def apply(self, output: Predictions) -> Predictions:
        """Calibrate (rows, labels, *spatial) log-odds, and mark in `extras["tagged"]` those above their thresholds."""
        shape = (-1, *[1] * (output.logits.dim() - 2))
        slope, offset, threshold = (self.tensors[name].view(shape) for name in ("slope", "offset", "threshold"))
        log_odds = output.logits * slope + offset
        return replace(output, logits=log_odds, extras={**output.extras, "tagged": log_odds > threshold})


def own_thresholds(stage: Estimator) -> Tensor:
    """Return a fitted `PerLabel` stage's thresholds as the model's own, uncalibrated probabilities."""
    slope, offset, threshold = (stage.tensors[name].cpu().double() for name in ("slope", "offset", "threshold"))
    return ((threshold - offset) / slope).sigmoid()


def _read(logits: Any, probs: Any) -> tuple[Tensor, ArrayStyle]:
    if (logits is None) == (probs is None):
        raise InputError("Give the model's outputs once: either as logits=, or as probs=.")
    given = logits if probs is None else probs
    values = as_tensor(given, "The outputs", torch.float64)
    if values.dim() < 2:
        raise InputError(f"The outputs have the shape {list(values.shape)}. It should be (N, labels).")
    if probs is not None:
        return as_log_odds(values, are_probabilities=True).clamp_(-_SATURATED, _SATURATED), ArrayStyle.of(given)
    check_not_probabilities(values.reshape(-1, 1), ProbabilityCheck(), "Pass them as probs=.")
    return as_log_odds(values, are_probabilities=False), ArrayStyle.of(given)


class _Bins(NamedTuple):
    """Each label's scores as a few weighted points. Every table is (labels, points)."""

    scores: Array  # the mean in each bin, less `centre` and divided by `scale`
    counts: Array
    targets: Array  # about 1 in the bins of positives, and 0 in those of negatives
    centre: float
    scale: float

    @classmethod
    def of(cls, log_odds: Tensor, present: Tensor) -> Self:
        labels = log_odds.shape[1]
        # Halfway between the positives and the negatives is where precision matters, and where slope and offset
        # depend least on each other. Medians are not moved by a few saturated outputs.
        step = 1 + len(log_odds) * labels // 100_000
        positives, others = torch.from_numpy(log_odds.numpy()[present.numpy()]), log_odds[::step].flatten()
        centre = float(positives.median() + others.median()) / 2
        scale = float((torch.cat([positives[::step], others]) - centre).abs().median()) or 1.0
        sums_by_cell, rows = (
            torch.zeros(2, 2 * _BINS * labels, dtype=torch.float64),
            max(1024, _VALUES_AT_ONCE // labels),
        )
        for part, marks in zip(log_odds.split(rows), present.split(rows), strict=True):
            scores = (part - centre).div_(scale).clamp_(-1e3, 1e3)
            cells = scores.div(scores.abs().add_(2)).add_(1).mul_(_BINS / 2).int().add_(marks, alpha=_BINS)
            cells = cells.add_(torch.arange(labels, dtype=torch.int32), alpha=2 * _BINS).flatten()
            for total, values in zip(sums_by_cell, (None, scores.flatten().double()), strict=True):
                total += cells.bincount(values, len(total))
        counts, sums = sums_by_cell.view(2, labels, -1).numpy()
        # Platt's soft targets keep the optimum finite where the scores separate the positives perfectly.
        soft = [1 / (log_odds.numel() - len(positives) + 2), 1 - 1 / (len(positives) + 2)]
        targets = np.broadcast_to(np.repeat(soft, _BINS), counts.shape)
        return cls(sums / counts.clip(min=1), counts, targets, centre, scale)

    def pooled(self) -> Self:
        """Return the same points, as if they were all of one label."""
        counts, sums = (each.sum(0, keepdims=True) for each in (self.counts, self.counts * self.scores))
        return self._replace(scores=sums / counts.clip(min=1), counts=counts, targets=self.targets[:1])

    def log_odds(self, lines: Array) -> Array:
        return lines[:, :1] * self.scores + lines[:, 1:]


def _shrunk_lines(bins: _Bins) -> Array:
    """Return each label's (slope, offset), at the mode of its posterior under a prior that is fitted on all labels."""
    pooled, line = bins.pooled(), np.array([[1.0, 0.0]])
    for _ in range(2 * _ROUNDS):
        line, _ = _newton_step(pooled, line, np.array([1.0, 0.0]), 0.01 * np.eye(2))
    mean, lines = line[0], line.repeat(len(bins.counts), 0)
    covariance = believed = np.diag([_SLOPE_SPREAD * max(mean[0], 1), _OFFSET_SPREAD]) ** 2
    for _ in range(_ROUNDS):
        lines, uncertainty = _newton_step(bins, lines, mean, np.linalg.inv(covariance))
        mean = lines.mean(0)
        scatter = (lines - mean).T @ (lines - mean) + uncertainty.sum(0)
        covariance = (scatter + _PRIOR_LABELS * believed) / (len(lines) + _PRIOR_LABELS)
    return lines


def _newton_step(bins: _Bins, lines: Array, mean: Array, precision: Array) -> tuple[Array, Array]:
    """Improve each label's line under a Gaussian prior. Return the lines and their (labels, 2, 2) covariances."""

    def losses(tried: Array) -> Array:
        log_odds, away = bins.log_odds(tried), tried - mean
        nll = (bins.counts * (np.logaddexp(0, log_odds) - bins.targets * log_odds)).sum(1)
        return nll + (away @ precision * away).sum(1) / 2

    chances = _sigmoid(bins.log_odds(lines))
    errors, weights = bins.counts * (chances - bins.targets), bins.counts * chances * (1 - chances)
    gradient = np.stack([(errors * bins.scores).sum(1), errors.sum(1)], 1) + (lines - mean) @ precision
    moments = np.stack([(weights * bins.scores**power).sum(1) for power in (2, 1, 1, 0)], 1)
    hessian = moments.reshape(-1, 2, 2) + precision
    covariance = np.linalg.inv(hessian)
    step = (covariance @ gradient[..., None])[..., 0]
    room = lines[:, 0] - _FLATTEST
    along_the_floor = np.stack([room, (gradient[:, 1] - hessian[:, 0, 1] * room) / hessian[:, 1, 1]], 1)
    step = np.where((step[:, 0] > room)[:, None], along_the_floor, step)
    before = losses(lines)
    for _ in range(20):
        if not (worse := losses(lines - step) > before * (1 + 1e-9)).any():
            break
        step[worse] /= 2
    return lines - step, covariance


def _thresholds(bins: _Bins, lines: Array) -> Array:
    """Return each label's threshold, as calibrated log-odds."""
    chances = _sigmoid(bins.log_odds(lines))
    own = _half_of_best_f1(chances, bins.counts)
    shared = _half_of_best_f1(chances.reshape(1, -1), bins.counts.reshape(1, -1))
    positives = bins.counts[:, _BINS:].sum(1)
    shrunk = ((positives * own + _PRIOR_POSITIVES * shared) / (positives + _PRIOR_POSITIVES)).clip(_LOWEST_THRESHOLD)
    return np.log(shrunk / (1 - shrunk))


def _half_of_best_f1(chances: Array, counts: Array) -> Array:
    """For each row of calibrated probabilities, return half of the highest F1 that any threshold is expected to give.

    The probabilities stand in for the labels, which for a rare label would be too noisy to choose a threshold by.
    """
    order = np.argsort(-chances, axis=1)
    found, tagged = (np.take_along_axis(each, order, 1).cumsum(1) for each in (chances * counts, counts))
    return (found / (tagged + found[:, -1:]).clip(min=1e-12)).max(1)


def _sigmoid(log_odds: Array) -> Array:
    return (1 + np.tanh(log_odds / 2)) / 2
