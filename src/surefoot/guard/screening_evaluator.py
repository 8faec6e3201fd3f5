"""Measuring a guard that has a positive class, at the prevalence that it is made for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from surefoot.core.images import Batch
from surefoot.core.metric import MetricType, Outcomes
from surefoot.core.predictions import Predictions
from surefoot.core.task import Scope
from surefoot.guard.evaluator import GuardEvaluator
from surefoot.metrics.ratios import Ratios
from surefoot.metrics.screening import ScreeningMetric, ScreeningMetrics, side_weights

_BY_TRUE_CLASS = tuple(f"by_class {name}" for name in ("all", "answered", "wrong", "covered"))
_AT_OTHERS = ("answered:", "answered_error:")  # begin the names of the figures at other thresholds


@dataclass(frozen=True)
class ScreeningEvaluator(GuardEvaluator):
    """Adds the figures of the positive class to those of any guard."""

    def metric_types(self, scope: Scope) -> Sequence[MetricType]:
        if scope == "unlabelled":
            return super().metric_types(scope)
        (own,) = (each for each in self.task.metric_types(scope) if isinstance(each, ScreeningMetrics))
        return [Ratios if own.screening.prevalence is None else replace(own, accumulator=_RatiosAtPrevalence), own]

    def outcomes(self, output: Predictions, batch: Batch) -> Iterable[Outcomes]:
        (outcomes,) = super().outcomes(output, batch)
        answered, weights, _ = outcomes.extras["shares"]["answered"]
        extras = {**outcomes.extras, "accepted": answered > 0}
        if (screening := self.task.profile.screening) and screening.costs:  # they leave no threshold to choose
            extras["shares"] = {
                name: each for name, each in extras["shares"].items() if not name.startswith(_AT_OTHERS)
            }
        truth = batch.on_device_of(output.logits).targets
        return [replace(outcomes, truth=truth, logits=output.logits, weights=weights, extras=extras)]


class _RatiosAtPrevalence(Ratios, ScreeningMetric):
    """Keeps each of a guard's sums apart for negatives and positives, and joins the two at the stated prevalence."""

    def update(self, outcomes: Outcomes) -> None:
        assert outcomes.truth is not None
        self._sides = (outcomes.truth == self.screening.positive).long()
        super().update(outcomes)

    def add(self, name: str, shape: tuple[int, ...], cells: Tensor, values: Tensor | None = None) -> None:
        super().add(name, (2, *shape), cells + math.prod(shape) * self._sides, values)

    def total(self, name: str) -> Tensor:
        sides = super().total(name)
        # What lies on one side only, such as a class's misses, is the same at any prevalence and keeps its counts.
        if name in _BY_TRUE_CLASS or not sides.flatten(1).any(1).all():
            return sides.sum(0)
        weights = side_weights(super().total("by_class all").sum(1), self.screening.prevalence)
        return weights[0] * sides[0] + weights[1] * sides[1]
