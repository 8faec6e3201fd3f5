"""Any share or mean that is a ratio of two sums over images."""

import torch

from surefoot.core.metric import Estimate, Evaluation, Metric, Outcomes, Resampling
from surefoot.metrics.intervals import percentile, proportion
from surefoot.metrics.unseen import Room, independent_trials, unseen_share


class Ratios(Metric):
    """Reads three extras, each a table of names.

    `shares` and `means` hold (parts, wholes, blocks), and become metrics. `by_class` holds (classes, values), whose
    sums become details.
    """

    def update(self, outcomes: Outcomes) -> None:
        for kind in ("shares", "means"):
            for name, (parts, wholes, blocks) in outcomes.extras[kind].items():
                self.add(f"{kind} {name}", (2, self.layout.blocks), blocks, parts)
                self.add(f"{kind} {name}", (2, self.layout.blocks), blocks + self.layout.blocks, wholes)
        for name, (classes, values) in outcomes.extras["by_class"].items():
            self.add(f"by_class {name}", (self.layout.classes,), classes, values)

    def compute(self, resampling: Resampling) -> Evaluation:
        evaluation = Evaluation()
        for key in self.sums:
            (kind, name), table = key.split(" ", 1), self.total(key)
            if kind == "by_class":
                evaluation.details[name] = table
                continue
            values = torch.div(*(table @ resampling.weights.T))
            # An unseen answer is taken to lie one unit from the mean: a class more in its set, or a false box more.
            reach = unseen_share(independent_trials(table[1], resampling)).item()
            estimate = percentile(values, resampling, Room(reach, reach))
            if kind == "shares" and len(resampling.weights) > 1:
                estimate = Estimate(*proportion(table[0], table[1], resampling).tolist())
            evaluation.metrics[name] = Estimate(estimate.value, estimate.low, estimate.high)
        return evaluation
