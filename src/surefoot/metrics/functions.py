"""The public metric functions. Each runs the accumulator or the formula that a run uses for the same metric."""

import math
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import Void, as_tensor, check_foreground_marks, checked_labels
from surefoot.core.errors import InputError
from surefoot.core.odds import top_class
from surefoot.metrics.arrays import measure, probs_and_labels
from surefoot.metrics.calibration import Calibration, ClasswiseCalibration
from surefoot.metrics.means import Means
from surefoot.metrics.ood import OOD_AREAS
from surefoot.metrics.overlap import dice_by_class, iou_by_class
from surefoot.metrics.ranking import ExactRanking, Ranked


def accuracy(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the share of answers whose likeliest class is the true one.

        accuracy = mean(argmax(p) == y)

    Of equally likely classes, the first is the prediction.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.accuracy([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.5
    """
    return measure("accuracy", Means, probs, labels, void)


def nll(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the negative log-likelihood, also called log loss or cross-entropy (Good 1952).

        NLL = mean(−log p[y])

    A probability of 0 counts as 1e-38, so the result is finite.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        The loss in nats. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.nll([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.747
    """
    return measure("nll", Means, probs, labels, void)


def brier(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the Brier score (Brier 1950).

        Brier = mean(sum over classes k of (p[k] − [y == k])²)

    For two classes this is twice the squared error of one class's probability, which some libraries report.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 2. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.brier([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.55
    """
    return measure("brier", Means, probs, labels, void)


def ece(probs: Any, labels: Any, *, bins: int = 15, void: Void = None) -> float:
    """Compute the expected calibration error of the top label (Naeini et al. 2015; Guo et al. 2017).

        ECE = sum over bins b of (n_b / n) |accuracy_b − mean confidence_b|

    Confidence is the probability of the predicted class, also for two classes. The bins are of equal width, and closed
    on the right.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        bins: The number of bins.
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ece([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0], bins=4), 3)
        0.25
    """
    return measure("ece", Calibration, probs, labels, void, bins)


def adaptive_ece(probs: Any, labels: Any, *, bins: int = 15, void: Void = None) -> float:
    """Compute the ECE with bins that hold equal numbers of answers (Nguyen and O'Connor 2015; Nixon et al. 2019).

        adaptive ECE = sum over bins b of (n_b / n) |accuracy_b − mean confidence_b|

    Answers of equal confidence stay in one bin.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        bins: The number of bins.
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.adaptive_ece([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0], bins=2), 3)
        0.25
    """
    return measure("adaptive_ece", ExactRanking, probs, labels, void, bins)


def classwise_ece(probs: Any, labels: Any, *, bins: int = 15, void: Void = None) -> float:
    """Compute the class-wise expected calibration error (Kull et al. 2019).

        class-wise ECE = mean over classes k of sum over bins b of (n_kb / n) |mean [y == k] − mean p[k]|

    Each class's probability is binned over all the answers, in bins of equal width.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        bins: The number of bins.
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.classwise_ece([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0], bins=2), 3)
        0.25
    """
    return measure("classwise_ece", ClasswiseCalibration, probs, labels, void, bins)


def mce(probs: Any, labels: Any, *, bins: int = 15, void: Void = None) -> float:
    """Compute the maximum calibration error of the top label (Naeini et al. 2015).

        MCE = max over bins b of |accuracy_b − mean confidence_b|

    The bins are those of `ece`. Empty ones are left out.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        bins: The number of bins.
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.mce([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0], bins=4), 3)
        0.35
    """
    return measure("mce", Calibration, probs, labels, void, bins)


def auroc(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute how well confidence separates right answers from wrong ones (Hendrycks and Gimpel 2017).

        AUROC = P(confidence of a right answer > confidence of a wrong one) + P(they are equal) / 2

    This measures the detection of mistakes. It is not the AUROC of one class against the others.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1, where 0.5 is chance. It is NaN if all answers are right, or all are wrong.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.auroc([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.75
    """
    return measure("auroc", ExactRanking, probs, labels, void)


def aupr(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the average precision of picking right answers by confidence (Hendrycks and Gimpel 2017).

        AUPR = mean over right answers i of the accuracy among the answers that are at least as confident as i

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if no answer is right.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.aupr([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.833
    """
    return measure("aupr", ExactRanking, probs, labels, void)


def aurc(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the area under the risk-coverage curve (Geifman et al. 2019).

        AURC = mean over k = 1..n of the error rate among the k most confident answers

    Tied answers count as the mean over all their orders.

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.aurc([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.333
    """
    return measure("aurc", ExactRanking, probs, labels, void)


def augrc(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the area under the generalised risk-coverage curve (Traub et al. 2024).

        AUGRC = integral over the coverage c from 0 to 1 of P(an answer is accepted at c and is wrong)

    Args:
        probs: Probabilities, as (N, classes) or (N, classes, *spatial). (N,) is the probability of class 1 of two.
        labels: Class numbers, as (N,) or (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 0.5. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.augrc([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.4, 0.6]], [0, 1, 1, 0]), 3)
        0.188
    """
    return measure("augrc", ExactRanking, probs, labels, void)


def ood_auroc(in_scores: Any, out_scores: Any) -> float:
    """Compute the AUROC of out-of-distribution detection (Hendrycks and Gimpel 2017).

        AUROC = P(in score > out score) + P(they are equal) / 2

    Args:
        in_scores: (N,) scores of in-distribution inputs. Higher must mean more familiar, so negate a novelty score.
        out_scores: (M,) scores of out-of-distribution inputs.

    Returns:
        A number from 0 to 1, where 0.5 is chance.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ood_auroc([0.9, 0.8, 0.6], [0.7]), 3)
        0.667
    """
    return _separation("ood_auroc", in_scores, out_scores)


def ood_aupr_in(in_scores: Any, out_scores: Any) -> float:
    """Compute the average precision with in-distribution inputs as the positives (Hendrycks and Gimpel 2017).

        AUPR-in = mean over in-distribution inputs i of their share among the inputs that score at least as high as i

    Args:
        in_scores: (N,) scores of in-distribution inputs. Higher must mean more familiar, so negate a novelty score.
        out_scores: (M,) scores of out-of-distribution inputs.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ood_aupr_in([0.9, 0.8, 0.6], [0.7]), 3)
        0.917
    """
    return _separation("ood_aupr_in", in_scores, out_scores)


def ood_aupr_out(in_scores: Any, out_scores: Any) -> float:
    """Compute the average precision with out-of-distribution inputs as the positives (Hendrycks and Gimpel 2017).

        AUPR-out = mean over out-of-distribution inputs i of their share among the inputs that score no higher than i

    Args:
        in_scores: (N,) scores of in-distribution inputs. Higher must mean more familiar, so negate a novelty score.
        out_scores: (M,) scores of out-of-distribution inputs.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ood_aupr_out([0.9, 0.8, 0.6], [0.7]), 3)
        0.5
    """
    return _separation("ood_aupr_out", in_scores, out_scores)


def ood_fpr95(in_scores: Any, out_scores: Any) -> float:
    """Compute the false positive rate at a true positive rate of 95% (Liang et al. 2018).

        FPR95 = P(out score >= t), for the highest threshold t with P(in score >= t) >= 0.95

    OpenOOD and pytorch-ood swap the roles of the two sets.

    Args:
        in_scores: (N,) scores of in-distribution inputs. Higher must mean more familiar, so negate a novelty score.
        out_scores: (M,) scores of out-of-distribution inputs.

    Returns:
        A number from 0 to 1. Lower is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.ood_fpr95([0.9, 0.8, 0.6], [0.7]), 3)
        1.0
    """
    return _separation("ood_fpr95", in_scores, out_scores)


def miou(probs: Any, labels: Any, *, void: Void = None) -> float:
    """Compute the mean intersection over union (Everingham et al. 2010).

        mIoU = mean over classes of TP / (TP + FP + FN)

    Pixels are pooled over all images. A class that is in neither the truth nor the prediction is left out.

    Args:
        probs: Probabilities as (N, classes, *spatial), or those of the foreground in the shape of `labels`. Predicted
            masks of class numbers, in the shape of `labels`, are taken too.
        labels: The true masks of class numbers, as (N, *spatial).
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Higher is better.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.miou([0, 1, 0, 1], [0, 1, 1, 255]), 3)
        0.5
    """
    return iou_by_class(*_pixel_counts(probs, labels, void).sum(1)).nanmean().item()


def dice(probs: Any, labels: Any, *, background: int | None = 0, void: Void = None) -> float:
    """Compute the Dice coefficient (Dice 1945), image by image, as nnU-Net reports it.

        Dice = mean over foreground classes of the mean over images of 2 TP / (2 TP + FP + FN)

    An image is left out of a class's mean if neither its truth nor its prediction holds the class. Two arrays of the
    same shape with one or two axes are a single image.

    Args:
        probs: Probabilities as (N, classes, *spatial), or those of the foreground in the shape of `labels`. Predicted
            masks of class numbers, in the shape of `labels`, are taken too.
        labels: The true masks of class numbers, as (N, *spatial).
        background: The class to leave out, or None to keep all.
        void: The label or labels of pixels to leave out of masks. The default is 255, unless that is a class.

    Returns:
        A number from 0 to 1. Higher is better. It is NaN if there is no foreground at all.

    Example:
        >>> from surefoot import metrics
        >>> round(metrics.dice([[0, 1], [0, 0]], [[0, 1], [1, 0]]), 3)
        0.667
    """
    counts = _pixel_counts(probs, labels, void)
    foreground = torch.arange(counts.shape[2]) != (-1 if background is None else background)
    hits, true, predicted = counts
    return dice_by_class(hits, true, predicted, foreground).nanmean(0).nanmean().item()


def _separation(name: str, in_scores: Any, out_scores: Any) -> float:
    inside, outside = _scores(in_scores, "in_scores"), _scores(out_scores, "out_scores")
    ranks = torch.cat([inside, outside])
    is_inside = (torch.arange(len(ranks)) < len(inside)).double()
    answers = torch.stack([ranks, is_inside, torch.ones_like(ranks), torch.zeros_like(ranks)])
    _, familiar, unfamiliar = Ranked(answers, answers).levels
    return OOD_AREAS[name](familiar, unfamiliar).item()


def _scores(values: Any, name: str) -> Tensor:
    scores = as_tensor(values, name).cpu().double()
    if math.prod(scores.shape[1:]) != 1 or not scores.numel():
        raise InputError(
            f"{name} has the shape {list(scores.shape)}. Give one score for each input, such as its highest "
            "probability. Flatten maps of scores first."
        )
    if scores.isnan().any():
        raise InputError(f"{name} holds NaN. Leave those inputs out, or mend the score.")
    return scores.flatten()


def _pixel_counts(probs: Any, labels: Any, void: Void) -> Tensor:
    """Count the hits, the true pixels and the predicted pixels of each class in each image: (3, images, classes)."""
    outputs, labels = as_tensor(probs, "The outputs"), as_tensor(labels, "The labels")
    same_shape = outputs.shape == labels.shape
    if same_shape and labels.dim() < 3:
        outputs, labels = outputs.reshape(1, 1, -1), labels.reshape(1, 1, -1)
    elif outputs.dim() == 2 and labels.dim() == 1:  # rows of pixels
        outputs, labels = outputs.T[None], labels[None]
    if same_shape and outputs.numel() and (not outputs.is_floating_point() or (outputs == outputs.round()).all()):
        predicted, labels, classes = _class_masks(outputs, labels.to(outputs.device), void)
    else:
        outputs, labels = probs_and_labels(outputs, labels, void)
        predicted, classes = top_class(outputs)[:, 0], outputs.shape[1]
    counts = []
    for guess, truth in zip(predicted.flatten(1), labels.flatten(1), strict=True):
        is_void = truth < 0
        # Each pixel is counted under its class and whether it is a hit, and a void one in a cell after those.
        by_truth = torch.add(guess == truth, truth, alpha=2).masked_fill_(is_void, 2 * classes)
        missed, hits = by_truth.bincount(minlength=2 * classes)[: 2 * classes].view(-1, 2).T
        named = guess.masked_fill(is_void, classes).bincount(minlength=classes)[:classes]
        counts.append(torch.stack([hits, hits + missed, named]))
    return torch.stack(counts, dim=1).cpu().double()


def _class_masks(predicted: Tensor, labels: Tensor, void: Void) -> tuple[Tensor, Tensor, int]:
    """Check predicted and true masks of class numbers, and find how many classes they need."""
    predicted, numbers = predicted.long(), labels.long()
    lowest, highest = map(int, predicted.aminmax())
    if void is None and highest == 255 and predicted.unique().numel() <= 2:
        raise InputError("The predicted masks hold 255. If that is the foreground, divide both masks by 255.")
    if lowest < 0:
        raise InputError("The predicted masks hold a negative number. Give class numbers from 0, or probabilities.")
    unlabelled = numbers.new_tensor(255 if void is None else void).flatten().tolist()
    while (last := int(numbers.max())) in unlabelled and last > 0:
        numbers = numbers.masked_fill(numbers == last, 0)
    classes = max(highest, last, 1) + 1
    if void is None and classes == 2:
        check_foreground_marks({value for value in (1, 255) if (labels.long() == value).any()})
    return predicted, checked_labels(labels, classes, void), classes
