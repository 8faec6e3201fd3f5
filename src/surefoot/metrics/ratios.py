"""Shares and means that are a ratio of two sums over images, as all the metrics of a guard are."""

import math

import torch

from surefoot.core.metric import Estimate, Evaluation, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics.intervals import in_unit_range, percentile, proportion
from surefoot.metrics.registry import describe
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound

describe(
    "guard",
    MetricInfo("answered", "share answered", "higher", "percent", "Accepted by the guard; a person gets the rest."),
    MetricInfo(
        "unfamiliar", "share called unfamiliar", "", "percent", "Referred for being unlike the calibration data."
    ),
    MetricInfo("answered_error", "error when answering", "lower", "percent", "Wrong answers among the accepted ones."),
    MetricInfo("images_answered", "images accepted", "higher", "percent", "Images that the guard accepts as a whole."),
    MetricInfo("image_error", "wrong images when accepted", "lower", "percent", "Outside the tolerance, yet accepted."),
    MetricInfo("images_wrong", "wrong images", "lower", "percent", "Outside the tolerance, accepted or not."),
    MetricInfo("images_unfamiliar", "images called unfamiliar", "", "percent", "Referred as a whole for that."),
    MetricInfo("answered_dice", "Dice when accepted", "higher", "decimal", "The mean Dice of the accepted images."),
    MetricInfo("referred_dice", "Dice when referred", "", "decimal", "The mean Dice of the images that a person gets."),
    MetricInfo(
        "answers_per_image", "accepted answers an image", "", "decimal", "Such as its accepted pixels or boxes."
    ),
    MetricInfo("mixed_error", "error among unknowns", "lower", "percent", "When answering, with this set mixed in."),
    MetricInfo(
        "mixed_image_error",
        "wrong images among unknowns",
        "lower",
        "percent",
        "Of those accepted, with this set mixed in.",
    ),
    MetricInfo("missed", "misses", "lower", "percent", "Neither given this label nor referred."),
    MetricInfo("false_alarms", "false alarms", "lower", "percent", "Of all else, what is labelled or suspected so."),
    MetricInfo("false_boxes", "false boxes an image", "lower", "decimal", "Boxes that are shown, and match no object."),
    MetricInfo(
        "estimated_accuracy", "estimated accuracy", "", "percent", "What `predict` would estimate without labels."
    ),
    MetricInfo("set_coverage", "set coverage", "", "percent", "How often the prediction set holds the true class."),
    MetricInfo("margin_coverage", "margin coverage", "", "percent", "Hits whose margin holds the whole true box."),
    MetricInfo("set_size", "set size", "lower", "decimal", "The mean number of classes in a prediction set."),
)
# These are means of a score between 0 and 1, which varies far less than a success or failure with the same mean would.
_MEAN_SCORES = ("answered_dice", "referred_dice")


class Ratios(Metric):
    """Computes ratios that the caller defines, from three dicts in `Outcomes.extras`.

    `shares` and `means` map a metric's name to (numerators, denominators, blocks). `by_class` maps a detail's name to
    (classes, values), and the detail is the sum of the values for each class.

    A fourth dict, `margins`, widens the intervals of some shares by an error that resampling these images cannot show.
    """

    def update(self, outcomes: Outcomes) -> None:
        for kind in ("shares", "means"):
            for name, (parts, wholes, blocks) in outcomes.extras[kind].items():
                self.add(f"{kind} {name}", (2, self.layout.blocks), blocks, parts)
                self.add(f"{kind} {name}", (2, self.layout.blocks), blocks + self.layout.blocks, wholes)
        for name, (classes, values) in outcomes.extras["by_class"].items():
            self.add(f"by_class {name}", (self.layout.classes,), classes, values)
        for name, margin in outcomes.extras.get("margins", {}).items():
            self.keep(**{f"margin {name}": torch.tensor([margin])})

    def compute(self, resampling: Resampling) -> Evaluation:
        evaluation = Evaluation()
        for key in self.sums:
            (kind, name), table = key.split(" ", 1), self.total(key)
            if kind == "by_class":
                evaluation.details[name] = table
                continue
            is_mean_score = name.partition(":")[0] in _MEAN_SCORES
            if kind == "shares" and len(resampling.weights) > 1 and not is_mean_score:
                estimate = Estimate(*proportion(table[0], table[1], resampling).tolist())
                if f"margin {name}" in self.kept:
                    estimate = _widened(estimate, self.column(f"margin {name}").max().item())
            else:
                values = torch.div(*(table @ resampling.weights.T))
                sample_size = effective_sample_size(table[1], resampling)
                # An unobserved answer is taken to lie one unit from the mean, such as one more class in a set.
                margin = zero_count_bound(sample_size).item()
                estimate = (
                    in_unit_range(values, resampling, sample_size)
                    if is_mean_score
                    else percentile(values, resampling, Margin(margin, margin))
                )
            evaluation.metrics[name] = Estimate(estimate.value, estimate.low, estimate.high)
        return evaluation


def _widened(share: Estimate, margin: float) -> Estimate:
    """Add an independent error, whose own 95% interval is ± `margin`, to the interval of a share."""
    below, above = (math.hypot(share.value - limit, margin) for limit in (share.low, share.high))
    return Estimate(share.value, max(share.value - below, 0), min(share.value + above, 1))
