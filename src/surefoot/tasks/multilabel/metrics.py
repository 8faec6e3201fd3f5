"""The metrics of a multi-label model that count every label of every image, and not only the tags."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.metric import Estimate, Evaluation, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics.calibration import ClasswiseCalibration
from surefoot.metrics.class_ranking import ClassAreas, areas_by_class
from surefoot.metrics.intervals import in_unit_range, mean_over_classes, percentile, proportion
from surefoot.metrics.registry import describe, reports
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound
from surefoot.tasks.multilabel.tags import marked_places

_MOST_MISTAKES = 1000

describe(
    "guard",
    MetricInfo("images_referred", "images referred", "lower", "percent", "Images with a label for a person to check."),
)


@dataclass(frozen=True)
class LabelOutcomes:
    """A batch's every label, which `Outcomes.extras["labels"]` holds. The first four are (images, labels)."""

    log_odds: Tensor
    raw: Tensor  # the log-odds before any calibration
    tagged: Tensor
    present: Tensor
    positions: Tensor
    blocks: Tensor

    @cached_property
    def positives(self) -> tuple[Tensor, Tensor]:
        """The images and the labels at which `present` is true."""
        return marked_places(self.present)


def _labels(outcomes: Outcomes) -> LabelOutcomes:
    return outcomes.extras["labels"]


def nll_by_image(log_odds: Tensor, present: Tensor) -> Tensor:
    """Return each image's binary cross-entropy, as the mean over its labels."""
    return functional.softplus(torch.where(present, -log_odds, log_odds)).mean(1)


class LabelLosses(Metric):
    """Computes `nll` and `brier` as means over all labels of all images."""

    metrics = ("nll", "brier")

    def update(self, outcomes: Outcomes) -> None:
        labels = _labels(outcomes)
        against = torch.where(labels.present, -labels.log_odds, labels.log_odds)
        columns = {
            "count": None,
            "log-odds": against.abs().mean(1),
            "nll": nll_by_image(labels.log_odds, labels.present),
            "brier": against.sigmoid_().square_().mean(1),
        }
        for name, values in columns.items():
            self.add(name, (self.layout.blocks,), labels.blocks, values)

    def compute(self, resampling: Resampling) -> Evaluation:
        count = self.total("count")
        means = {name: resampling.weights @ self.total(name) / (resampling.weights @ count) for name in self.sums}
        # An image that the sample lacks is taken to have one more mistake, as sure as a typical answer is.
        share = zero_count_bound(effective_sample_size(count, resampling)).item()
        mistakes = {"nll": means["log-odds"][0].item(), "brier": 1.0}
        margins = {
            name: Margin(share * means[name][0].item(), share * loss / self.layout.classes)
            for name, loss in mistakes.items()
        }
        return Evaluation({name: percentile(means[name], resampling, margin) for name, margin in margins.items()})


class LabelCalibration(ClasswiseCalibration):
    """Computes `classwise_ece`: the ECE of each label's probability over all images, averaged over the labels."""

    needs = ()

    def update(self, outcomes: Outcomes) -> None:
        labels = _labels(outcomes)
        self.add_probabilities(labels.log_odds.sigmoid(), labels.blocks)
        images, classes = labels.positives
        self.add_members(labels.log_odds[images, classes].sigmoid(), classes, labels.blocks[images])


@reports(
    "counts",
    MetricInfo("precision", "precision", "higher", "percent", "The share of the tags that are right, over all labels."),
    MetricInfo("f1", "F1", "higher", "decimal", "The harmonic mean of precision and recall, over all labels."),
    MetricInfo("macro_f1", "macro F1", "higher", "decimal", "Each label's F1, averaged over the labels that occur."),
    MetricInfo("exact_match", "exact match", "higher", "percent", "The share of images with every label right."),
    MetricInfo(
        "hamming_loss", "Hamming loss", "lower", "fine", "The share of all labels of all images that are wrong."
    ),
)
class LabelCounts(Metric):
    """Compares the tags with the truth.

    The details `label_recall` and `label_precision` have a row for each label, with a value and the two ends of its
    interval. `label_counts` has its positives, tags, right tags and summed confidence. `class_blocks` counts the
    blocks that hold it.
    """

    metrics: tuple[str, ...] = ("recall",)

    def update(self, outcomes: Outcomes) -> None:
        labels, shape = _labels(outcomes), (self.layout.blocks, self.layout.classes)
        tags = outcomes.predicted.add(outcomes.blocks, alpha=self.layout.classes)
        images, classes = labels.positives
        self.add("positives", shape, classes.add(labels.blocks[images], alpha=self.layout.classes))
        for name, values in (("tags", None), ("right", outcomes.correct), ("confidence", outcomes.confidence)):
            self.add(name, shape, tags, values)
        self.add("images", shape[:1], labels.blocks)
        self.add("exact", shape[:1], labels.blocks, (labels.tagged == labels.present).all(1))

    def compute(self, resampling: Resampling) -> Evaluation:
        positives, tags, right, images = (self.total(name) for name in ("positives", "tags", "right", "images"))
        weights, occurs = resampling.weights, positives.any(0)
        found, both = 2 * right, positives + tags
        metrics = {
            "precision": _share(right.sum(1), tags.sum(1), resampling),
            "recall": _share(right.sum(1), positives.sum(1), resampling),
            "exact_match": _share(self.total("exact"), images, resampling),
            "hamming_loss": _share((both - found).sum(1), images * self.layout.classes, resampling),
        }
        size = effective_sample_size((both - right).sum(1), resampling)
        metrics["f1"] = in_unit_range(weights @ found.sum(1) / (weights @ both.sum(1)), resampling, size)
        metrics["macro_f1"] = Estimate(torch.nan)
        if occurs.any():
            f1 = (weights @ found[:, occurs]) / (weights @ both[:, occurs])
            sizes = effective_sample_size(positives[:, occurs], resampling)
            metrics["macro_f1"] = mean_over_classes(f1.nanmean(1), resampling, f1[0], sizes)
        details = {
            "label_recall": proportion(right, positives, resampling).T,
            "label_precision": proportion(right, tags, resampling).T,
            "label_counts": torch.stack(
                [each.sum(0) for each in (positives, tags, right, self.total("confidence"))], 1
            ),
            "class_blocks": (positives > 0).sum(0),
        }
        return Evaluation(metrics, details)


def _share(hits: Tensor, totals: Tensor, resampling: Resampling) -> Estimate:
    """Estimate a share from its counts by block, with Wilson's interval and with draws for paired tests."""
    estimate = percentile(resampling.weights @ hits / (resampling.weights @ totals), resampling)
    if estimate.draws is None:
        return estimate
    _, low, high = proportion(hits, totals, resampling).tolist()
    return replace(estimate, low=low, high=high)


class LabelRanking(Metric):
    """Computes `map` and `class_auroc`, as means over the labels that occur. `class_aupr` is `map` by another name.

    They are of the uncalibrated outputs. A calibrator keeps each label's order, but the folds' calibrators differ a
    little, and mixing their outputs would lower figures that the deployed calibrator leaves as they are.
    """

    metrics = ("map", "class_auroc", "class_aupr")

    def update(self, outcomes: Outcomes) -> None:
        labels = _labels(outcomes)
        self.keep(raw=labels.raw, present=labels.present, blocks=labels.blocks, positions=labels.positions)

    def compute(self, resampling: Resampling) -> Evaluation:
        raw, present = self.column("raw"), self.column("present")
        areas = areas_by_class(raw, present, self.column("blocks"), resampling)
        metrics = {"map": areas.aupr, "class_auroc": areas.auroc, "class_aupr": areas.aupr}
        return Evaluation(metrics, self.details(areas, raw, present))

    def details(self, areas: ClassAreas, raw: Tensor, present: Tensor) -> dict[str, Tensor]:
        return {}


class DetailedLabelRanking(LabelRanking):
    """Also gives the details `label_areas`, which is `ClassAreas.by_class`, and `mistakes`.

    The latter has rows of (the image's position, the label, whether it is present, its uncalibrated probability) for
    the labels about which the model was furthest from the truth.
    """

    def compute(self, resampling: Resampling) -> Evaluation:
        return self.unless_repeated(super().compute, resampling)

    def details(self, areas: ClassAreas, raw: Tensor, present: Tensor) -> dict[str, Tensor]:
        images, labels = marked_places(torch.where(present, raw < 0, raw > 0))
        sizes = raw[images, labels].abs()
        large = (sizes >= sizes.topk(min(_MOST_MISTAKES, len(sizes))).values[-1:]).nonzero()[:, 0]
        worst = large[sizes[large].argsort(descending=True, stable=True)[:_MOST_MISTAKES]]
        images, labels = images[worst], labels[worst]
        columns = self.column("positions")[images], labels, present[images, labels], raw[images, labels].sigmoid()
        return {"label_areas": areas.by_class, "mistakes": torch.stack([each.double() for each in columns], 1)}
