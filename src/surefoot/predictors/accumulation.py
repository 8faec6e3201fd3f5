"""The gradient of a batch that may not fit in the device's memory."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import Batch


class Accumulator:
    """Whenever memory runs out, it goes on in twice as many pieces. The optimiser's steps stay as they were."""

    def __init__(self, mean_loss: Callable[[Batch], Tensor], optimiser: torch.optim.Optimizer) -> None:
        self.mean_loss, self.optimiser, self.pieces = mean_loss, optimiser, 1

    def __call__(self, batch: Batch) -> None:
        while True:
            self.optimiser.zero_grad()
            try:
                return self._in_pieces(batch)
            except torch.OutOfMemoryError:
                if self.pieces >= len(batch):
                    raise InputError(
                        "The device runs out of memory in training, even on one image at a time. "
                        "Lower model.size or training.size, or freeze layers with training.freeze."
                    ) from None
            self.pieces = min(2 * self.pieces, len(batch))

    def _in_pieces(self, batch: Batch) -> None:
        if self.pieces == 1:
            self.mean_loss(batch).backward()
            return
        for start, end in pairwise(len(batch) * piece // self.pieces for piece in range(self.pieces + 1)):
            (self.mean_loss(batch[start:end]) * ((end - start) / len(batch))).backward()
