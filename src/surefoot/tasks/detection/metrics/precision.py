"""Mean average precision, as COCO (Lin et al. 2014) and VOC (Everingham et al. 2010) define it."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.metric import Evaluation, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics.intervals import mean_over_classes, recentred
from surefoot.metrics.registry import reports
from surefoot.metrics.small_samples import effective_sample_size
from surefoot.tasks.detection.boxes import Array
from surefoot.tasks.detection.metrics.matching import COCO_IOUS, HIT, IGNORED

_LEVELS = len(COCO_IOUS)
COCO_RECALLS, _VOC_RECALLS = np.linspace(0, 1, 101), np.arange(11) / 10
# Each metric's rows of the statuses (COCO's thresholds, then VOC's), and the recalls at which it reads the precision.
METRICS: dict[str, tuple[range, Array | None]] = {
    "map": (range(_LEVELS), COCO_RECALLS),
    "map50": (range(1), COCO_RECALLS),
    "map75": (range(5, 6), COCO_RECALLS),
    "map_voc07": (range(_LEVELS, _LEVELS + 1), _VOC_RECALLS),
    "map_voc12": (range(_LEVELS, _LEVELS + 1), None),
    "map75_voc07": (range(_LEVELS + 1, _LEVELS + 2), _VOC_RECALLS),
}
_BANDS = 16  # for the bootstrap, a class's curve is cut into this many bands with equal numbers of hits


@dataclass(frozen=True)
class Ranks:
    """The order of all the boxes, by raw score. Ties fall in the order of their images."""

    scores: Array
    labels: Array
    positions: Array
    blocks: Array
    classes: int

    @cached_property
    def overall(self) -> Array:
        return np.lexsort((self.positions, -self.scores))

    @cached_property
    def by_class(self) -> list[Array]:
        labels = self.labels[self.overall].astype(np.min_scalar_type(self.classes))  # small keys sort by radix
        order = self.overall[np.argsort(labels, kind="stable")]
        return np.split(order, np.cumsum(np.bincount(labels, minlength=self.classes))[:-1])


class Ranked(Metric):
    """The base of the accumulators that keep every box, and measure the boxes in the order of their raw scores."""

    kept_from = "for_ap"  # the columns that are kept, by their name among the outcomes' extras

    def update(self, outcomes: Outcomes) -> None:
        self.keep(**outcomes.extras[self.kept_from], images=outcomes.extras["images"])
        self.add("objects", (self.layout.blocks, self.layout.classes), outcomes.extras["object_cells"])

    def compute(self, resampling: Resampling) -> Evaluation:
        return self.unless_repeated(self._in_order, resampling)

    def _in_order(self, resampling: Resampling) -> Evaluation:
        """Put all the boxes in order, and measure them."""
        sizes, *of_images = self.column("images").int().numpy().T
        scores, labels = (self.column(name).numpy() for name in ("score", "label"))
        positions, blocks = (column.repeat(sizes) for column in of_images)
        return self.measure(Ranks(scores, labels, positions, blocks, self.layout.classes), resampling)

    @abstractmethod
    def measure(self, ranks: Ranks, resampling: Resampling) -> Evaluation:
        """Compute the metrics, given the order of all the boxes."""


@reports(
    "map",
    MetricInfo(
        "map",
        "mAP",
        "higher",
        "decimal",
        "Average precision, averaged over classes. For boxes it is COCO's, over IoU from 0.5 to 0.95.",
    ),
    MetricInfo("map50", "mAP50", "higher", "decimal", "COCO's mean average precision at IoU 0.5."),
    MetricInfo("map75", "mAP75", "higher", "decimal", "COCO's mean average precision at IoU 0.75."),
    MetricInfo("map_voc07", "VOC07 mAP", "higher", "decimal", "VOC's 11-point mean average precision at IoU 0.5."),
    MetricInfo("map_voc12", "VOC12 mAP", "higher", "decimal", "VOC's all-point mean average precision at IoU 0.5."),
    MetricInfo("map75_voc07", "VOC07 mAP75", "higher", "decimal", "VOC's 11-point mean average precision at IoU 0.75."),
)
class AveragePrecision(Ranked):
    """Computes every `map`: the area under precision against recall, averaged over the classes that have objects.

    The detail `ap` has a row for each class and a column for each of `METRICS`.
    """

    def measure(self, ranks: Ranks, resampling: Resampling) -> Evaluation:
        objects = self.total("objects")
        all_statuses = self.column("statuses").numpy()
        weights = resampling.float_weights
        drawn, by_block = weights @ objects.float(), weights.T.contiguous()
        exact = np.full((self.layout.classes, len(METRICS)), np.nan)
        steps = np.zeros_like(exact)
        sums = torch.zeros(all_statuses.shape[1], len(weights))
        for label in objects.sum(0).nonzero()[:, 0].tolist():
            order, count = ranks.by_class[label], int(objects[:, label].sum())
            statuses = np.ascontiguousarray(all_statuses.take(order, axis=0).T)
            curves = [_envelope(row) for row in statuses]
            exact[label] = [
                sum(_area(curves[row], count, at) for row in rows) / len(rows) for rows, at in METRICS.values()
            ]
            steps[label] = [_step(curves[rows[0]], count, at) for rows, at in METRICS.values()]
            if len(weights) > 1:
                sums += _resampled(statuses, ranks.blocks[order], by_block) / drawn[:, label].clamp(min=1)
        coarse, ap = (sums / (drawn > 0).sum(1)).double(), torch.from_numpy(exact)
        # Resampling repeats boxes and drops rare classes, which raises AP; so the draws are centred on their mean.
        coarse[:, 0] = coarse[:, 1:].nanmean(1).nan_to_num()
        sample_size, metrics = effective_sample_size(objects, resampling), {}
        for by_class, step, (name, (rows, _)) in zip(ap.T, steps.sum(0), METRICS.items(), strict=True):
            values = recentred(by_class.nanmean(), coarse[rows.start : rows.stop].mean(0))
            metrics[name] = mean_over_classes(
                values, resampling, by_class, sample_size, step / max(1, int(sample_size.count_nonzero()))
            )
        return Evaluation(metrics, {"ap": ap})


@reports(
    "map",
    MetricInfo("mask_map", "mask mAP", "higher", "decimal", "COCO's mAP of the masks, over IoU from 0.5 to 0.95."),
    MetricInfo("mask_map50", "mask mAP50", "higher", "decimal", "COCO's mAP of the masks at IoU 0.5."),
    MetricInfo("mask_map75", "mask mAP75", "higher", "decimal", "COCO's mAP of the masks at IoU 0.75."),
)
class MaskPrecision(AveragePrecision):
    """An `AveragePrecision` under the names that it has where detections are matched by their masks."""

    metrics: tuple[str, ...] = ()

    def measure(self, ranks: Ranks, resampling: Resampling) -> Evaluation:
        found = super().measure(ranks, resampling)
        return Evaluation({name: found.metrics[name.removeprefix("mask_")] for name in self.metrics}, found.details)


class BoxPrecision(AveragePrecision):
    """Computes every `map` of the boxes around masks, and leaves the details to `MaskPrecision`."""

    kept_from = "for_box_ap"

    def measure(self, ranks: Ranks, resampling: Resampling) -> Evaluation:
        return Evaluation(super().measure(ranks, resampling).metrics)


def _envelope(statuses: Array) -> Array:
    """Return the best precision from each hit onward, followed by a 0 for the recalls that are never reached."""
    counted = statuses[statuses <= HIT]
    places = np.flatnonzero(counted) + 1
    return np.maximum.accumulate(np.append(np.arange(1, len(places) + 1) / places, 0)[::-1])[::-1]


def _area(envelope: Array, objects: int, recalls: Array | None) -> float:
    if recalls is None:
        return envelope.sum() / objects
    return envelope[np.searchsorted(np.arange(1, len(envelope)) / objects, recalls)].sum() / len(recalls)


def _step(envelope: Array, objects: int, recalls: Array | None) -> float:
    """Return how much the area would jump if the final recall passed a nearby recall at which precision is read."""
    hits = len(envelope) - 1
    if recalls is None or not hits:
        return 0.0
    half_width = 3 * (np.sqrt(hits * (1 - hits / objects)) + 1) / objects  # about three standard errors of the recall
    return float(envelope[-2]) / len(recalls) if abs(recalls - hits / objects).min() < half_width else 0.0


def _resampled(statuses: Array, blocks: Array, weights: Tensor) -> Tensor:
    """Bootstrap one class's area, times its number of objects, on a few bands.

    `weights` is (blocks, draws), and the result is (thresholds, draws).
    """
    hits = statuses == HIT
    total = hits.sum(1, keepdims=True, dtype=np.int32)
    before = hits.cumsum(1, dtype=np.int32) - hits
    width, levels, count = max(1, min(_BANDS, int(total.max()))), len(statuses), len(weights)
    band = before * width // np.maximum(total, 1)  # the boxes after the last hit fall beyond the last band
    cells = ((band * 2 + hits) * levels + np.arange(levels)[:, None]) * count + blocks
    table = np.bincount(cells[(band < width) & (statuses != IGNORED)], minlength=width * 2 * levels * count)
    running = _sparse_product(table.reshape(-1, count), weights).view(width, 2, levels, -1)
    gained = running[:, 1].clone()
    for index in range(1, width):  # `cumsum` is slow along the first axis
        running[index] += running[index - 1]
    wrong, found = running.unbind(1)
    precision = found / (found + wrong).clamp_(min=1)
    for index in reversed(range(width - 1)):
        torch.maximum(precision[index], precision[index + 1], out=precision[index])
    return precision.mul_(gained).sum(0)


def _sparse_product(counts: Array, weights: Tensor) -> Tensor:
    """Return `counts @ weights`, where nearly all the counts are 0."""
    cells = np.flatnonzero(counts != 0)
    starts = cells.searchsorted(np.arange(0, counts.size, counts.shape[1]))
    columns, offsets, values = map(torch.from_numpy, (cells % counts.shape[1], starts, counts.take(cells)))
    return functional.embedding_bag(columns, weights, offsets, mode="sum", per_sample_weights=values.float())
