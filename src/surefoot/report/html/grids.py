"""The tables of a report."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from surefoot.core.metric import UNDEFINED, Estimate, MetricInfo
from surefoot.engine.findings import CLEAN, Condition
from surefoot.report.comparisons import change
from surefoot.report.glossary import GLOSSARY, NUMBER, in_order, metric
from surefoot.report.html.charts import Axis
from surefoot.report.html.entries import ListedMethod

_LARGEST_MATRIX = 20  # classes
MOST_ROWS = 12
# At one threshold a method wins any of these by accepting all or nothing.
_TRADED = ("ct", "cf", "ut", "rar", "rer", "flagged_right", "flagged_wrong", "flagged_ood")


@dataclass(frozen=True)
class Column:
    """One metric of every listed method."""

    metric: MetricInfo
    estimates: tuple[Estimate, ...]  # one for each entry

    def is_best(self, estimate: Estimate) -> bool:
        """Whether to mark a figure as the best. Figures that print alike are marked alike, and if all do, none is."""
        values = [other.value for other in self.estimates if other.defined]
        if not self.metric.better or self.metric.name in _TRADED or len(set(map(self.metric.show, values))) < 2:
            return False
        return self.metric.show(estimate.value) == self.metric.show(max(values, key=self.metric.gain))


def columns(entries: Sequence[ListedMethod], names: Iterable[str], condition: Condition = CLEAN) -> list[Column]:
    """Give a column for each of these metrics that at least one of the methods has."""
    made = (Column(metric(name), tuple(e.estimate(name, condition) for e in entries)) for name in dict.fromkeys(names))
    return [column for column in made if any(estimate.defined for estimate in column.estimates)]


def measured(entries: Sequence[ListedMethod], condition: Condition = CLEAN) -> list[str]:
    """Name every metric that any of the methods has."""
    return in_order({name for entry in entries for name in entry.evaluation(condition).metrics})


@dataclass(frozen=True)
class Forest:
    """A forest plot of each method's paired difference from its baseline."""

    metric: MetricInfo
    changes: tuple[Estimate, ...]
    axis: Axis


def forest(entries: Sequence[ListedMethod], name: str) -> Forest | None:
    changes = tuple(change(entry.findings, name, entry.method.name) for entry in entries)
    ends = [end for found in changes for end in (found.low, found.high) if math.isfinite(end)]
    return Forest(metric(name), changes, Axis("", min(0, *ends), max(0, *ends), ())) if any(ends) else None


@dataclass(frozen=True)
class ConfusionGrid:
    """A confusion matrix, as the page shows it."""

    classes: tuple[str, ...]
    counts: Counter[tuple[int, int]]  # by (true class, predicted class)
    support: Counter[int]

    @property
    def matrix_classes(self) -> list[int]:
        """The classes that occur, or none if a matrix of them would be too large to read."""
        present = sorted({index for pair in self.counts for index in pair})
        return present if len(present) <= _LARGEST_MATRIX else []

    @property
    def has_long_names(self) -> bool:
        return any(len(self.classes[index]) > 5 for index in self.matrix_classes)

    @property
    def commonest(self) -> list[tuple[int, int]]:
        return [pair for pair, _ in self.counts.most_common() if pair[0] != pair[1]][:10]

    def share(self, truth: int, predicted: int) -> float:
        return self.counts[truth, predicted] / max(1, self.support[truth])


def confusion(entry: ListedMethod) -> ConfusionGrid | None:
    if (cells := entry.detail("confusion")) is None:
        return None
    found = ConfusionGrid(entry.findings.classes, Counter(), Counter())
    for truth, predicted, count in cells.long().tolist():
        found.counts[truth, predicted] = count
        found.support[truth] += count
    return found if found.matrix_classes or found.commonest else None


def heading(column: str) -> str:
    """Give the heading of a column of a task's own table."""
    words = (column[:1].upper() + column[1:]).replace("_", " ").replace("Iou", "IoU")
    return GLOSSARY[column].title if column in GLOSSARY else words


def cell(value: str | float | None) -> str:
    """Format one cell of a task's own table."""
    if isinstance(value, float):
        return NUMBER.show(value)
    return UNDEFINED if value is None else value if isinstance(value, str) else f"{value:,}"
