"""Metrics of the boxes whose score is at least the threshold, matched to objects at IoU 0.5."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.core.metric import Estimate, Evaluation, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics.calibration import Binned, bin_of
from surefoot.metrics.intervals import mean_over_classes, percentile, proportion, summed_gaps
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import Margin, chance_calibration_error, effective_sample_size, zero_count_bound


def localisation_error(iou: Tensor) -> Tensor:
    """What a hit adds to LRP: 0 for a perfect fit, and 1 at IoU 0.5."""
    return (1 - iou) / 0.5


def lrp(loose: Any, hits: Any, false: Any, objects: Any) -> Any:
    """The Localisation Recall Precision error. `loose` is the sum of the hits' `localisation_error`."""
    return (loose + false + objects - hits) / (false + objects)


def _boxes_per_image(boxes: Tensor, images: Tensor, resampling: Resampling, extra_boxes: float = 1.0) -> Estimate:
    """Estimate a number of boxes for each image, from the counts in each block.

    The margin allows for an unobserved image that is three times as crowded as the mean, and has `extra_boxes` more.
    """
    values = (resampling.weights @ boxes) / (resampling.weights @ images)
    value, share = values[0].item(), zero_count_bound(effective_sample_size(images, resampling)).item()
    return percentile(values, resampling, Margin(share * value, share * (max(1.0, extra_boxes) + 2 * value)))


@reports(
    "counts",
    MetricInfo("tp", "hits", "higher", "count", "Detections that match an object at IoU 0.5 (true positives)."),
    MetricInfo("fp", "false alarms", "lower", "count", "Detections that match no object (false positives)."),
    MetricInfo("fn", "misses", "lower", "count", "Objects that no detection matches (false negatives)."),
    MetricInfo("recall", "recall", "higher", "percent", "The share of the true objects, or labels, that are found."),
    MetricInfo("tp_per_image", "hits an image", "higher", "decimal", "Hits, divided by the number of images."),
    MetricInfo("fn_per_image", "misses an image", "lower", "decimal", "Misses, divided by the number of images."),
    MetricInfo("lrp", "LRP", "lower", "decimal", "One error for loose fits, false alarms and misses together."),
)
class BoxCounts(Metric):
    """Counts hits, false alarms and misses, and averages `lrp` (Oksuz et al. 2021) over the classes with objects.

    The detail `class_recall` holds each class's value and interval. `class_blocks` counts the blocks that hold each
    class. `recall_by_block` is (2, blocks, classes): the hits and the objects.
    """

    def update(self, outcomes: Outcomes) -> None:
        shape = (self.layout.blocks, self.layout.classes)
        cells = outcomes.predicted.add(outcomes.blocks, alpha=self.layout.classes)
        self.add("loose", shape, cells, localisation_error(outcomes.extras["iou"]) * outcomes.correct)
        self.add("hits", shape, cells, outcomes.correct)
        self.add("false", shape, cells, ~outcomes.correct)
        self.add("objects", shape, outcomes.extras["object_cells"])
        self.add("images", shape[:1], outcomes.extras["image_blocks"])

    def compute(self, resampling: Resampling) -> Evaluation:
        found, wrong, true, images = (self.total(name) for name in ("hits", "false", "objects", "images"))
        loose, hits, false, objects = (resampling.weights @ each for each in (self.total("loose"), found, wrong, true))
        metrics, count = {}, images.sum().item()
        for name, table in (("tp", found), ("fp", wrong), ("fn", true - found)):
            extra_boxes = 1.0 if name == "fp" else true.sum().item() / count
            rate = _boxes_per_image(table.sum(1), images, resampling, extra_boxes)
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
        sample_size = effective_sample_size(true, resampling)
        metrics["lrp"] = mean_over_classes(errors.nanmean(1), resampling, errors[0], sample_size)
        metrics = {name: metrics[name] for name in self.metrics}
        details = {
            "class_recall": proportion(found, true, resampling).T,
            "class_blocks": (true > 0).sum(0),
            "recall_by_block": torch.stack([found, true]).float(),
        }
        return Evaluation(metrics, details)


@reports(
    "counts",
    MetricInfo(
        "fp_per_image", "false alarms an image", "lower", "decimal", "On unfamiliar images every detection is one."
    ),
)
class FalseAlarms(Metric):
    """Computes `fp_per_image`. In an out-of-distribution image, every box is a false alarm."""

    def update(self, outcomes: Outcomes) -> None:
        self.add("false", (self.layout.blocks,), outcomes.blocks, ~outcomes.correct)
        self.add("images", (self.layout.blocks,), outcomes.extras["image_blocks"])

    def compute(self, resampling: Resampling) -> Evaluation:
        return Evaluation({"fp_per_image": _boxes_per_image(self.total("false"), self.total("images"), resampling)})


@reports(
    "counts",
    MetricInfo("laece", "LaECE", "lower", "percent", "How far a detection's score is from its IoU with the object."),
)
class LocalisedCalibration(Metric):
    """Computes `laece` (Kuzucu et al. 2024): the mean over classes of the ECE against IoU, which is 0 if unmatched."""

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
        weighted = (resampling.float_weights @ gaps[:, used].float()).div_(sizes.float()[:, used // self._BINS])
        sample_size = effective_sample_size(self.total("count"), resampling)[:, None]
        by_chance = chance_calibration_error(
            self.total("variances") * sample_size / counts[0, :, None], 1 / (sample_size * counts[0].count_nonzero())
        )
        margin = (zero_count_bound(sample_size[sample_size > 0]).norm() / counts[0].count_nonzero()).item()
        exact = (gaps.sum(0)[used].abs() / sizes[0, used // self._BINS]).sum().item() if counts[0].any() else torch.nan
        return Evaluation({"laece": summed_gaps(weighted, resampling, by_chance, margin, exact)})


class BoxDetails(Binned):
    """Keeps what the report shows of boxes.

    The detail `class_bins` holds each class's reliability bins, and `boxes` the boxes with the highest scores.
    `lowest_score` is the lowest of any box, and `over_cap` counts the hits that COCO's cap leaves out.
    """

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
