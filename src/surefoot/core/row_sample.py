"""The rows that a stage is fitted on, in bounded memory."""

import torch
from torch import Tensor

from surefoot.core.predictions import LabelledPredictions

_MOST_ROWS, _MOST_LOGITS, _MOST_MEMBER_VALUES = 1 << 18, 1 << 23, 1 << 25
_MOST_WITH_FEATURES = 10_000  # scores compare each of these with all the others


def most_rows(classes: int) -> int:
    return min(_MOST_ROWS, _MOST_LOGITS // classes)


class RowSample:
    """A uniform sample of bounded size: the rows with the lowest seeds, in whatever order they come."""

    def __init__(self) -> None:
        self._pieces: list[LabelledPredictions] = []
        self._count = 0
        self.highest: Tensor | None = None  # once it is full, the highest seed that can still get in

    def add(self, rows: LabelledPredictions) -> None:
        self._pieces.append(rows if self.highest is None else rows.select(rows.seeds <= self.highest))
        self._count += len(self._pieces[-1])
        if self._count > 1.5 * self._room:
            self._prune()

    def rows(self) -> LabelledPredictions:
        if self._count > self._room:
            self._prune()
        return LabelledPredictions.concatenate(self._pieces)

    @property
    def _room(self) -> int:
        first = self._pieces[0]
        wide = first.member_logits, first.features, first.channel_stds
        apart = sum(each.shape[1:].numel() for each in wide if each is not None)
        rows = _MOST_ROWS if first.features is None else _MOST_WITH_FEATURES
        return min(rows, most_rows(first.logits.shape[1]), _MOST_MEMBER_VALUES // max(1, apart))

    def _prune(self) -> None:
        if not self._pieces[0].seeds.is_cpu:  # an accelerator would have to be waited for to count those of a piece
            rows = LabelledPredictions.concatenate(self._pieces)
            self._pieces = [rows.select(rows.seeds.argsort()[: self._room].sort().values)]
            self._count = self._room
            return
        self.highest = torch.cat([piece.seeds for piece in self._pieces]).kthvalue(self._room).values
        for place, piece in enumerate(self._pieces):  # one at a time, so that each frees the room for the next
            self._pieces[place] = piece.select(piece.seeds <= self.highest)
        self._count = sum(map(len, self._pieces))
