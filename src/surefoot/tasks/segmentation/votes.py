"""How well passes or members agree on an image: the Dice between pairs of them (Roy et al. 2019)."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from surefoot.core.devices import sent
from surefoot.core.pipeline import Raw
from surefoot.tasks.categorical import named_parts
from surefoot.tasks.segmentation.pixels import VOID, stacked_at


class Votes:
    """Counts how many passes name each class at each pixel, which gives all pairs without keeping any pass."""

    def __init__(self) -> None:
        self._passes = 0
        self._held: Tensor | None = None
        self._votes: Tensor | int = 0

    def counting(self, passes: Iterable[Raw]) -> Iterator[Raw]:
        """The same passes, singly, since maps are large and the cache is small.

        Each is counted only when another follows, so one pass alone costs nothing.
        """
        for parts in map(named_parts, passes):
            for index in range(len(parts["logits"])):
                self._count()
                self._held = parts["logits"][index]
                yield {name: each[index : index + 1] for name, each in parts.items()}

    def _count(self) -> None:
        if (logits := self._held) is not None:
            # 1 for the top class and 0 for the others; quicker than a comparison, which would give booleans.
            self._votes = (logits - logits.amax(1, keepdim=True)).float().sign_().add_(1).add_(self._votes)
            self._passes, self._held = self._passes + 1, None

    def agreement(self, masks: Any, foreground: Tensor) -> Tensor:
        """For each image, the mean over the foreground classes that any pass names; NaN if there is none."""
        self._count()
        assert isinstance(self._votes, Tensor)
        labelled = stacked_at(masks, self._votes.shape[2:]) != VOID
        votes = self._votes.mul_(sent(labelled, self._votes.device)[:, None]).flatten(2)
        named = votes.sum(2)
        dice = (votes.square_().sum(2) - named) / (named * (self._passes - 1))
        return dice.where(sent(foreground, dice.device), torch.nan).nanmean(1)
