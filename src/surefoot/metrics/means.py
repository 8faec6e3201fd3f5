"""Metrics that are plain means over outcomes."""

from dataclasses import replace

from surefoot.core.tally import Evaluation, Outcomes, Resampling, Tally
from surefoot.metrics.intervals import percentile, proportion


class Means(Tally):
    """Accuracy, mean confidence, and the mean of each loss that the task put into the outcomes."""

    metrics = ("accuracy", "confidence", "nll", "brier", "brier_per_class")

    def update(self, outcomes: Outcomes) -> None:
        columns = {"count": None, "accuracy": outcomes.correct, "confidence": outcomes.confidence, **outcomes.losses}
        for name, values in columns.items():
            self.add(name, (self.layout.blocks,), outcomes.blocks, outcomes.weighed(values))

    def compute(self, resampling: Resampling) -> Evaluation:
        count = self.total("count")
        weights = resampling.weights / (resampling.weights @ count)[:, None]
        means = {name: weights @ self.total(name) for name in self.sums if name != "count"}
        if "brier" in means:
            means["brier_per_class"] = means["brier"] / self.layout.classes
        metrics = {name: percentile(values, resampling) for name, values in means.items()}
        if len(weights) > 1:
            value, low, high = proportion(self.total("accuracy"), count, resampling).tolist()
            metrics["accuracy"] = replace(metrics["accuracy"], value=value, low=low, high=high)
        return Evaluation(metrics)
