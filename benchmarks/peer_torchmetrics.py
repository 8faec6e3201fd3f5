"""Shared by the benchmarks: a classifier's and a multi-label model's metrics, as a script takes them from torchmetrics.

It imports nothing of surefoot, so that a peer's start-up can be timed.
"""

from functools import partial

import torch
from torchmetrics import MetricCollection
from torchmetrics import classification as tm
from torchmetrics.functional import classification as functional

OF_LABELS = {
    "map": tm.MultilabelAveragePrecision,
    "class_auroc": tm.MultilabelAUROC,
    "f1": partial(tm.MultilabelF1Score, average="micro"),
    "macro_f1": tm.MultilabelF1Score,
    "precision": partial(tm.MultilabelPrecision, average="micro"),
    "recall": partial(tm.MultilabelRecall, average="micro"),
    "exact_match": tm.MultilabelExactMatch,
}


def collection(names, labels):
    return MetricCollection({name: OF_LABELS[name](labels, validate_args=False) for name in names})


def with_torchmetrics(logits, labels, classwise):
    classes, probs, unchecked = logits.shape[1], logits.softmax(1), {"validate_args": False}
    (confidence, predicted), true = probs.max(1), probs.gather(1, labels[:, None])[:, 0]
    right = predicted == labels
    values = {
        "accuracy": functional.multiclass_accuracy(predicted, labels, classes, "micro", **unchecked),
        "ece": functional.multiclass_calibration_error(probs, labels, classes, **unchecked),
        "mce": functional.multiclass_calibration_error(probs, labels, classes, norm="max", **unchecked),
        "auroc": functional.binary_auroc(confidence, right, **unchecked),
        "aupr": functional.binary_average_precision(confidence, right, **unchecked),
        "nll": -true.log().mean(),
        "brier": (torch.linalg.vector_norm(probs, dim=1).square() - 2 * true + 1).mean(),
    }
    if classwise:
        columns = enumerate(probs.T.contiguous())
        errors = [
            functional.binary_calibration_error(column, labels == label, **unchecked) for label, column in columns
        ]
        values["classwise_ece"] = torch.stack(errors).mean()
    return values
