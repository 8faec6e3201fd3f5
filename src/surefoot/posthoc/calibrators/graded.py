"""Calibrating claims that can be right by degrees, such as boxes: any calibrator, class by class, and twice."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.pipeline import Output, Rows, Stage
from surefoot.posthoc.calibrators.isotonic import KNOTS, REACH, between_knots

FEWEST_ROWS, FEWEST_OF_EACH = 200, 20  # for a class to get a map of its own: in all, and both right and wrong
_COPIES = 4
_SHARED = -1  # stands for the classes without a map of their own


class Graded(Stage):
    """One map gives the chance that a claim is right; another its expected grade, as `extras["grade"]`.

    Each map rises, and a class has only one, so the order within a class stays as it was, and AP with it.
    """

    base: ClassVar[type[Stage]]

    @classmethod
    def of(cls, base: type[Stage]) -> type["Graded"]:
        return type(f"Graded{base.__name__}", (cls,), {"name": f"graded {base.name}", "base": base})

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        rows = replace(rows, member_logits=None)
        assert rows.claimed is not None
        counts, hits = rows.claimed.bincount(), rows.claimed.bincount(rows.labels)
        own = ((counts >= FEWEST_ROWS) & (hits.minimum(counts - hits) >= FEWEST_OF_EACH)).nonzero()[:, 0]
        # The shared map serves the rarer classes, so it is fitted on them alone where they are enough.
        rare = ~torch.isin(rows.claimed, own)
        shared = rare.nonzero()[:, 0] if rare.sum() >= FEWEST_ROWS else torch.arange(len(rows))
        by_class = rows.claimed.argsort(stable=True).split(counts.tolist())
        parts = [shared, *(by_class[label] for label in own.tolist())]
        ordered = rows.select(torch.cat(parts))
        sizes = [len(part) for part in parts]
        right = list(map(cls.base.fit, _split(ordered, sizes)))
        grade = list(map(cls.base.fit, _split(_by_grade(ordered), [size * _COPIES for size in sizes])))
        tensors: dict[str, Tensor] = {}
        for purpose, stages in (("right", right), ("grade", grade)):
            for label, stage in zip([_SHARED, *own.tolist()], stages, strict=True):
                tensors |= {f"{purpose} {label} {name}": tensor for name, tensor in stage.tensors.items()}
        apart = f"; {len(own)} of {len(counts.nonzero())} classes fitted apart" if len(own) else ""
        return cls(tensors, right[0].summary + apart, right[0].warning)

    def apply(self, output: Output) -> Output:
        assert output.claimed is not None
        (starts, *tables), raw = self._tables, log_odds_of_pair(output.logits).double()  # doubles make no new ties
        start = starts[output.claimed.clamp(max=len(starts) - 1)]
        right, grade = (between_knots(table, raw, start).float() for table in tables)
        return replace(output, logits=pair_of_logits(right), extras={**output.extras, "grade": grade.sigmoid()})

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where each class's knots start, and both kinds of map at the knots, the shared one first.

        Every calibrator's map is linear between isotonic's knots, so one look-up serves all the classes.
        """
        maps: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            purpose, label, name = key.split(" ")
            maps[purpose, int(label)][name] = tensor
        labels, (device,) = sorted({label for _, label in maps}), self._devices
        starts = torch.zeros(labels[-1] + 2, dtype=torch.int64, device=device)
        starts[labels[1:]] = torch.arange(1, len(labels), device=device) * KNOTS
        log_odds = torch.linspace(-REACH, REACH, KNOTS, device=device)
        knots = Output(pair_of_logits(log_odds), claimed=torch.zeros_like(log_odds))
        right, grade = (
            torch.cat([self.base(maps[purpose, label]).apply(knots).logits for label in labels])
            for purpose in ("right", "grade")
        )
        return starts, log_odds_of_pair(right).double(), log_odds_of_pair(grade).double()


def _split(rows: Rows, sizes: list[int]) -> list[Rows]:
    columns = {name: column.split(sizes) for name, column in vars(rows).items() if column is not None}
    return [Rows(**dict(zip(columns, part, strict=True))) for part in zip(*columns.values(), strict=True)]


def _by_grade(rows: Rows) -> Rows:
    """Copies of each row, right in the proportion of its grade, so that a calibrator of hits can fit grades."""
    assert rows.grades is not None
    copies = rows.select(torch.arange(len(rows)).repeat_interleave(_COPIES))
    bars = (torch.arange(_COPIES) + (rows.seeds % 1024 + 0.5)[:, None] / 1024) / _COPIES
    return replace(copies, labels=(rows.grades[:, None] > bars).flatten().long())
