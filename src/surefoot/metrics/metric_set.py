"""Several tallies, fed and read as one."""

from collections.abc import Iterable
from typing import Self

import torch

from surefoot.core.metric import Evaluation, Layout, Metric, Outcomes, Resampling


class MetricSet:
    def __init__(self, kinds: Iterable[type[Metric]], layout: Layout) -> None:
        self.metric_types = [kind(layout) for kind in kinds]

    @torch.inference_mode()
    def update(self, pieces: Iterable[Outcomes]) -> None:
        for outcomes in pieces:
            for metric in self.metric_types:
                metric.update(outcomes)

    @torch.inference_mode()
    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self.metric_types, other.metric_types, strict=True):
            mine.merge(theirs)

    @torch.inference_mode()
    def compute(self, resampling: Resampling) -> Evaluation:
        whole = Evaluation()
        for metric in self.metric_types:
            if metric.sums or metric.kept:
                whole |= metric.compute(resampling)
        return whole
