"""Outcomes, the tallies that they fold into, and the estimates that come out."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Outcomes:
    """One entry for each image, pixel or box that a method answered."""

    confidence: Tensor
    rank: Tensor  # the log-odds of the confidence, which still orders answers where that rounds to 1
    correct: Tensor  # always False on unlabelled images
    predicted: Tensor
    positions: Tensor  # of the image in its set
    blocks: Tensor
    truth: Tensor | None = None
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # each becomes the metric of that name, as a mean
    probs: Callable[[], Tensor] | None = None  # (entries, classes), made only for a tally that asks
    logits: Tensor | None = None  # (entries, classes)
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the task's own tallies
    score: Tensor | None = None  # orders the answers in place of `rank`, where the method has one
    # 0 for a void pixel and 1 for the others. Leaving those out would mean waiting to learn how many they are.
    weights: Tensor | None = None

    def weighed(self, values: Tensor | None = None) -> Tensor | None:
        """What to add up for these values; None stands for 1 each."""
        if self.weights is None:
            return values
        return self.weights if values is None else values * self.weights


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. NaN stands for undefined."""

    value: float
    low: float = math.nan
    high: float = math.nan
    draws: Tensor | None = field(default=None, repr=False, compare=False)  # under each resampling, for pairing

    @property
    def defined(self) -> bool:
        return not math.isnan(self.value)


@dataclass
class Evaluation:
    """What tallies come to: metrics, and the tensors behind figures and tables."""

    metrics: dict[str, Estimate] = field(default_factory=dict)
    details: dict[str, Tensor] = field(default_factory=dict)

    def __or__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(self.metrics | other.metrics, self.details | other.details)


@dataclass(frozen=True)
class Layout:
    """The sizes that a tally is made for."""

    classes: int
    blocks: int
    bins: int = 15


@dataclass(frozen=True)
class Resampling:
    """The bootstrap over blocks of groups. All methods and shifts get the same one, so their draws are paired."""

    weights: Tensor  # (1 + draws, blocks): how often each block counts. The first row is all ones: the data as it is.
    groups: int


def condensed(column: Tensor) -> Tensor:
    """One entry, if the column was expanded from one, as the block of an image's pixels is."""
    return column if column.stride(0) else column[:1]


def places_above(values: Tensor, threshold: float) -> Tensor:
    """In a flat tensor. On a CPU, NumPy finds them five times as quickly as torch."""
    if values.is_cpu:
        return torch.from_numpy((values.numpy() > threshold).nonzero()[0])
    return (values > threshold).nonzero()[:, 0]


def sums_by_cell(cells: Tensor, size: int, values: Tensor | None = None) -> Tensor:
    """`bincount`, which on a GPU would wait to learn the largest cell. MPS has no doubles, so there it is the CPU's."""
    if cells.is_cpu or cells.is_mps:
        return cells.int().cpu().bincount(None if values is None else values.cpu().double(), size)
    added = cells.new_ones(1).expand(len(cells)) if values is None else values.double()
    return added.new_zeros(size).scatter_add_(0, cells, added)


class Metric(ABC):
    """Running totals of outcomes. A subclass keeps all its state through `add` and `keep`, so any tally can merge."""

    metrics: ClassVar[tuple[str, ...]] = ()

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.sums: dict[str, Tensor] = {}
        self.kept: dict[str, list[Tensor]] = defaultdict(list)

    @abstractmethod
    def update(self, outcomes: Outcomes) -> None: ...

    @abstractmethod
    def compute(self, resampling: Resampling) -> Evaluation: ...

    def add(self, name: str, shape: tuple[int, ...], cells: Tensor, values: Tensor | None = None) -> None:
        """Add the values (or 1 each) to these cells of a flattened table. Doubles count exactly up to 2^53."""
        if cells.is_mps:  # it has no doubles
            cells, values = cells.cpu(), None if values is None else values.cpu()
        if name not in self.sums:
            self.sums[name] = torch.zeros(shape, dtype=torch.float64, device=cells.device)
        table = self.sums[name].view(-1)
        if len(condensed(cells)) < len(cells):
            total = table.new_full((), len(cells)) if values is None else values.sum(dtype=torch.float64)
            cells, values = cells[:1], total[None]
        table.scatter_add_(0, cells, table.new_ones(1).expand(len(cells)) if values is None else values.double())

    def add_to_block(self, block: Tensor, **tables: Tensor) -> None:
        """Add each table to that of one block, which is given as one entry."""
        for name, table in tables.items():
            cells = torch.arange(table.numel(), device=block.device).add_(block, alpha=table.numel())
            self.add(name, (self.layout.blocks, *table.shape), cells, table.flatten())

    def total(self, name: str) -> Tensor:
        return self.sums[name].cpu()

    def keep(self, **columns: Tensor) -> None:
        for name, column in columns.items():
            self.kept[name].append(column)

    def column(self, name: str) -> Tensor:
        return torch.cat([piece.cpu() for piece in self.kept[name]])

    def merge(self, other: Self) -> None:
        for name, table in other.sums.items():
            mine = self.sums.get(name)
            self.sums[name] = table.clone() if mine is None else mine + table.to(mine.device)
        for name, pieces in other.kept.items():
            self.kept[name].extend(pieces)
