"""Calibrating claims that can be right by degrees, such as boxes: any calibrator, class by class, and twice."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from surefoot.core.pipeline import Output, Rows, Stage

FEWEST_ROWS, FEWEST_OF_EACH = 200, 20  # for a class to get a map of its own: in all, and both right and wrong
_COPIES = 4
_SHARED = -1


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
        assert rows.claimed is not None
        counts, hits = rows.claimed.bincount(), rows.claimed.bincount(rows.labels)
        own = ((counts >= FEWEST_ROWS) & (hits.minimum(counts - hits) >= FEWEST_OF_EACH)).nonzero()[:, 0]
        # The shared map serves the rarer classes, so it is fitted on them alone where they are enough.
        rare = ~torch.isin(rows.claimed, own)
        parts = {_SHARED: rows.select(rare) if rare.sum() >= FEWEST_ROWS else rows}
        places = _by_class(rows.claimed)
        parts |= {label: rows.select(places[label]) for label in own.tolist()}
        stages = {f"right {label}": cls.base.fit(part) for label, part in parts.items()}
        stages |= {f"grade {label}": cls.base.fit(_by_grade(part)) for label, part in parts.items()}
        tensors = {f"{key} {name}": tensor for key, stage in stages.items() for name, tensor in stage.tensors.items()}
        shared = stages[f"right {_SHARED}"]
        apart = f"; {len(own)} of {len(counts.nonzero())} classes fitted apart" if len(own) else ""
        return cls(tensors, shared.summary + apart, shared.warning)

    def apply(self, output: Output) -> Output:
        assert output.claimed is not None
        maps, places = self._maps, _by_class(output.claimed)
        mapped = {purpose: self.base(maps[purpose][_SHARED]).apply(output).logits for purpose in maps}
        for label in maps["right"].keys() & places.keys():
            rows = places[label]
            part = Output(output.logits.index_select(0, rows), output.claimed.index_select(0, rows))
            for purpose, logits in mapped.items():
                logits.index_copy_(0, rows, self.base(maps[purpose][label]).apply(part).logits)
        grades = mapped["grade"].softmax(1)[:, 1]
        return replace(output, logits=mapped["right"], extras={**output.extras, "grade": grades})

    @cached_property
    def _maps(self) -> Mapping[str, Mapping[int, dict[str, Tensor]]]:
        maps: dict[str, dict[int, dict[str, Tensor]]] = {"right": {}, "grade": {}}
        for key, tensor in self.tensors.items():
            purpose, label, name = key.split(" ", 2)
            maps[purpose].setdefault(int(label), {})[name] = tensor
        return maps


def _by_class(claimed: Tensor) -> dict[int, Tensor]:
    """The rows of each class that is claimed."""
    ordered, rows = claimed.sort(stable=True)
    labels, counts = ordered.unique_consecutive(return_counts=True)
    return dict(zip(labels.tolist(), rows.split(counts.tolist()), strict=True))


def _by_grade(rows: Rows) -> Rows:
    """Copies of each row, right in the proportion of its grade, so that a calibrator of hits can fit grades."""
    assert rows.grades is not None
    copies = rows.select(torch.arange(len(rows), device=rows.labels.device).repeat_interleave(_COPIES))
    bars = (torch.arange(_COPIES, device=rows.labels.device) + (rows.seeds % 1024 + 0.5)[:, None] / 1024) / _COPIES
    return replace(copies, labels=(rows.grades[:, None] > bars).flatten().long())
