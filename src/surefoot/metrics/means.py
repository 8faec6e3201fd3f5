"""Metrics that are plain means over outcomes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.core.metric import Evaluation, Metric, MetricInfo, Outcomes, Resampling
from surefoot.metrics.intervals import percentile, proportion
from surefoot.metrics.registry import describe, reports
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound

_LARGEST_LOG_ODDS = 100.0  # float32 probabilities underflow near here


def capped_log_odds(ranks: Tensor) -> Tensor:
    """Return the size of each answer's log-odds. Their mean says what one more mistake would add to the NLL."""
    return ranks.abs().clamp_(max=_LARGEST_LOG_ODDS)


@reports(
    "means",
    MetricInfo("accuracy", "accuracy", "higher", "percent", "The share of answers that are right."),
    MetricInfo(
        "confidence", "confidence", "", "percent", "How sure the model is, on average. It should match accuracy."
    ),
    MetricInfo(
        "nll", "NLL", "lower", "decimal", "Negative log-likelihood: rewards being right, punishes confident errors."
    ),
    MetricInfo(
        "brier", "Brier score", "lower", "decimal", "The squared error of the probabilities, summed over classes."
    ),
    MetricInfo(
        "brier_per_class", "Brier per class", "lower", "fine", "The Brier score divided by the number of classes."
    ),
)
class Means(Metric):
    """Accuracy, mean confidence, and the mean of each loss that the task put into the outcomes."""

    def update(self, outcomes: Outcomes) -> None:
        columns = {"count": None, "accuracy": outcomes.correct, "confidence": outcomes.confidence, **outcomes.losses}
        columns["log-odds"] = capped_log_odds(outcomes.rank)
        for name, values in columns.items():
            self.add(name, (self.layout.blocks,), outcomes.blocks, outcomes.weighted(values))

    def values(self, resampling: Resampling) -> dict[str, float]:
        return {name: each[0].item() for name, each in self._means(resampling).items() if name != "log-odds"}

    def _means(self, resampling: Resampling) -> dict[str, Tensor]:
        """Return each mean under each row of the bootstrap's weights."""
        sums = torch.stack([self.total(name) for name in self.sums]) @ resampling.weights.T
        means = dict(zip(self.sums, sums / sums[list(self.sums).index("count")], strict=True))
        del means["count"]
        return means | ({"brier_per_class": means["brier"] / self.layout.classes} if "brier" in means else {})

    def compute(self, resampling: Resampling) -> Evaluation:
        count, means = self.total("count"), self._means(resampling)
        # An unobserved mistake would add a typical answer's log-odds to the NLL, and more if its true class is not
        # the runner-up.
        mistake = means.pop("log-odds")[0].item() + math.log(max(2, self.layout.classes))
        largest = {"accuracy": 1.0, "confidence": 1.0, "brier": 2.0, "brier_per_class": 2 / self.layout.classes}
        largest["encoder_accuracy"] = 1.0
        share = zero_count_bound(effective_sample_size(count, resampling, self.total("accuracy"))).item()
        metrics = {}
        for name, values in means.items():
            value = values[0].item()
            margin = Margin(share * value, share * (largest[name] - value if name in largest else mistake))
            metrics[name] = percentile(values, resampling, margin, largest.get(name, math.inf))
        if len(resampling.weights) > 1:
            value, low, high = proportion(self.total("accuracy"), count, resampling).tolist()
            metrics["accuracy"] = replace(metrics["accuracy"], value=value, low=low, high=high)
        return Evaluation(metrics)


# This loss takes the place of `nll` where a model gives only a class and a score.
describe(
    "means",
    MetricInfo("hit_nll", "hit NLL", "lower", "decimal", "The NLL of the confidence, as a forecast of right or wrong."),
)
# Only a method with a second opinion has this one.
describe(
    "means",
    MetricInfo(
        "encoder_accuracy",
        "encoder's accuracy",
        "higher",
        "percent",
        "How often the second opinion's encoder, by itself, names the right class.",
    ),
)
