"""Applies any calibrator to a detector's boxes, class by class."""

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

FEWEST_ROWS, FEWEST_OF_EACH = 200, 20  # a class needs so many boxes, and so many right and wrong ones, for its own map
_COPIES = 4  # of each box, when IoUs are turned into hits and misses
_SHARED = -1  # the label under which the map for all other classes is stored


class BoxCalibrator(Estimator):
    """Fits two maps from a box's score: to the chance that it is right, and to its `extras["expected_iou"]`.

    Each map is increasing and serves a whole class, so the order of a class's boxes, and its AP, stay as they were.
    A tensor's name is "PURPOSE LABEL NAME". The purpose is "right" for the first map and "grade" for the second.
    """

    PREFIX = "graded "  # of its name in a stored guard

    def __init__(self, base: Estimator) -> None:
        self.base, self.name, self.plugin_kind = base, self.PREFIX + base.name, base.plugin_kind

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self.base.get_params()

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

    def check_unchanged(self) -> None:
        for tensors in self._maps.values():
            self.base.with_state(tensors).check_unchanged()

    @cached_property
    def _maps(self) -> dict[tuple[str, int], dict[str, Tensor]]:
        """The base calibrator's tensors, by purpose and label."""
        maps: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            purpose, label, name = key.split(" ", 2)
            maps[purpose, int(label)][name] = tensor
        return maps

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """The index of each class's first knot, and the values of both kinds of map at the knots.

        The shared map comes first. Every map is taken as linear between the knots, so one look-up serves all classes.
        """
        maps, (device,) = self._maps, self._devices
        labels = sorted({label for _, label in maps})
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
    """Split the rows into parts of these sizes. The parts have no IoU targets, so they are fitted as plain logits."""
    columns: dict[str, Any] = {
        name: column.split(sizes) for name, column in rows.columns.items() if name != "iou_targets"
    }
    return [
        LabelledPredictions(**dict(zip(columns, part, strict=True))) for part in zip(*columns.values(), strict=True)
    ]


def _by_iou(rows: LabelledPredictions) -> LabelledPredictions:
    """Copy each row, and label a share of the copies as right that equals its IoU. Any calibrator can then fit IoUs."""
    assert rows.iou_targets is not None
    copies = rows.select(torch.arange(len(rows)).repeat_interleave(_COPIES))
    bars = (torch.arange(_COPIES) + (rows.seeds % 1024 + 0.5)[:, None] / 1024) / _COPIES
    return replace(copies, labels=(rows.iou_targets[:, None] > bars).flatten().long())
