"""The public metric functions that are about classes, rather than about confidence."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import log_probabilities
from surefoot.core.errors import InputError
from surefoot.core.metric import MetricType
from surefoot.core.screening import screening_for
from surefoot.metrics.arrays import measure_checked, probs_and_labels
from surefoot.metrics.class_ranking import BalancedAccuracy, ClassRanking, against_the_rest
from surefoot.metrics.ranking import Ranked
from surefoot.metrics.screening import ScreeningMetrics, ScreeningScores, sensitivity_at, specificity_at


def balanced_accuracy(probs: Any, labels: Any) -> float:
    """Compute the accuracy that the model would have if all classes were equally common.

        balanced accuracy = mean over the classes in `labels` of the share of that class that is predicted

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.balanced_accuracy([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1]), 3)
        0.583
    """
    return measure_checked("balanced_accuracy", BalancedAccuracy, *_of_images(probs, labels))


def class_auroc(probs: Any, labels: Any, *, positive: int | None = None) -> float:
    """Compute the area under the ROC curve of a class against the rest, which is the usual AUROC of a classifier.

        AUROC = P(p[k] is higher for an image of class k than for another image) + P(they are equal) / 2

    `auroc` is another figure: it measures how well confidence separates right answers from wrong ones.

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of one class to measure. The default is 1 of two classes, and the mean over more.

    Returns:
        A number from 0 to 1, where 0.5 is chance. A class that `labels` lacks is left out of the mean.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.class_auroc([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1]), 3)
        0.833
    """
    return _of_positives("class_auroc", probs, labels, positive, otherwise=ClassRanking)


def class_aupr(probs: Any, labels: Any, *, positive: int | None = None, prevalence: float | None = None) -> float:
    """Compute the average precision of a class against the rest, without interpolation.

        AUPR = mean over the images i of class k of their share among the images whose p[k] is at least that of i

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of one class to measure. The default is 1 of two classes, and the mean over more.
        prevalence: The share of positives in use, if it is not their share of `labels`.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.class_aupr([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1]), 3)
        0.833
    """
    return _of_positives("class_aupr", probs, labels, positive, prevalence, otherwise=ClassRanking)


def sensitivity(probs: Any, labels: Any, *, positive: int | None = None) -> float:
    """Compute the share of the positives whose likeliest class is the positive one. It is also called recall.

        sensitivity = TP / (TP + FN)

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of the positive class. With two classes, the default is 1.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if there is no positive.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.sensitivity([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1]), 3)
        0.5
    """
    return _of_positives("sensitivity", probs, labels, positive)


def specificity(probs: Any, labels: Any, *, positive: int | None = None) -> float:
    """Compute the share of the negatives whose likeliest class is not the positive one.

        specificity = TN / (TN + FP)

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of the positive class. With two classes, the default is 1.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if there is no negative.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.specificity([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1]), 3)
        0.667
    """
    return _of_positives("specificity", probs, labels, positive)


def ppv(probs: Any, labels: Any, *, positive: int | None = None, prevalence: float | None = None) -> float:
    """Compute the positive predictive value, also called precision: how often a positive answer is right.

        PPV = π sensitivity / (π sensitivity + (1 − π) (1 − specificity)), where π is the prevalence

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of the positive class. With two classes, the default is 1.
        prevalence: The share of positives in use, if it is not their share of `labels`.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if no answer is positive.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ppv([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1], prevalence=0.1), 3)
        0.143
    """
    return _of_positives("ppv", probs, labels, positive, prevalence)


def npv(probs: Any, labels: Any, *, positive: int | None = None, prevalence: float | None = None) -> float:
    """Compute the negative predictive value: how often a negative answer is right.

        NPV = (1 − π) specificity / ((1 − π) specificity + π (1 − sensitivity)), where π is the prevalence

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        positive: The number of the positive class. With two classes, the default is 1.
        prevalence: The share of positives in use, if it is not their share of `labels`.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if no answer is negative.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.npv([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1], prevalence=0.1), 3)
        0.923
    """
    return _of_positives("npv", probs, labels, positive, prevalence)


def sensitivity_at_specificity(
    probs: Any, labels: Any, *, specificity: float = 0.95, positive: int | None = None
) -> float:
    """Compute the most that a threshold on the positive class's probability finds, at a given specificity.

        max sensitivity(t) over the thresholds t with specificity(t) >= `specificity`

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        specificity: The least share of the negatives that must raise no alarm.
        positive: The number of the positive class. With two classes, the default is 1.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.sensitivity_at_specificity([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1], specificity=0.9), 3)
        0.5
    """
    return sensitivity_at(*_levels(probs, labels, positive), _checked_level("specificity", specificity)).item()


def specificity_at_sensitivity(
    probs: Any, labels: Any, *, sensitivity: float = 0.95, positive: int | None = None
) -> float:
    """Compute the most that a threshold on the positive class's probability clears, at a given sensitivity.

        max specificity(t) over the thresholds t with sensitivity(t) >= `sensitivity`

    Args:
        probs: Probabilities, as (N, classes). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,).
        sensitivity: The least share of the positives that must be found.
        positive: The number of the positive class. With two classes, the default is 1.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.specificity_at_sensitivity([0.1, 0.2, 0.6, 0.4, 0.9], [0, 0, 0, 1, 1], sensitivity=0.9), 3)
        0.667
    """
    return specificity_at(*_levels(probs, labels, positive), _checked_level("sensitivity", sensitivity)).item()


def _of_positives(
    name: str,
    probs: Any,
    labels: Any,
    positive: int | None,
    prevalence: float | None = None,
    otherwise: MetricType | None = None,
) -> float:
    """Compute a metric of the positive class. Where there is none, the accumulator `otherwise` computes it."""
    probs, labels = _of_images(probs, labels)
    screening = screening_for(probs.shape[1], positive, prevalence, is_needed=otherwise is None)
    accumulator = otherwise if screening is None else ScreeningMetrics(ScreeningScores, screening)
    assert accumulator is not None
    return measure_checked(name, accumulator, probs, labels)


def _levels(probs: Any, labels: Any, positive: int | None) -> tuple[Tensor, Tensor]:
    """Count the positives and the negatives at each distinct score, from the highest down."""
    probs, labels = _of_images(probs, labels)
    screening = screening_for(probs.shape[1], positive, None, is_needed=True)
    assert screening is not None
    score = against_the_rest(log_probabilities(probs), screening.positive).cpu().double()
    is_positive = (labels.cpu() == screening.positive).double()
    answers = torch.stack([score, is_positive, torch.ones_like(score), torch.zeros_like(score)])
    return Ranked(answers, answers).levels[1:]


def _of_images(probs: Any, labels: Any) -> tuple[Tensor, Tensor]:
    probs, labels = probs_and_labels(probs, labels, None)
    if probs.dim() > 2:
        raise InputError("This metric is for classifiers, whose probabilities are (N, classes). For masks, use dice.")
    return probs, labels


def _checked_level(name: str, level: float) -> float:
    if not (isinstance(level, Real) and 0 < level <= 1):
        raise InputError(f"The {name} should be above 0 and at most 1, such as 0.95, not {level!r}.")
    return level
