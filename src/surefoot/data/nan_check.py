"""Noticing outputs that are NaN or infinite, without making an accelerator answer for each batch."""

from dataclasses import replace

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import Batch, ImageSet
from surefoot.core.predictions import Predictions


class NanCheck:
    def __init__(self, images: ImageSet) -> None:
        self._images = images
        self._noted: list[tuple[Tensor, Tensor]] = []  # positions, and whether each is faulty

    def checked(self, output: Predictions, batch: Batch) -> Predictions:
        """On the host it raises at once. Elsewhere `settle` does, and until then faulty numbers are made harmless."""
        logits = output.logits
        if not logits.numel() or (logits.is_cpu and logits.amax() < torch.inf):
            return output
        faulty = ~(logits.flatten(1).amax(1) < torch.inf)
        self._noted.append((batch.positions, faulty if len(faulty) == len(batch) else faulty.any().expand(len(batch))))
        if logits.is_cpu:
            self.settle()
        score = None if output.score is None else output.score.nan_to_num(0)
        return replace(output, logits=logits.nan_to_num(0, 0, -torch.inf), score=score)

    def settle(self) -> None:
        noted, self._noted = self._noted, []
        if not noted:
            return
        positions, faulty = (torch.cat(column).cpu() for column in zip(*noted, strict=True))
        if faulty.any():
            names = some(self._images.ids[position] for position in positions[faulty].unique().tolist())
            raise InputError(f"{self._images.name}: the model's outputs are NaN or infinite. Try it on {names}.")
