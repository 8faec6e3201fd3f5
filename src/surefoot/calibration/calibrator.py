"""The base class of calibrators, which gives each of them `fit` and `predict_proba` on arrays."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.calibration.boxes import BoxCalibrator
from surefoot.core.arrays import Void
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.core.estimator_arrays import ArrayStyle, GivenOutputs, labelled_rows, read_labels
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.probabilities import in_unit_range

_FEW_CLASSES = 8  # along a shorter last axis, torch's softmax is several times slower than along the first


class Calibrator(Estimator):
    """Changes a model's logits, so that its probabilities match how often its answers are right.

    The methods take NumPy arrays, lists or tensors. They return tensors, on the same device, for tensors, and otherwise
    NumPy arrays. A subclass implements `fitted_to_logits` and `apply`.

    Attributes:
        classes_: The class numbers, from 0.
        n_features_in_: The number of columns that it was fitted on, which is 1 for a single sigmoid output.
        fitted_on_probs_: Whether `fit` was given `probs`.
        stage_: The fitted step, as a run or a guard would hold it. Its `summary` says what was fitted.

    Example:
        >>> from surefoot import calibration
        >>> probs, labels = [[0.99, 0.01]] * 4, [0, 0, 0, 1]
        >>> calibration.Temperature().fit(probs=probs, labels=labels).predict_proba(probs=[[0.99, 0.01]]).round(2)
        array([[0.75, 0.25]])
    """

    column_names_: tuple[str, ...] = ()  # of the data frame that it was fitted on

    def fit(
        self, logits: Any = None, labels: Any = None, *, probs: Any = None, groups: Any = None, void: Void = None
    ) -> Self:
        """Fit on held-out outputs, which the model was not trained on, and return the calibrator.

        Args:
            logits: (N, classes), or (N, classes, *spatial) for a segmenter. One sigmoid logit is (N,) or (N, 1).
            labels: (N,) or (N, *spatial) class numbers.
            probs: Probabilities of the same shape, in place of `logits`.
            groups: (N,) names or numbers, such as patients. Cross-validation keeps the rows of a group together.
            void: The label, or labels, of unlabelled pixels. By default it is 255, unless that is a class.
        """
        self.check_params()
        given = GivenOutputs.read(logits, probs, labels)
        self.stage_ = self._fit_stage(
            labelled_rows(_predictions(given), read_labels(labels, given.logits, void), groups)
        )
        self.n_features_in_, self.classes_ = given.values.shape[1], torch.arange(given.logits.shape[1]).numpy()
        self.fitted_on_probs_, self.column_names_ = given.are_probabilities, given.names
        return self

    def predict_proba(self, logits: Any = None, *, probs: Any = None) -> Any:
        """Return calibrated probabilities, as (N, classes, *spatial). One sigmoid output gives two columns.

        Args:
            logits: New outputs, with as many columns as in `fit`.
            probs: Probabilities in place of `logits`.
        """
        calibrated, style = self._calibrate(logits, probs)
        if calibrated.dim() == 2 and calibrated.shape[1] < _FEW_CLASSES:
            return style.convert(calibrated.T.softmax(0).T.contiguous())
        return style.convert(calibrated.softmax(1))

    def predict_log_proba(self, logits: Any = None, *, probs: Any = None) -> Any:
        """Return the logarithms of `predict_proba`, which do not underflow and can serve as calibrated logits.

        Args:
            logits: New outputs, with as many columns as in `fit`.
            probs: Probabilities in place of `logits`.
        """
        calibrated, style = self._calibrate(logits, probs)
        return style.convert(calibrated.log_softmax(1))

    def predict(self, logits: Any = None, *, probs: Any = None) -> Any:
        """Return the likeliest class after calibration, as (N, *spatial).

        Args:
            logits: New outputs, with as many columns as in `fit`.
            probs: Probabilities in place of `logits`.
        """
        calibrated, style = self._calibrate(logits, probs)
        return style.convert(calibrated.argmax(1))

    def _calibrate(self, logits: Any, probs: Any) -> tuple[Tensor, ArrayStyle]:
        self._check_fitted()
        given = GivenOutputs.read(logits, probs)
        given.check_columns(self.n_features_in_, self.column_names_)
        # A few sigmoid outputs cannot show what they are, but the fit can.
        is_ambiguous = probs is None and self.n_features_in_ == 1 and len(given.values) and in_unit_range(given.values)
        if self.fitted_on_probs_ and is_ambiguous:
            raise InputError(
                "It was fitted on probabilities, and these logits all lie in [0, 1]. Pass probs= here too."
            )
        with torch.no_grad():
            calibrated = self.stage_(_predictions(given)).logits if given.logits.numel() else given.logits
        return calibrated.to(given.style.dtype), given.style

    @property
    def _fitted_tensors(self) -> Mapping[str, Tensor]:
        self._check_fitted()
        return self.stage_.tensors

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags

        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags, tags.target_tags.required = "classifier", ClassifierTags(), True
        return tags

    # The rest is what a run calls, and what `fit` and `predict_proba` are built on.

    def fitted_to(self, held_out: LabelledPredictions) -> Estimator:
        """Return the fitted stage. Boxes are calibrated class by class, for their IoU and for being right."""
        if held_out.iou_targets is None:
            return self.fitted_to_logits(held_out)
        return BoxCalibrator(self.for_boxes()).fitted_to(held_out)

    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        """Fit to (rows, classes) logits and their labels, and return the stage that `with_state` makes."""
        raise NotImplementedError(f"{type(self).__name__} needs fitted_to_logits and apply, or fit and predict_proba")

    def apply(self, output: Predictions) -> Predictions:
        """Return the predictions with calibrated logits."""
        raise NotImplementedError(f"{type(self).__name__} needs apply")

    def for_boxes(self) -> Estimator:
        """Return the calibrator to use on boxes in place of this one. It must keep the order of their scores."""
        return self


def _predictions(given: GivenOutputs) -> Predictions:
    """Treat a single column as the score of one class, as a box's is, and not as two classes to be treated alike."""
    is_score = given.values.shape[1] == 1
    return Predictions(given.logits, torch.zeros_like(given.logits[:, 0], dtype=torch.int64) if is_score else None)
