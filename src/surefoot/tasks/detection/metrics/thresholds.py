"""Chooses each class's score threshold, for the best LRP (Oksuz et al. 2021) or for a wanted precision."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from surefoot.core.metric import Evaluation, Outcomes, Resampling
from surefoot.core.predictions import FOLDS
from surefoot.tasks.detection.boxes import Array
from surefoot.tasks.detection.metrics.counts import localisation_error, lrp
from surefoot.tasks.detection.metrics.matching import HIT, IGNORED
from surefoot.tasks.detection.metrics.precision import AveragePrecision, MaskPrecision, Ranks

FEWEST_OBJECTS = 10  # a class with fewer objects gets the threshold of all classes together


@dataclass(frozen=True)
class Candidates:
    """The boxes on which a threshold is chosen, with the highest score first."""

    scores: Array
    hits: Array
    loose: Array
    folds: Array

    def threshold(self, without: int, objects: float, precision: float) -> float:
        """Choose a threshold on all folds but `without`, midway between two scores. Return NaN if none will do.

        It is the lowest that reaches `precision` or, if that is 0, the one with the best LRP.
        """
        rows = self.folds != without
        scores, hits = self.scores[rows], self.hits[rows]
        # Only a cut just after a hit, and after all that ties with it, can be best.
        ends = np.searchsorted(-scores, -scores[hits], side="right")
        found = np.searchsorted(np.flatnonzero(hits), ends)
        if precision:
            ends = ends[found >= precision * ends - 1e-9][-1:]
        elif len(ends):
            loose = np.cumsum(self.loose[rows][hits])[found - 1]
            ends = ends[[lrp(loose, found, ends - found, objects).argmin()]]
        return float(scores[ends[0] - 1 : ends[0] + 1].mean()) if len(ends) else math.nan


class Thresholds(AveragePrecision):
    """An `AveragePrecision` that adds the detail `thresholds`, with a row for each class and the `columns` below.

    The threshold is chosen on all the images. For the other columns, each fold is judged at a threshold that was chosen
    on the other folds.
    """

    columns = ("objects", "threshold", "precision", "recall", "lrp")

    def update(self, outcomes: Outcomes) -> None:
        super().update(outcomes)
        self.keep(
            **outcomes.extras["for_thresholds"],
            wanted=torch.tensor([outcomes.extras["wanted_precision"] or 0], dtype=torch.float64),
        )

    def measure(self, ranks: Ranks, resampling: Resampling) -> Evaluation:
        status, wanted = self.column("status").numpy(), float(self.column("wanted")[0])
        folds = (ranks.blocks % FOLDS).astype(np.int8)
        columns = ranks.scores, status == HIT, localisation_error(self.column("iou")).numpy(), folds

        def candidates(order: Array) -> Candidates:
            order = order[status[order] != IGNORED]
            return Candidates(*(column[order] for column in columns))

        counts = self.total("objects").numpy()
        block_folds = np.arange(self.layout.blocks) % FOLDS
        # One row for leaving out each fold, and a last row for all the images.
        objects = np.stack([counts[block_folds != fold].sum(0) for fold in range(FOLDS + 1)])
        shared = np.full(FOLDS + 1, math.nan)
        if (objects[:, objects[-1] > 0] < FEWEST_OBJECTS).any():
            pooled = candidates(ranks.overall)
            shared = np.array([pooled.threshold(fold, count, wanted) for fold, count in enumerate(objects.sum(1))])
        table = np.full((self.layout.classes, len(self.columns)), math.nan)
        table[:, 0] = objects[-1]
        for label in np.flatnonzero(objects[-1]):
            boxes, own = candidates(ranks.by_class[label]), objects[:, label]
            chosen = shared.copy()
            for fold in np.flatnonzero(own >= FEWEST_OBJECTS).tolist():
                chosen[fold] = boxes.threshold(fold, own[fold], wanted)
            table[label, 1] = chosen[-1]
            if resampling.groups > 1:
                accepted = boxes.scores >= chosen[boxes.folds]
                hits, count = accepted & boxes.hits, accepted.sum()
                found = hits.sum()
                error = lrp(boxes.loose[hits].sum(), found, count - found, own[-1])
                table[label, 2:] = found / count if count else math.nan, found / own[-1], error
        evaluation = super().measure(ranks, resampling)
        evaluation.details["thresholds"] = torch.from_numpy(table)
        return evaluation


class MaskThresholds(MaskPrecision, Thresholds):
    """`Thresholds`, where detections are matched by their masks."""
