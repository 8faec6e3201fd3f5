"""Recall, calibration and confusion, class by class."""

import torch

from surefoot.core.metric import Evaluation, Metric, Outcomes, Resampling
from surefoot.metrics.calibration import Binned
from surefoot.metrics.intervals import proportion


class PerClass(Binned):
    """Measures each class's recall, and the calibration of the answers that predict it.

    The detail `per_class` has a row for each class, with the `columns` below. `recall_by_block` is
    (2, blocks, classes): the number of right answers for each true class, and the number of all its answers.
    `class_blocks` counts the blocks that hold each class.
    """

    columns = ("support", "recall", "recall_low", "recall_high", "predicted", "precision", "confidence", "ece")

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None
        self.bin(outcomes.predicted, self.layout.classes, outcomes)
        shape = (self.layout.blocks, self.layout.classes)
        cells = outcomes.truth.add(outcomes.blocks, alpha=self.layout.classes)
        self.add("support", shape, cells, outcomes.weights)
        self.add("found", shape, cells, outcomes.weighted(outcomes.correct))

    def compute(self, resampling: Resampling) -> Evaluation:
        counts, hits, confidences = self.binned()
        support, predicted = self.total("support"), counts.sum(1)
        recall = proportion(self.total("found"), support, resampling)
        means = [table.sum(1) / predicted for table in (hits, confidences, (hits - confidences).abs())]
        details = {
            "per_class": torch.stack([support.sum(0), *recall, predicted, *means], dim=1),
            "class_blocks": support.count_nonzero(0),
            "recall_by_block": torch.stack([self.total("found"), support]).float(),
        }
        return Evaluation(details=details)


class Confusion(Metric):
    """Finds the confusions of a classifier. It keeps the answers, since a full matrix of many classes would not fit.

    The detail `confusion` has a row of (true class, predicted class, count) for each cell that is not empty. `mistakes`
    has rows of (the image's position, true class, predicted class, confidence), with the most confident first.
    """

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None
        self.keep(position=outcomes.positions, truth=outcomes.truth, predicted=outcomes.predicted, rank=outcomes.rank)

    def compute(self, resampling: Resampling) -> Evaluation:
        position, truth, predicted, rank = (self.column(name) for name in ("position", "truth", "predicted", "rank"))
        classes = self.layout.classes
        cells, counts = (truth * classes + predicted).unique(return_counts=True)
        wrong = (truth != predicted).nonzero()[:, 0]
        worst = wrong[rank[wrong].argsort(descending=True, stable=True)[:1000]]
        details = {
            "confusion": torch.stack([cells // classes, cells % classes, counts], dim=1),
            "mistakes": torch.stack(
                [position[worst], truth[worst], predicted[worst], rank[worst].double().sigmoid()], 1
            ),
        }
        return Evaluation(details=details)
