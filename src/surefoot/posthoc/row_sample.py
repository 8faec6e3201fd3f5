"""The rows that a stage is fitted on, in bounded memory."""

from surefoot.core.pipeline import Rows
from surefoot.data.stream import join

_MOST_ROWS, _MOST_VALUES = 1 << 18, 1 << 23


class RowSample:
    """A uniform sample of bounded size, which does not depend on the order in which rows come."""

    def __init__(self) -> None:
        self._pieces: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self._pieces.append(rows)
        if sum(map(len, self._pieces)) > 1.5 * self._room:
            self._pieces = [self.rows()]

    @property
    def _room(self) -> int:
        return min(_MOST_ROWS, _MOST_VALUES // self._pieces[0].logits.shape[1])

    def rows(self) -> Rows:
        rows = Rows(*(join([vars(piece)[name] for piece in self._pieces]) for name in vars(self._pieces[0])))
        return rows if len(rows) <= self._room else rows.select(rows.seeds.topk(self._room, largest=False).indices)
