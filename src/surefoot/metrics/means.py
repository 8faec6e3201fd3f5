"""Metrics that are plain means over outcomes."""

import math
from dataclasses import replace

from surefoot.core.metric import Evaluation, Metric, Outcomes, Resampling
from surefoot.metrics.intervals import percentile, proportion
from surefoot.metrics.unseen import Room, independent_trials, unseen_share

_LARGEST_LOG_ODDS = 100.0  # about where float32 probabilities end


class Means(Metric):
    """Accuracy, mean confidence, and the mean of each loss that the task put into the outcomes."""

    metrics = ("accuracy", "confidence", "nll", "brier", "brier_per_class")

    def update(self, outcomes: Outcomes) -> None:
        columns = {"count": None, "accuracy": outcomes.correct, "confidence": outcomes.confidence, **outcomes.losses}
        columns["log-odds"] = outcomes.rank.abs().clamp_(max=_LARGEST_LOG_ODDS)
        for name, values in columns.items():
            self.add(name, (self.layout.blocks,), outcomes.blocks, outcomes.weighed(values))

    def compute(self, resampling: Resampling) -> Evaluation:
        count = self.total("count")
        weights = resampling.weights / (resampling.weights @ count)[:, None]
        means = {name: weights @ self.total(name) for name in self.sums if name != "count"}
        # A mistake on a typical answer costs that answer's log-odds, and more if its class is not the runner-up.
        mistake = means.pop("log-odds")[0].item() + math.log(max(2, self.layout.classes))
        largest = {"accuracy": 1.0, "confidence": 1.0, "brier": 2.0, "brier_per_class": 2 / self.layout.classes}
        if "brier" in means:
            means["brier_per_class"] = means["brier"] / self.layout.classes
        share = unseen_share(independent_trials(count, resampling, self.total("accuracy"))).item()
        metrics = {}
        for name, values in means.items():
            value = values[0].item()
            room = Room(share * value, share * (largest[name] - value if name in largest else mistake))
            metrics[name] = percentile(values, resampling, room, largest.get(name, math.inf))
        if len(weights) > 1:
            value, low, high = proportion(self.total("accuracy"), count, resampling).tolist()
            metrics["accuracy"] = replace(metrics["accuracy"], value=value, low=low, high=high)
        return Evaluation(metrics)
