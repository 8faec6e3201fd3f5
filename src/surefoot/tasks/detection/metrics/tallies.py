"""What is counted over the boxes at or above the score threshold, matched at IoU 0.5."""

from typing import Any

import torch
from torch import Tensor

from surefoot.core.tally import Evaluation, Outcomes, Resampling, Tally
from surefoot.metrics.calibration import Binned, bin_of
from surefoot.metrics.intervals import percentile, proportion, summed_gaps


def looseness(iou: Tensor) -> Tensor:
    """A hit's part in LRP: 0 for a perfect fit, 1 at IoU 0.5."""
    return (1 - iou) / 0.5


def lrp(loose: Any, hits: Any, false: Any, objects: Any) -> Any:
    return (loose + false + objects - hits) / (false + objects)


class FalseAlarms(Tally):
    """`fp_per_image`. In an out-of-distribution image, every box is a false alarm."""

    metrics = ("fp_per_image",)

    def update(self, outcomes: Outcomes) -> None:
        self.add("false", (self.layout.blocks,), outcomes.blocks, ~outcomes.correct)
        self.add("images", (self.layout.blocks,), outcomes.extras["image_blocks"])

    def compute(self, resampling: Resampling) -> Evaluation:
        false, images = (resampling.weights @ self.total(name) for name in ("false", "images"))
        return Evaluation({"fp_per_image": percentile(false / images, resampling)})


class Counts(Tally):
    """`tp`, `fp`, `fn` and `recall`; and `lrp` (Oksuz et al. 2021), the mean over the classes that have objects.

    Details: `class_recall`, each class's value and interval; `class_blocks`, the number of blocks that hold each
    class; and `recall_by_block`, the hits and the objects of each class in each block.
    """

    metrics = ("tp", "fp", "fn", "tp_per_image", "fn_per_image", "recall", "lrp")

    def update(self, outcomes: Outcomes) -> None:
        shape = (self.layout.blocks, self.layout.classes)
        cells = outcomes.predicted.add(outcomes.blocks, alpha=self.layout.classes)
        self.add("loose", shape, cells, looseness(outcomes.extras["iou"]) * outcomes.correct)
        self.add("hits", shape, cells, outcomes.correct)
        self.add("false", shape, cells, ~outcomes.correct)
        self.add("objects", shape, outcomes.extras["object_cells"])
        self.add("images", shape[:1], outcomes.extras["image_blocks"])

    def compute(self, resampling: Resampling) -> Evaluation:
        names = ("loose", "hits", "false", "objects", "images")
        loose, hits, false, objects, images = (resampling.weights @ self.total(name) for name in names)
        values = {
            "tp": hits.sum(1),
            "fp": false.sum(1),
            "fn": (objects - hits).sum(1),
            "recall": hits.sum(1) / objects.sum(1),
            "lrp": lrp(loose, hits, false, objects).masked_fill(objects == 0, torch.nan).nanmean(1),
        }
        values |= {f"{name}_per_image": values[name] / images for name in ("tp", "fn")}
        found, true = self.total("hits"), self.total("objects")
        details = {
            "class_recall": proportion(found, true, resampling).T,
            "class_blocks": (true > 0).sum(0),
            "recall_by_block": torch.stack([found, true]).float(),
        }
        return Evaluation({name: percentile(value, resampling) for name, value in values.items()}, details)


class LocalisedCalibration(Tally):
    """`laece` (Kuzucu et al. 2024): each class's calibration error against IoU, 0 for a false alarm, averaged."""

    metrics = ("laece",)
    _BINS = 25

    def update(self, outcomes: Outcomes) -> None:
        blocks, classes, expected = self.layout.blocks, self.layout.classes, outcomes.extras["expected_iou"]
        cells = outcomes.predicted.add(outcomes.blocks, alpha=classes)
        self.add("count", (blocks, classes), cells)
        bins = bin_of(expected, self._BINS).add_(cells, alpha=self._BINS)
        self.add("gaps", (blocks, classes * self._BINS), bins, outcomes.extras["iou"] - expected)

    def compute(self, resampling: Resampling) -> Evaluation:
        counts, gaps = resampling.weights @ self.total("count"), self.total("gaps")
        used = gaps.any(0).nonzero()[:, 0]
        sizes = counts.clamp(min=1) * (counts > 0).sum(1, keepdim=True)
        weighted = resampling.weights @ gaps[:, used] / sizes[:, used // self._BINS]
        return Evaluation({"laece": summed_gaps(weighted, resampling, None if counts[0].any() else torch.nan)})


class BoxDetails(Binned):
    """Details for the report: `class_bins`, `boxes` (the highest scores), `lowest_score` and `over_cap`."""

    MOST_BOXES = 5000
    IMAGE, HIT, SPREAD = 1, 3, slice(9, 13)  # among the columns of `MatchedBoxes.described`

    def update(self, outcomes: Outcomes) -> None:
        self.bin(outcomes.predicted, self.layout.classes, outcomes)
        scores = outcomes.extras["for_ap"]["score"]
        self.keep(
            boxes=self._best(outcomes.extras["described"]()), lowest=scores.amin(0, True) if len(scores) else scores
        )
        self.keep(over_cap=torch.tensor([outcomes.extras["over_cap"]]))

    def compute(self, resampling: Resampling) -> Evaluation:
        details = {
            "class_bins": torch.stack(self.binned()),
            "boxes": self._best(self.column("boxes")),
            "lowest_score": self.column("lowest").sort().values[:1],
            "over_cap": self.column("over_cap").sum(),
        }
        return Evaluation(details=details)

    def _best(self, boxes: Tensor) -> Tensor:
        return boxes[boxes[:, 0].topk(min(len(boxes), self.MOST_BOXES)).indices]
