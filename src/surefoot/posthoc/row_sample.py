"""The rows that a stage is fitted on, in bounded memory."""

from surefoot.core.pipeline import Rows
from surefoot.data.stream import join

_MOST_ROWS, _MOST_LOGITS, _MOST_MEMBER_VALUES = 1 << 18, 1 << 23, 1 << 25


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
        first = self._pieces[0]
        apart = sum(each.shape[1:].numel() for each in (first.member_logits, first.features) if each is not None)
        return min(_MOST_ROWS, _MOST_LOGITS // first.logits.shape[1], _MOST_MEMBER_VALUES // max(1, apart))

    def rows(self) -> Rows:
        rows = Rows(*(join([vars(piece)[name] for piece in self._pieces]) for name in vars(self._pieces[0])))
        return rows if len(rows) <= self._room else rows.select(rows.seeds.topk(self._room, largest=False).indices)
