"""What is counted over the boxes at or above the score threshold, matched at IoU 0.5."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Metric, Outcomes, Resampling
from surefoot.metrics.calibration import Binned, bin_of
from surefoot.metrics.intervals import mean_over_classes, percentile, proportion, summed_gaps
from surefoot.metrics.unseen import Room, gaps_if_calibrated, independent_trials, unseen_share


def looseness(iou: Tensor) -> Tensor:
    """A hit's part in LRP: 0 for a perfect fit, 1 at IoU 0.5."""
    return (1 - iou) / 0.5


def lrp(loose: Any, hits: Any, false: Any, objects: Any) -> Any:
    return (loose + false + objects - hits) / (false + objects)


def _boxes_per_image(boxes: Tensor, images: Tensor, resampling: Resampling, at_stake: float = 1.0) -> Estimate:
    """From the counts in each block. An unseen image may be three times as crowded, and have `at_stake` boxes more."""
    values = (resampling.weights @ boxes) / (resampling.weights @ images)
    value, share = values[0].item(), unseen_share(independent_trials(images, resampling)).item()
    return percentile(values, resampling, Room(share * value, share * (max(1.0, at_stake) + 2 * value)))


class FalseAlarms(Metric):
    """`fp_per_image`. In an out-of-distribution image, every box is a false alarm."""

    metrics = ("fp_per_image",)

    def update(self, outcomes: Outcomes) -> None:
        self.add("false", (self.layout.blocks,), outcomes.blocks, ~outcomes.correct)
        self.add("images", (self.layout.blocks,), outcomes.extras["image_blocks"])

    def compute(self, resampling: Resampling) -> Evaluation:
        return Evaluation({"fp_per_image": _boxes_per_image(self.total("false"), self.total("images"), resampling)})


class Counts(Metric):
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
        found, wrong, true, images = (self.total(name) for name in ("hits", "false", "objects", "images"))
        loose, hits, false, objects = (resampling.weights @ each for each in (self.total("loose"), found, wrong, true))
        metrics, count = {}, images.sum().item()
        for name, table in (("tp", found), ("fp", wrong), ("fn", true - found)):
            at_stake = 1.0 if name == "fp" else true.sum().item() / count
            rate = _boxes_per_image(table.sum(1), images, resampling, at_stake)
            draws = None if rate.draws is None else (resampling.weights[1:] @ table.sum(1)).float()
            total = table.sum().item()
            metrics[name] = Estimate(total, min(rate.low * count, total), max(rate.high * count, total), draws)
            if name != "fp":  # `FalseAlarms` gives that rate
                metrics[f"{name}_per_image"] = rate
        metrics["recall"] = percentile(hits.sum(1) / objects.sum(1), resampling)
        if metrics["recall"].draws is not None:
            _, low, high = proportion(found.sum(1), true.sum(1), resampling).tolist()
            metrics["recall"] = replace(metrics["recall"], low=low, high=high)
        errors = lrp(loose, hits, false, objects).masked_fill(objects == 0, torch.nan)
        trials = independent_trials(true, resampling)
        metrics["lrp"] = mean_over_classes(errors.nanmean(1), resampling, errors[0], trials)
        metrics = {name: metrics[name] for name in self.metrics}
        details = {
            "class_recall": proportion(found, true, resampling).T,
            "class_blocks": (true > 0).sum(0),
            "recall_by_block": torch.stack([found, true]).float(),
        }
        return Evaluation(metrics, details)


class LocalisedCalibration(Metric):
    """`laece` (Kuzucu et al. 2024): each class's calibration error against IoU, 0 for a false alarm, averaged."""

    metrics = ("laece",)
    _BINS = 25

    def update(self, outcomes: Outcomes) -> None:
        blocks, classes, expected = self.layout.blocks, self.layout.classes, outcomes.extras["expected_iou"]
        cells = outcomes.predicted.add(outcomes.blocks, alpha=classes)
        self.add("count", (blocks, classes), cells)
        bins = bin_of(expected, self._BINS).add_(cells, alpha=self._BINS)
        self.add("gaps", (blocks, classes * self._BINS), bins, outcomes.extras["iou"] - expected)
        self.add("variances", (classes, self._BINS), bins % (classes * self._BINS), expected * (1 - expected))

    def compute(self, resampling: Resampling) -> Evaluation:
        counts, gaps = resampling.weights @ self.total("count"), self.total("gaps")
        used = gaps.any(0).nonzero()[:, 0]
        sizes = counts.clamp(min=1) * (counts > 0).sum(1, keepdim=True)
        weighted = resampling.weights @ gaps[:, used] / sizes[:, used // self._BINS]
        trials = independent_trials(self.total("count"), resampling)[:, None]
        by_chance = gaps_if_calibrated(
            self.total("variances") * trials / counts[0, :, None], 1 / (trials * counts[0].count_nonzero())
        )
        room = (unseen_share(trials[trials > 0]).norm() / counts[0].count_nonzero()).item()
        exact = None if counts[0].any() else torch.nan
        return Evaluation({"laece": summed_gaps(weighted, resampling, by_chance, room, exact)})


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
