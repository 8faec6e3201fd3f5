"""Calibrating boxes: with any calibrator, class by class, for being right and for the overlap."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.calibration.knots import KNOTS, REACH, between_knots
from surefoot.core.estimator import Estimator
from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.predictions import LabelledPredictions, Predictions

FEWEST_ROWS, FEWEST_OF_EACH = 200, 20  # for a class to get a map of its own: in all, and both right and wrong
_COPIES = 4
_SHARED = -1  # stands for the classes without a map of their own


class BoxCalibrator(Estimator):
    """One map gives the chance that a box is right, and another its expected IoU, as `extras["expected_iou"]`.

    Each map rises, and a class has only one, so the order within a class stays as it was, and AP with it.
    """

    PREFIX = "graded "  # of its name in a stored guard

    def __init__(self, base: Estimator) -> None:
        self.base, self.name = base, self.PREFIX + base.name

    @property
    def params(self) -> dict[str, Any]:
        return self.base.params

    def unfitted(self) -> Self:
        return type(self)(self.base)

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        rows = replace(held_out, member_logits=None)
        assert rows.top_label is not None
        counts, hits = rows.top_label.bincount(), rows.top_label.bincount(rows.labels)
        own = ((counts >= FEWEST_ROWS) & (hits.minimum(counts - hits) >= FEWEST_OF_EACH)).nonzero()[:, 0]
        # The shared map serves the rarer classes, so it is fitted on them alone where they are enough.
        rare = ~torch.isin(rows.top_label, own)
        shared = rare.nonzero()[:, 0] if rare.sum() >= FEWEST_ROWS else torch.arange(len(rows))
        by_class = rows.top_label.argsort(stable=True).split(counts.tolist())
        parts = [shared, *(by_class[label] for label in own.tolist())]
        ordered = rows.select(torch.cat(parts))
        sizes = [len(part) for part in parts]
        right = list(map(self.base.fitted_to, _split(ordered, sizes)))
        iou = list(map(self.base.fitted_to, _split(_by_iou(ordered), [size * _COPIES for size in sizes])))
        tensors: dict[str, Tensor] = {}
        for purpose, stages in (("right", right), ("grade", iou)):
            for label, stage in zip([_SHARED, *own.tolist()], stages, strict=True):
                tensors |= {f"{purpose} {label} {name}": tensor for name, tensor in stage.tensors.items()}
        apart = f"; {len(own)} of {len(counts.nonzero())} classes fitted apart" if len(own) else ""
        return self.with_state(tensors, right[0].summary + apart, right[0].warning)

    def apply(self, output: Predictions) -> Predictions:
        assert output.top_label is not None
        (starts, *tables), raw = self._tables, log_odds_of_pair(output.logits).double()  # doubles make no new ties
        start = starts[output.top_label.clamp(max=len(starts) - 1)]
        right, iou = (between_knots(table, raw, start).float() for table in tables)
        return replace(output, logits=pair_of_logits(right), extras={**output.extras, "expected_iou": iou.sigmoid()})

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where each class's knots start, and both kinds of map at the knots, the shared one first.

        Every calibrator's map is linear between the knots, so one look-up serves all the classes.
        """
        maps: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            purpose, label, name = key.split(" ")
            maps[purpose, int(label)][name] = tensor
        labels, (device,) = sorted({label for _, label in maps}), self._devices
        starts = torch.zeros(labels[-1] + 2, dtype=torch.int64, device=device)
        starts[labels[1:]] = torch.arange(1, len(labels), device=device) * KNOTS
        log_odds = torch.linspace(-REACH, REACH, KNOTS, device=device)
        knots = Predictions(pair_of_logits(log_odds), top_label=torch.zeros_like(log_odds))
        right, iou = (
            torch.cat([self.base.with_state(maps[purpose, label]).apply(knots).logits for label in labels])
            for purpose in ("right", "grade")
        )
        return starts, log_odds_of_pair(right).double(), log_odds_of_pair(iou).double()


def _split(rows: LabelledPredictions, sizes: list[int]) -> list[LabelledPredictions]:
    """Into parts of these sizes, which are plain rows of hits and misses."""
    columns: dict[str, Any] = {
        name: column.split(sizes) for name, column in rows.columns.items() if name != "iou_targets"
    }
    return [
        LabelledPredictions(**dict(zip(columns, part, strict=True))) for part in zip(*columns.values(), strict=True)
    ]


def _by_iou(rows: LabelledPredictions) -> LabelledPredictions:
    """Copies of each row, right in the proportion of its IoU, so that a calibrator of hits can fit IoUs."""
    assert rows.iou_targets is not None
    copies = rows.select(torch.arange(len(rows)).repeat_interleave(_COPIES))
    bars = (torch.arange(_COPIES) + (rows.seeds % 1024 + 0.5)[:, None] / 1024) / _COPIES
    return replace(copies, labels=(rows.iou_targets[:, None] > bars).flatten().long())
