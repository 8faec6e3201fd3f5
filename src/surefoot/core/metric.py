"""The contracts of measuring: outcomes go into a `Metric`, and estimates with intervals come out."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.digest import digest

UNDEFINED = "–"  # how a value of NaN is printed

# The groups in which metrics are listed, in that order.
Topic = Literal[
    "means", "classes", "calibration", "ranking", "ood", "abstention", "mix", "overlap", "map", "counts", "guard", ""
]


@dataclass(frozen=True)
class Outcomes:
    """A method's answers and whether they were right. Each tensor has an entry for each image, pixel or box."""

    confidence: Tensor  # the probability of the predicted class
    rank: Tensor  # the log-odds of the confidence, which still orders answers where that rounds to 1
    correct: Tensor  # always False on unlabelled images
    predicted: Tensor
    positions: Tensor  # the position of the answer's image in its set
    blocks: Tensor  # the bootstrap block of that image
    truth: Tensor | None = None  # the true class; None on unlabelled images and for boxes
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # the mean of each is reported under its name
    probs: Callable[[], Tensor] | None = None  # computes the (answers, classes) probabilities on demand
    logits: Tensor | None = None  # (answers, classes)
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the task's own accumulators
    score: Tensor | None = None  # orders the answers in place of `rank`, where the method has one
    # 0 for a void pixel and 1 for the others. Dropping void pixels instead would force a GPU to synchronise.
    weights: Tensor | None = None

    def weighted(self, values: Tensor | None = None) -> Tensor | None:
        """Multiply values by the weights, so that void pixels add nothing. None stands for a value of 1 each."""
        if self.weights is None:
            return values
        return self.weights if values is None else values * self.weights


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. NaN stands for undefined."""

    value: float
    low: float = math.nan
    high: float = math.nan
    draws: Tensor | None = field(default=None, repr=False, compare=False)  # bootstrap values, for paired tests

    @property
    def defined(self) -> bool:
        return not math.isnan(self.value)


@dataclass
class Evaluation:
    """The metrics of one method on one set, and the tensors from which charts and tables are drawn."""

    metrics: dict[str, Estimate] = field(default_factory=dict)
    details: dict[str, Tensor] = field(default_factory=dict)

    def __or__(self, other: "Evaluation") -> "Evaluation":
        return Evaluation(self.metrics | other.metrics, self.details | other.details)


@dataclass(frozen=True)
class Layout:
    """The sizes of an accumulator's tables: the numbers of classes, bootstrap blocks and confidence bins."""

    classes: int
    blocks: int
    bins: int = 15
    by_name: bool = False  # its metrics were asked for by name, so none may be dropped to save memory


@dataclass(frozen=True)
class Resampling:
    """A block bootstrap. All methods and shifts share one, so that their draws are paired."""

    weights: Tensor  # (1 + draws, blocks): how often each block is drawn. The first row is the sample itself.
    groups: int  # the number of independent units, such as images or patients, that were dealt into the blocks

    @cached_property
    def float_weights(self) -> Tensor:
        """The weights in float32, whose products are twice as quick. They count exactly up to 16 million."""
        return self.weights.float()


def condensed(column: Tensor) -> Tensor:
    """Return just one entry of a column that was expanded from one, such as the block of an image's pixels."""
    return column if column.stride(0) else column[:1]


def places_above(values: Tensor, threshold: float) -> Tensor:
    """Find the indices at which a flat tensor exceeds a threshold. On a CPU, NumPy is five times as quick as torch."""
    if values.is_cpu:
        return torch.from_numpy((values.numpy() > threshold).nonzero()[0])
    return (values > threshold).nonzero()[:, 0]


def few_places_above(values: Tensor, threshold: float) -> Tensor:
    """Do what `places_above` does on a CPU, twice as quickly where few values exceed it, by looking at 8 at a time."""
    words = np.zeros(-(-len(values) // 8), np.uint64)
    np.greater(values.numpy(), threshold, out=words.view(bool)[: len(values)])
    marked = (words != 0).nonzero()[0]
    within = words.take(marked).view(bool).nonzero()[0]
    return torch.from_numpy(marked.take(within >> 3) << 3 | within & 7)


def sums_by_cell(cells: Tensor, size: int, values: Tensor | None = None) -> Tensor:
    """Do what `bincount` does, without synchronising a GPU. MPS has no float64, so its sums are made on the CPU."""
    if cells.is_cpu or cells.is_mps:
        return cells.int().cpu().bincount(None if values is None else values.cpu().double(), size)
    added = cells.new_ones(1).expand(len(cells)) if values is None else values.double()
    return added.new_zeros(size).scatter_add_(0, cells, added)


# For `Metric.unless_repeated`: by the accumulator's class, a hash of its latest input and the result for that.
LAST_RESULT: dict[type, tuple[str, Evaluation]] = {}


class Metric(ABC):
    """An accumulator, which is updated batch by batch and then computes one or more metrics.

    A subclass keeps all its state through `add` and `keep`, so that any two accumulators of one class can be merged.
    """

    metrics: tuple[str, ...] = ()  # the names that it computes, which `metrics.registry.reports` fills in
    needs: ClassVar[tuple[str, ...]] = ()  # optional fields of `Outcomes`; outcomes that lack one are skipped

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.sums: dict[str, Tensor] = {}
        self.kept: dict[str, list[Tensor]] = defaultdict(list)

    def prepare(self, outcomes: Outcomes) -> None:  # noqa: B027  (few accumulators have anything to prepare)
        """Do ahead of `update` what depends on the outcomes alone, and leave it in them. It may run in any thread."""

    @abstractmethod
    def update(self, outcomes: Outcomes) -> None:
        """Add some outcomes. This runs for every batch, so it must not read values back from the device."""

    @abstractmethod
    def compute(self, resampling: Resampling) -> Evaluation:
        """Compute the metrics of all that was added, with intervals if `resampling` has draws."""

    def values(self, resampling: Resampling) -> dict[str, float]:
        """Compute the metrics' values alone. A subclass overrides this if its intervals or details take long."""
        return {name: estimate.value for name, estimate in self.compute(resampling).metrics.items()}

    def unless_repeated(self, compute: Callable[[Resampling], Evaluation], resampling: Resampling) -> Evaluation:
        """Call `compute`, unless the last accumulator of this class held the same data. Its result is then reused.

        This serves metrics of raw outputs, which are equal for all the methods that differ only in their calibrator.
        """
        key = digest(self.kept, self.sums, resampling)
        last, found = LAST_RESULT.get(type(self), ("", Evaluation()))
        if last != key:
            LAST_RESULT[type(self)] = key, (found := compute(resampling))
        return found

    def flush(self) -> None:  # noqa: B027  (few accumulators put anything aside)
        """Add whatever `update` has put aside. A `MetricSet` calls this before it computes, merges or moves."""

    @property
    def has_data(self) -> bool:
        """Whether there is anything to compute."""
        return bool(self.sums or self.kept)

    def add(self, name: str, shape: tuple[int, ...], cells: Tensor, values: Tensor | None = None) -> None:
        """Add the values, or 1 each, to these cells of the flattened table `name`. float64 counts exactly to 2^53."""
        if cells.is_mps:  # MPS has no float64
            cells, values = cells.cpu(), None if values is None else values.cpu()
        if name not in self.sums:
            self.sums[name] = torch.zeros(shape, dtype=torch.float64, device=cells.device)
        table = self.sums[name].view(-1)
        if len(condensed(cells)) < len(cells):
            total = table.new_full((), len(cells)) if values is None else values.sum(dtype=torch.float64)
            cells, values = cells[:1], total[None]
        table.scatter_add_(0, cells, table.new_ones(1).expand(len(cells)) if values is None else values.double())

    def add_rows(self, blocks: Tensor, count: int | None = None, /, **tables: Tensor) -> None:
        """Add each float64 tensor's rows to these blocks of the table of its name, which has `count` rows or all."""
        for name, rows in tables.items():
            if name not in self.sums:
                self.sums[name] = rows.new_zeros(count or self.layout.blocks, *rows.shape[1:])
            self.sums[name].index_add_(0, blocks, rows)

    def total(self, name: str) -> Tensor:
        """Return a table that `add` filled, on the CPU."""
        return self.sums[name].cpu()

    def keep(self, **columns: Tensor) -> None:
        """Append rows to the columns of these names. Unlike `add`, this takes memory that grows with the set."""
        for name, column in columns.items():
            self.kept[name].append(column)

    def column(self, name: str) -> Tensor:
        """Return all the rows that `keep` was given under this name, on the CPU."""
        return torch.cat([piece.cpu() for piece in self.kept[name]])

    def merge(self, other: Self) -> None:
        """Add all that another accumulator of the same class has seen."""
        for name, table in other.sums.items():
            mine = self.sums.get(name)
            self.sums[name] = table.clone() if mine is None else mine + table.to(mine.device)
        for name, pieces in other.kept.items():
            self.kept[name].extend(pieces)


class MetricFactory(Protocol):
    """Makes an accumulator when it is called, as a subclass of `Metric` does. A user's registered function is one."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that the accumulator computes."""

    def __call__(self, layout: Layout, /) -> Metric: ...


MetricType = type[Metric] | MetricFactory


@dataclass(frozen=True)
class MetricInfo:
    """How a metric is named, explained and printed."""

    name: str  # as in metrics.csv
    phrase: str  # its label, as it stands inside a sentence
    better: Literal["higher", "lower", ""] = ""
    form: Literal["percent", "decimal", "fine", "count"] = "decimal"  # with 1, 3, 4 and 0 decimals
    meaning: str = ""  # a sentence for the report's glossary
    topic: Topic = ""
    accumulator: MetricType | None = field(default=None, compare=False, repr=False)  # set if every task measures it

    @property
    def title(self) -> str:
        """The label at the start of a sentence, or as a heading."""
        return self.phrase[0].upper() + self.phrase[1:] if self.meaning and self.phrase[:2].islower() else self.phrase

    def gain(self, change: float) -> float:
        """Sign a change in the metric so that more is better."""
        return -change if self.better == "lower" else change

    def show(self, value: float) -> str:
        """Format a value, as in "4.2%"."""
        return self._digits(value) + ("%" if self.form == "percent" and math.isfinite(value) else "")

    def interval(self, estimate: Estimate) -> str:
        """Format an interval, as in "3.1 to 5.0%". The result is empty if there is none."""
        return "" if math.isnan(estimate.low) else f"{self._digits(estimate.low)} to {self.show(estimate.high)}"

    def quote(self, estimate: Estimate) -> str:
        """Format a value with its interval, as in "4.2% (3.1 to 5.0%)"."""
        interval = self.interval(estimate)
        return self.show(estimate.value) + (f" ({interval})" if interval else "")

    def change(self, difference: Estimate) -> str:
        """Format the size of a difference whose interval excludes 0, with enough digits to show that it does."""
        near, far = sorted((abs(difference.low), abs(difference.high)))
        finer = next((extra for extra in range(4) if float(self._digits(near, extra).replace(",", ""))), 4)
        size, low, high = (self._digits(number, finer) for number in (abs(difference.value), near, far))
        return f"{size}{' points' if self.form == 'percent' else ''} ({low} to {high})"

    def _digits(self, value: float, finer: int = 0) -> str:
        if math.isnan(value):
            return UNDEFINED
        scale, decimals = {"percent": (100, 1), "decimal": (1, 3), "fine": (1, 4), "count": (1, 0)}[self.form]
        return f"{value * scale:z,.{decimals + finer}f}".replace("-", "−").replace("inf", "∞")
