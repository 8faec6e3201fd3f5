"""Metrics and a temperature for a user's own validation loop."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch

from surefoot.calibration.temperature import best_temperature
from surefoot.core.arrays import (
    as_logits,
    check_foreground_marks,
    check_not_probabilities,
    foreground_marks,
    with_class_axis,
)
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.images import Batch
from surefoot.core.metric import Estimate, Layout, Metric
from surefoot.core.predictions import Predictions
from surefoot.core.probabilities import ProbabilityCheck
from surefoot.core.task import Task
from surefoot.data.saved.frames import read_frame
from surefoot.data.splits import MOST_BLOCKS
from surefoot.data.tables.files import is_frame
from surefoot.metrics.abstention import Terms, counts_at
from surefoot.metrics.intervals import DRAWS, resample
from surefoot.metrics.metric_set import MetricSet
from surefoot.metrics.ranking import Ranking
from surefoot.tasks.in_memory import as_labels, given_labels, labelled_rows, task_for

_PASS_AS_PROBS = "Pass them as probs=, as in update(probs=p, labels=y)."


class Scorer:
    """Streaming metrics. How the data is cut into batches never changes them.

    `metrics` names those wanted, to save the work of the others. Undefined ones are NaN.
    In masks, `void` marks unlabelled pixels (255 unless stated; `()` for none), and `background` is the class that the
    foreground metrics leave out.
    """

    def __init__(
        self,
        bins: int = 15,
        metrics: str | Sequence[str] | None = None,
        *,
        void: int | Sequence[int] | None = None,
        background: int | None = 0,
    ) -> None:
        if bins < 1:
            raise InputError(f"The number of bins must be at least 1, not {bins}.")
        metrics = [metrics] if isinstance(metrics, str) else metrics
        self.bins, self.metrics = bins, None if metrics is None else tuple(metrics)
        self.void, self.background = void, background
        self.reset()

    def reset(self) -> None:
        self._task: Task | None = None
        self._metric_set: MetricSet | None = None
        self._images = 0
        self._classes: tuple[str, ...] | None = None  # as the columns of data frames named them
        self._check = ProbabilityCheck()
        self._marks: set[int] = set()
        self._filled = 0  # blocks are filled in turn, from the first; a merge adds block to block

    @torch.inference_mode()
    def update(self, logits: Any = None, labels: Any = None, *, probs: Any = None) -> None:
        """Give either `logits` or `probs`: (N, classes, *spatial). One sigmoid output needs no class axis.

        Either may be a data frame, whose columns are matched by name from batch to batch. `labels` may then be names.
        """
        if (logits is None) == (probs is None) or labels is None:
            raise InputError("Give labels= and either logits= or probs=.")
        if is_frame(frame := probs if logits is None else logits):
            given, labels, self._classes = read_frame(frame, labels, self._classes)
            logits, probs = (None, given) if logits is None else (given, None)
        labels = given_labels(labels, probs if logits is None else logits)
        if logits is not None:
            logits = with_class_axis(logits, labels)
            if (check := self._check).update(logits.movedim(1, -1)):
                self._check = ProbabilityCheck()  # a refused batch counts for nothing
                raise check.error(_PASS_AS_PROBS)
        values = as_logits(probs if logits is None else logits, labels, are_probabilities=logits is None)
        task, metric_set = self._prepared(task_for(values, self.background))
        positions = torch.arange(self._images, self._images + len(values), device=values.device)
        blocks = (positions + (self._filled - self._images)) % MOST_BLOCKS
        batch = Batch(None, as_labels(labels, values, self.void), positions, blocks, positions)
        if len(batch):
            metric_set.update(task.outcomes(Predictions(values), batch))
        if 1 not in self._marks:
            self._marks |= foreground_marks(labels, values, self.void)
        self._images += len(batch)
        self._filled += len(batch)

    def merge(self, other: Self) -> Self:
        """Add what another Scorer has seen, such as another worker's."""
        if (other.bins, other.metrics, other.background) != (self.bins, self.metrics, self.background):
            raise InputError("Only Scorers with the same bins, metrics and background can be merged.")
        if len({self._classes, other._classes} - {None}) > 1:
            raise InputError("These Scorers saw their classes in different orders. Give both the same columns.")
        self._classes = self._classes or other._classes
        if other._task is not None and other._metric_set is not None:
            self._prepared(other._task)[1].merge(other._metric_set)
            self._images += other._images
            self._marks |= other._marks
            self._filled = max(self._filled, other._filled)
        return self

    def compute(self) -> dict[str, float]:
        return {name: estimate.value for name, estimate in self._estimates(draws=0).items()}

    def intervals(self) -> dict[str, Estimate]:
        """Each metric's `.value`, with its 95% interval from `.low` to `.high`."""
        return self._estimates(DRAWS)

    def abstention(self, threshold: float = Terms.threshold) -> dict[str, float]:
        """`ct`, `cf`, `ut`, `uf`, `rar` and `rer`, when answers below this confidence count as uncertain."""
        rankings = [metric for metric in self._seen().accumulators if isinstance(metric, Ranking)]
        if not rankings:
            raise InputError("This Scorer keeps no ranks. Add auroc to its metrics.")
        counts = counts_at(threshold, {"levels": torch.stack(rankings[0].ranked().levels)})
        return {name: value.item() for name, value in counts.items()}

    def _seen(self) -> MetricSet:
        if self._metric_set is None or not self._images:
            raise InputError("The Scorer has seen nothing. Call update first.")
        check_foreground_marks(self._marks)
        if self._check.is_evident:
            raise self._check.error(_PASS_AS_PROBS)
        return self._metric_set

    def _estimates(self, draws: int) -> dict[str, Estimate]:
        found = self._seen().compute(resample(MOST_BLOCKS, self._filled, draws=draws)).metrics
        return found if self.metrics is None else {name: found.get(name, Estimate(math.nan)) for name in self.metrics}

    def _prepared(self, task: Task) -> tuple[Task, MetricSet]:
        if self._task is None or self._metric_set is None:
            self._task = task
            self._metric_set = MetricSet(self._metric_types(task), Layout(len(task.classes), MOST_BLOCKS, self.bins))
        if task != self._task:
            earlier, now = (f"{len(each.classes)} classes of {each.profile.units}" for each in (self._task, task))
            raise InputError(f"This Scorer counts {earlier}, but these outputs are for {now}. Use another Scorer.")
        return self._task, self._metric_set

    def _metric_types(self, task: Task) -> list[type[Metric]]:
        metric_types = task.metric_types("labelled")
        known = [name for metric in metric_types for name in metric.metrics]
        if unknown := [name for name in self.metrics or () if name not in known]:
            raise unknown_name("metric", unknown[0], known)
        return [metric for metric in metric_types if self.metrics is None or set(metric.metrics) & set(self.metrics)]


def fit_temperature(logits: Any, labels: Any, *, void: int | Sequence[int] | None = None) -> float:
    """The T for which softmax(logits / T) has the lowest NLL. Fit it on validation data, not on what you report.

    Where no such T exists, it warns and returns a safe one. Of masks with over 2^24 logits, it uses a uniform
    sample of the pixels that holds about so many.
    """
    if is_frame(logits):
        logits, labels, _ = read_frame(logits, labels, None)
    labels = given_labels(labels, logits)
    logits = with_class_axis(logits, labels)
    mend = f"Pass the model's logits, or {'probs.log()' if logits.shape[1] > 1 else 'probs.logit()'}."
    check_not_probabilities(logits, ProbabilityCheck(), mend)
    values = as_logits(logits, labels, are_probabilities=False)
    values, labels = labelled_rows(values, labels, void)
    if not len(values):
        raise InputError("There are no labelled logits to fit a temperature on.")
    temperature, warning = best_temperature(values, labels)
    if warning:
        warnings.warn(warning, stacklevel=2)
    return temperature
