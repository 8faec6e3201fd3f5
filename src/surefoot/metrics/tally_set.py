"""Several tallies, fed and read as one."""

from collections.abc import Iterable
from typing import Self

import torch

from surefoot.core.tally import Evaluation, Layout, Outcomes, Resampling, Tally


class TallySet:
    def __init__(self, kinds: Iterable[type[Tally]], layout: Layout) -> None:
        self.tallies = [kind(layout) for kind in kinds]

    @torch.inference_mode()
    def update(self, pieces: Iterable[Outcomes]) -> None:
        for outcomes in pieces:
            for tally in self.tallies:
                tally.update(outcomes)

    @torch.inference_mode()
    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self.tallies, other.tallies, strict=True):
            mine.merge(theirs)

    @torch.inference_mode()
    def compute(self, resampling: Resampling) -> Evaluation:
        whole = Evaluation()
        for tally in self.tallies:
            if tally.sums or tally.kept:
                whole |= tally.compute(resampling)
        return whole
