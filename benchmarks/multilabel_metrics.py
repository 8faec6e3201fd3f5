"""A multi-label model's metrics, against torchmetrics.

    python benchmarks/multilabel_metrics.py

Each contender takes the same logits in batches, and computes its figures at the end: mAP alone, and then mAP, AUROC,
micro and macro F1, precision, recall and the exact match. torchmetrics has its checks of the input turned off, and is
in a MetricCollection, whose members share their state. The largest difference between the two is printed.
"""

from functools import partial

import torch
from peer_torchmetrics import OF_LABELS, collection
from timing import best_seconds, show

from surefoot import Scorer

# Images and labels: about the test sets of VOC 2007, ChestX-ray14 and COCO 2014, and a large vocabulary.
SIZES = (5_000, 20), (25_000, 14), (40_000, 80), (10_000, 1_000)
BATCH = 256


def make_batches(images, labels):
    """About three labels an image, of which some are ten times as common as others."""
    generator = torch.Generator().manual_seed(0)
    rates = torch.linspace(1, 10, labels)
    truth = (torch.rand(images, labels, generator=generator) < 3 * rates / rates.sum()).long()
    logits = 6 * truth - 5 + 2 * torch.randn(images, labels, generator=generator)
    return list(zip(logits.split(BATCH), truth.split(BATCH), strict=True))


def accumulated(make, batches):
    metric = make()
    for logits, truth in batches:
        metric.update(logits, truth)
    return metric.compute()


if __name__ == "__main__":
    for images, labels in SIZES:
        batches = make_batches(images, labels)
        for title, names in (("mAP", ["map"]), ("seven metrics", list(OF_LABELS))):
            makers = partial(Scorer, metrics=names), partial(collection, names, labels)
            ours, theirs = (partial(accumulated, make, batches) for make in makers)
            own, peer = ours(), theirs()
            difference = max(abs(own[name] - float(peer[name])) for name in names)
            seconds = best_seconds(ours, theirs, warm_up=False)
            show(
                f"{title}, {images:,} × {labels:,} (differ by {difference:.0e})", seconds[0], "torchmetrics", seconds[1]
            )
