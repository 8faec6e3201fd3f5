"""Prediction sets and promises on arrays. A guard sets its thresholds with the same functions."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.conformal.bounds import RISK, Array, fewest_flawless
from surefoot.conformal.promises import ErrorPlan, Positives, ScoredAnswers, bound_misses, control_misses
from surefoot.conformal.quantiles import CONFORMITIES, FAR, fewest_groups, group_weights, in_sets, least_conformity
from surefoot.conformal.ranked import certify_ranked
from surefoot.conformal.sample_size import sample_size
from surefoot.core.arrays import Void, as_tensor
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.estimator import BaseEstimator
from surefoot.core.estimator_arrays import GivenOutputs, read_labels, shuffled_groups


@dataclass(frozen=True)
class _Labelled:
    """The arguments of `fit`, checked. Each array has an entry for each labelled image or pixel."""

    given: GivenOutputs
    labelled: Tensor  # (N, *spatial) booleans that pick those entries
    labels: NDArray[np.int64]
    images: NDArray[np.int64]
    groups: NDArray[np.int64]  # unlike the others, this has an entry for each image

    @classmethod
    def read(cls, probs: Any, logits: Any, labels: Any, groups: Any, void: Void) -> Self:
        given = GivenOutputs.read(logits, probs, labels)
        numbers = read_labels(labels, given.checked, void).cpu()
        labelled = numbers >= 0
        images = labelled.nonzero()[:, 0].numpy()
        return cls(given, labelled, numbers[labelled].numpy(), images, shuffled_groups(groups, len(numbers)).numpy())

    @property
    def has_groups(self) -> bool:
        """Whether any group has several images."""
        return bool(self.groups.max() + 1 < len(self.groups))

    @property
    def is_independent(self) -> bool:
        """Whether each entry is a group of its own."""
        return self.labelled.dim() == 1 and not self.has_groups

    def pick(self, values: Tensor) -> Array:
        """Return the labelled entries of (N, *spatial) values, or of (N, *spatial, classes) ones."""
        is_whole = len(self.labels) == self.labelled.numel()
        return (values.flatten(0, self.labelled.dim() - 1) if is_whole else values[self.labelled]).numpy()


class _Threshold(BaseEstimator):
    """What the three estimators share."""

    n_features_in_: int
    column_names_: tuple[str, ...]

    def _note_columns(self, given: GivenOutputs) -> None:
        self.n_features_in_, self.column_names_ = given.values.shape[1], given.names

    def _read_new(self, probs: Any, logits: Any) -> GivenOutputs:
        """Check new outputs against those that it was fitted on."""
        self._check_fitted()
        given = GivenOutputs.read(logits, probs)
        given.check_columns(self.n_features_in_, self.column_names_)
        return given


class PredictionSets(_Threshold):
    """Split conformal prediction: sets of classes that hold the true one with at least a given probability.

    The probability is over both the new image and the data that it was fitted on.

    Args:
        coverage: That probability.
        method: "lac" keeps each class whose probability reaches a threshold, and gives the smallest sets (Sadinle et
            al. 2019). "aps" adds classes until enough probability is covered, and adapts more to hard images (Romano et
            al. 2020, without the random term).
        per_class: Reach the coverage for each true class, and not only on average over the classes.
        allow_empty: Let a set be empty. By default the likeliest class is always in it, as in a guard.

    Attributes:
        thresholds_: (classes,) least conformity at which each class enters a set. For "lac" it is a probability.

    Example:
        >>> from surefoot import conformal
        >>> probs, labels = [[0.7, 0.2, 0.1]] * 100, [0] * 75 + [1] * 23 + [2] * 2
        >>> conformal.PredictionSets(coverage=0.95).fit(probs, labels).predict([[0.7, 0.2, 0.1], [0.9, 0.05, 0.05]])
        array([[ True,  True, False],
               [ True, False, False]])
    """

    def __init__(
        self, coverage: float = 0.95, method: str = "lac", per_class: bool = False, allow_empty: bool = False
    ) -> None:
        self.coverage, self.method, self.per_class, self.allow_empty = coverage, method, per_class, allow_empty

    def check_params(self) -> None:
        self._check_number("coverage", below=1)
        if self.method not in CONFORMITIES:
            raise unknown_name("kind of prediction set", str(self.method), CONFORMITIES)

    def fit(
        self, probs: Any = None, labels: Any = None, *, logits: Any = None, groups: Any = None, void: Void = None
    ) -> Self:
        """Set the thresholds on held-out outputs. It warns if they are too few, and then puts a class in every set.

        Args:
            probs: (N, classes) or (N, classes, *spatial) probabilities. One sigmoid output is (N,) or (N, 1).
            labels: (N,) or (N, *spatial) class numbers.
            logits: Logits in place of `probs`.
            groups: (N,) names or numbers of the groups, such as patients, within which images depend on each other.
            void: The label, or labels, of unlabelled pixels. By default it is 255, unless that is a class.
        """
        self.check_params()
        rows = _Labelled.read(probs, logits, labels, groups, void)
        of_classes = rows.pick(CONFORMITIES[self.method](rows.given.probabilities()).movedim(1, -1))
        conformity, classes = of_classes[np.arange(len(of_classes)), rows.labels], of_classes.shape[1]
        parts = [rows.labels == each for each in range(classes)] if self.per_class else [rows.labels >= 0]
        weights = [group_weights(rows.images[part], rows.groups)[1] for part in parts]
        least = [
            least_conformity(conformity[part], each, self.coverage) for part, each in zip(parts, weights, strict=True)
        ]
        fewest = fewest_groups(1 - self.coverage)
        if too_few := sum(round(each.sum()) < fewest for each in weights):
            whose = f"{too_few} of the {classes} classes have" if self.per_class else "There are"
            result = "those classes are in every set" if self.per_class else "every set holds every class"
            needed = f"the {fewest} independent rows that a coverage of {self.coverage:g} needs"
            warnings.warn(f"{whose} fewer than {needed}, so {result}.", stacklevel=2)
        self.thresholds_ = np.resize(least, classes)
        self._note_columns(rows.given)
        return self

    def predict(self, probs: Any = None, *, logits: Any = None) -> Any:
        """Return (N, classes, *spatial) booleans that say which classes are in each set.

        Args:
            probs: New probabilities, with as many columns as in `fit`.
            logits: Logits in place of `probs`.
        """
        given = self._read_new(probs, logits)
        new = given.probabilities()
        thresholds = new.new_tensor(self.thresholds_).view(-1, *[1] * (new.dim() - 2))
        always = None if self.allow_empty else _likeliest(new)
        return given.style.convert(in_sets(new, self.method, thresholds, always))


class ErrorControl(_Threshold):
    """A threshold on the confidence, above which at most a given share of the answers is wrong.

    This is the promise of `--max-error`. Independent images all test the threshold. With groups or pixels, `fit` orders
    the candidate thresholds on one part of the data, and tests them in that order on the rest. If none can be
    certified, it warns, and `predict` accepts nothing.

    Args:
        max_error: The share of the accepted answers that may be wrong.
        risk: The chance that the data given to `fit` misleads it, so that the true share is higher.
        reserve: The share of the groups that is reserved for the test. By default it is three quarters, and
            independent images are not divided at all.

    Attributes:
        certified_: Whether a threshold passed the test.
        threshold_: The least confidence, or score, that is accepted. It is infinite if none passed.
        bound_: `max_error` if a threshold passed, and otherwise the higher share that could be certified.

    Example:
        >>> from surefoot import conformal
        >>> probs, labels = [[0.99, 0.01], [0.6, 0.4], [0.6, 0.4]] * 300, [0, 0, 1] * 300
        >>> control = conformal.ErrorControl(max_error=0.05).fit(probs, labels)
        >>> control.certified_, control.threshold_
        (True, 0.99)
        >>> control.predict([[0.995, 0.005], [0.7, 0.3]])
        array([ True, False])
    """

    def __init__(self, max_error: float = 0.05, risk: float = RISK, reserve: float | None = None) -> None:
        self.max_error, self.risk, self.reserve = max_error, risk, reserve

    def check_params(self) -> None:
        for name in self.get_params():
            self._check_number(name, below=1)

    def fit(
        self,
        probs: Any = None,
        labels: Any = None,
        *,
        logits: Any = None,
        scores: Any = None,
        groups: Any = None,
        void: Void = None,
    ) -> Self:
        """Find and test the threshold. Use data that neither the model nor its calibrator was fitted on.

        Args:
            probs: (N, classes) or (N, classes, *spatial) probabilities. One sigmoid output is (N,) or (N, 1).
            labels: (N,) or (N, *spatial) class numbers.
            logits: Logits in place of `probs`.
            scores: (N, *spatial) numbers to set the threshold on in place of the confidence. Higher is surer.
            groups: (N,) names or numbers of the groups, such as patients, within which images depend on each other.
            void: The label, or labels, of unlabelled pixels. By default it is 255, unless that is a class.
        """
        self.check_params()
        rows = _Labelled.read(probs, logits, labels, groups, void)
        confidence, predicted = rows.given.exact_probabilities().max(1)
        columns = (
            rows.pick(_scores_or(confidence, scores)),
            rows.pick(predicted) != rows.labels,
            1 - rows.pick(confidence),
        )

        def answers(part: NDArray[np.bool_]) -> ScoredAnswers:
            group, weights = group_weights(rows.images[part], rows.groups)
            score, wrong, doubt = (each[part].astype(np.float64) for each in columns)
            pooled = None if rows.is_independent else np.ones(len(group))
            return ScoredAnswers(score, wrong, doubt, group, weights, round(weights.sum()), rows.is_independent, pooled)

        if rows.is_independent and self.reserve is None:
            plan = ErrorPlan(answers(rows.labels >= 0), self.max_error, self.risk)
            (threshold, bound), tested = certify_ranked(plan.rest, self.max_error, self.risk), None
        else:
            reserved = rows.groups[rows.images] < int((self.reserve or 0.75) * (rows.groups.max() + 1))
            if reserved.all() or not reserved.any():
                raise InputError("There are too few independent images to reserve some of them for the test.")
            plan = ErrorPlan(answers(~reserved), self.max_error, self.risk)
            threshold, bound = plan.certify(tested := answers(reserved))
        assert bound is not None
        self.certified_, self.bound_ = bool(bound <= self.max_error), float(bound)
        lowest = 0.0 if scores is None else -math.inf  # the last candidate accepts everything
        self.threshold_ = (threshold if threshold > -FAR else lowest) if self.certified_ else math.inf
        self.uses_scores_ = scores is not None
        self._note_columns(rows.given)
        if not self.certified_:
            needed = sample_size(plan, tested, ranked=None if tested else plan.rest).groups
            mend = "More data may help" if needed < math.inf else "No threshold seems to reach it"
            message = f"An error of {self.max_error:g} cannot be certified, only {bound:.3g}, so nothing is accepted."
            warnings.warn(f"{message} {mend}; or raise max_error.", stacklevel=2)
        return self

    def predict(self, probs: Any = None, *, logits: Any = None, scores: Any = None) -> Any:
        """Return (N, *spatial) booleans: True to accept the likeliest class, and False to refer the answer.

        Args:
            probs: New probabilities, with as many columns as in `fit`.
            logits: Logits in place of `probs`.
            scores: Their scores, if `fit` was given scores.
        """
        given = self._read_new(probs, logits)
        if self.uses_scores_ != (scores is not None):
            raise InputError("Pass scores= to both fit and predict, or to neither.")
        return given.style.convert(_scores_or(given.exact_probabilities().amax(1), scores) >= self.threshold_)


class MissControl(_Threshold):
    """A threshold on one class's probability that misses at most a given share of the true cases of that class.

    This is the promise of `--max-miss`. If it cannot be certified, `fit` warns, and `predict` flags everything.

    Args:
        max_miss: The share of the class's images, or pixels, that may go unflagged.
        positive: The number of the class.
        risk: The chance that the data given to `fit` misleads it, so that the true share is higher.
        on_average: Bound only the expected share, by conformal risk control, as a guard does for masks. That needs far
            fewer images, and `risk` plays no part.

    Attributes:
        certified_: Whether a threshold passed the test.
        threshold_: The class's probability above which a case is flagged.
        log_odds_: The same threshold as log-odds, which is what `predict` compares.

    Example:
        >>> from surefoot import conformal
        >>> probs, labels = [0.05, 0.3, 0.9] * 100, [0, 1, 1] * 100
        >>> conformal.MissControl(max_miss=0.05).fit(probs, labels).predict([0.1, 0.3])
        array([False,  True])
    """

    def __init__(self, max_miss: float = 0.05, positive: int = 1, risk: float = RISK, on_average: bool = False) -> None:
        self.max_miss, self.positive, self.risk, self.on_average = max_miss, positive, risk, on_average

    def check_params(self) -> None:
        self._check_number("max_miss", below=1)
        self._check_number("risk", below=1)

    def fit(
        self, probs: Any = None, labels: Any = None, *, logits: Any = None, groups: Any = None, void: Void = None
    ) -> Self:
        """Find and test the threshold. Use data that neither the model nor its calibrator was fitted on.

        Args:
            probs: (N, classes) or (N, classes, *spatial) probabilities. One sigmoid output is (N,) or (N, 1).
            labels: (N,) or (N, *spatial) class numbers.
            logits: Logits in place of `probs`.
            groups: (N,) names or numbers of the groups, such as patients, within which images depend on each other.
            void: The label, or labels, of unlabelled pixels. By default it is 255, unless that is a class.
        """
        self.check_params()
        rows = _Labelled.read(probs, logits, labels, groups, void)
        self._check_number("positive", above=-1, below=rows.given.checked.shape[1], whole=True)
        if not (is_positive := rows.labels == self.positive).any():
            raise InputError(f"No label is {self.positive}, so there is nothing to miss. Name the class as positive=.")
        scores, images = (
            rows.pick(self._log_odds(rows.given.exact_probabilities()))[is_positive],
            rows.images[is_positive],
        )
        pooled = 1 / np.bincount(images)[images] if rows.has_groups else None
        positives = Positives(scores, *group_weights(images, rows.groups), rows.is_independent, pooled)
        if self.on_average:
            threshold, bound = control_misses(positives, self.max_miss, -FAR)
            fewest = fewest_groups(self.max_miss)
        else:
            threshold, bound = bound_misses(positives, self.max_miss, -FAR, self.risk)
            fewest = fewest_flawless(self.max_miss, positives.single, self.risk)
        self.certified_ = bool(threshold > -FAR and bound == self.max_miss)
        self.log_odds_ = threshold if self.certified_ else -math.inf
        self.threshold_ = torch.tensor(self.log_odds_, dtype=torch.float64).sigmoid().item()
        self._note_columns(rows.given)
        if not self.certified_:
            message = f"Misses of {self.max_miss:g} cannot be certified, so everything is flagged."
            warnings.warn(
                f"{message} It takes {fewest} independent cases or more, and there are {positives.worth:g}.",
                stacklevel=2,
            )
        return self

    def predict(self, probs: Any = None, *, logits: Any = None) -> Any:
        """Return (N, *spatial) booleans: True where the class is flagged.

        Args:
            probs: New probabilities, with as many columns as in `fit`.
            logits: Logits in place of `probs`.
        """
        given = self._read_new(probs, logits)
        return given.style.convert(self._log_odds(given.exact_probabilities()) > self.log_odds_)

    def _log_odds(self, probs: Tensor) -> Tensor:
        return probs[:, self.positive].logit().clamp(-1e3, 1e3)


def _likeliest(probs: Tensor) -> Tensor:
    return torch.from_numpy(probs.numpy().argmax(1)) if probs.dim() == 2 else probs.argmax(1)


def _scores_or(confidence: Tensor, scores: Any) -> Tensor:
    """Return the user's scores, after checking them against the confidences, or else the confidences."""
    if scores is None:
        return confidence
    values = as_tensor(scores, "The scores").cpu().double()
    if values.shape != confidence.shape or not values.isfinite().all():
        raise InputError(f"The scores should be finite numbers of the shape {list(confidence.shape)}.")
    return values
