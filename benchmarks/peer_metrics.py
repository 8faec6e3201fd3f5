"""Shared by the benchmarks: the six metrics that a script would take from torchmetrics and torch-uncertainty."""

import torch
import torchmetrics
from timing import DEVICE
from torch_uncertainty.metrics import BrierScore, CategoricalNLL


@torch.inference_mode()
def measure(network, loader, classes):
    """The network may stack several passes in its batch; their probabilities are averaged."""
    on_classes = [torchmetrics.Accuracy("multiclass", num_classes=classes), BrierScore(classes), CategoricalNLL()]
    on_classes.append(torchmetrics.CalibrationError("multiclass", num_classes=classes))
    on_hits = [torchmetrics.AUROC("binary"), torchmetrics.AveragePrecision("binary")]
    for metric in on_classes + on_hits:
        metric.to(DEVICE)
    for batch in loader:
        images, labels = (each.to(DEVICE, non_blocking=True) for each in batch)
        probs = network(images).softmax(1).view(-1, len(images), classes).mean(0)
        confidence, predicted = probs.max(1)
        for metric in on_classes:
            metric.update(probs, labels)
        for metric in on_hits:
            metric.update(confidence, (predicted == labels).long())
    return [metric.compute() for metric in on_classes + on_hits]
