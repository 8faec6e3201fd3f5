"""Metrics and a temperature for a user's own validation loop."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from torch import Tensor, distributed, nn

from surefoot.calibration.temperature import best_temperature
from surefoot.core.arrays import (
    Void,
    as_log_odds,
    as_logits,
    check_foreground_marks,
    check_not_probabilities,
    foreground_marks,
    with_class_axis,
)
from surefoot.core.devices import memory_of
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.images import Batch
from surefoot.core.metric import Estimate, Layout, MetricType
from surefoot.core.probabilities import ProbabilityCheck
from surefoot.core.task import Task
from surefoot.data.saved.outputs import read_frame
from surefoot.data.splits import MOST_BLOCKS
from surefoot.data.tables.files import is_frame
from surefoot.metrics.abstention import Terms, counts_at
from surefoot.metrics.arrays import check_bins
from surefoot.metrics.intervals import resample
from surefoot.metrics.metric_set import MetricSet, needed_for
from surefoot.metrics.registry import for_every_task
from surefoot.metrics.screening import ScreeningScores
from surefoot.metrics.torchmetrics_api import TorchMetric, calling_library
from surefoot.tasks.in_memory import (
    are_multi_hot,
    as_labels,
    as_predictions,
    given_labels,
    labelled_rows,
    metric_names,
    multi_label_batch,
    region_batch,
    task_for,
)

_PASS_AS_PROBS = "Pass them as probs=, as in update(probs=p, labels=y), or make the Scorer with from_logits=False."
_SHARED_SETTINGS = ("bins", "metrics", "background", "positive", "prevalence")
_MOST_WAITING, _ENOUGH_VALUES = 256, 1 << 17  # batches, and their logits, that are counted in one step
_BYTES_FOR_EACH_WAITING = 1024  # a GPU lets far more logits wait: one for each so many bytes of its memory
_TORCHMETRICS_NAMES = {"preds": "logits", "target": "labels"}


@dataclass
class _State:
    """All that a Scorer has seen. Processes exchange this, and the members of a compute group share it."""

    bins: int
    names: tuple[str, ...] | None
    task: Task | None = None
    metric_set: MetricSet | None = None
    images: int = 0
    filled: int = 0  # images are dealt into the blocks in turn, and this many turns have been taken
    classes: tuple[str, ...] | None = None  # as the columns of data frames named them
    check: ProbabilityCheck = field(default_factory=ProbabilityCheck)
    marks: set[int] = field(default_factory=set)  # see `foreground_marks`
    only_one_hot: bool = True  # no image so far has shown that its multi-hot labels are not merely one-hot
    is_merged: bool = False  # the user has joined Scorers by hand
    # The logits and the labels of the batches that are not yet counted.
    waiting: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add_later(self, task: Task, logits: Tensor, labels: Tensor) -> None:
        """Keep a checked batch until there are enough to count quickly."""
        self._metric_set_for(task)
        enough = _ENOUGH_VALUES if logits.is_cpu else memory_of(logits.device) // _BYTES_FOR_EACH_WAITING
        size = max(logits.numel(), labels.numel())
        is_large = 2 * size > enough
        if is_large or (self.waiting and _form(*self.waiting[0]) != _form(logits, labels)):
            self.catch_up()
        if is_large:
            self.add(task, logits, labels)
            return
        self.waiting.append((logits.clone(), labels.clone()))  # the caller may fill its own tensors again
        if len(self.waiting) == _MOST_WAITING or len(self.waiting) * size >= enough:
            self.catch_up()

    def catch_up(self) -> None:
        """Count the batches that are waiting."""
        if self.task is not None and self.waiting:
            (logits, labels), self.waiting = map(torch.cat, zip(*self.waiting, strict=True)), []
            self.add(self.task, logits, labels)

    def add(self, task: Task, logits: Tensor, labels: Tensor) -> None:
        """Count a batch that has been checked."""
        metric_set = self._metric_set_for(task)
        positions = torch.arange(self.images, self.images + len(logits), device=logits.device)
        blocks = torch.arange(self.filled, self.filled + len(logits), device=logits.device).remainder_(MOST_BLOCKS)
        if len(logits):
            metric_set.move_to(logits.device)
            batch = Batch(None, labels, positions, blocks, positions)
            metric_set.update(task.outcomes(as_predictions(task, logits), batch))
        self.images += len(logits)
        self.filled += len(logits)

    def merge(self, other: Self) -> None:
        """Add another state's counts, block to block."""
        if len({self.classes, other.classes} - {None}) > 1:
            raise InputError("These Scorers saw their classes in different orders. Give both the same columns.")
        self.classes = self.classes or other.classes
        for state in (self, other):
            state.catch_up()
        if other.task is not None and other.metric_set is not None:
            self._metric_set_for(other.task).merge(other.metric_set)
            self.images += other.images
            self.marks |= other.marks
            self.only_one_hot &= other.only_one_hot
            self.filled = max(self.filled, other.filled)

    def values(self, names: Sequence[str] | None) -> dict[str, float]:
        """Compute these metrics, or all."""
        assert self.metric_set is not None
        found = self.metric_set.values(resample(MOST_BLOCKS, max(1, self.filled), draws=0), names)
        return found if names is None else {name: found.get(name, math.nan) for name in names}

    def estimates(self, names: Sequence[str] | None) -> dict[str, Estimate]:
        """Compute these metrics, or all, with their intervals."""
        assert self.metric_set is not None
        found = self.metric_set.compute(resample(MOST_BLOCKS, max(1, self.filled)), names).metrics
        return found if names is None else {name: found.get(name, Estimate(math.nan)) for name in names}

    def _metric_set_for(self, task: Task) -> MetricSet:
        if self.task is None or self.metric_set is None:
            metric_types: list[MetricType] = [*task.metric_types("labelled"), *for_every_task()]
            if self.names is not None:
                known = [name for each in metric_types for name in each.metrics]
                if unknown := [name for name in self.names if name not in known]:
                    if unknown[0] in ScreeningScores.metrics:
                        raise InputError(f"{unknown[0]} is for classifiers with two classes, or with positive=NUMBER.")
                    raise unknown_name("metric", unknown[0], known)
                metric_types = needed_for(self.names, metric_types)
            self.task = task
            self.metric_set = MetricSet(
                metric_types, Layout(len(task.classes), MOST_BLOCKS, self.bins, self.names is not None)
            )
        if task != self.task:
            earlier, now = (f"{len(each.classes)} classes of {each.profile.units}" for each in (self.task, task))
            raise InputError(f"This Scorer counts {earlier}, but these outputs are for {now}. Use another Scorer.")
        return self.metric_set


def _form(logits: Tensor, labels: Tensor) -> tuple[object, ...]:
    """Return what batches must share in order to be joined."""
    return logits.device, logits.shape[1:], labels.shape[1:]


class Scorer(TorchMetric):
    """Accumulates a classifier's or a segmenter's metrics batch by batch. The batch size never changes the result.

    Labels of 0 and 1 in the (N, labels) shape of the outputs are multi-label, and give `map`, `macro_f1` and the like.

    It also works as a torchmetrics metric: in a `MetricCollection`, and in Lightning's `self.log` and `self.log_dict`.

    Args:
        bins: The number of confidence bins of the calibration errors.
        metrics: The names of the metrics to compute, which saves the work of the others. The default is all.
        multilabel: States that the labels are multi-label. It is needed if every image has exactly one, and for a
            segmenter's overlapping regions, whose outputs and labels are both (N, regions, *spatial).
        void: The label or labels of unlabelled pixels. The default is 255, unless that is a class; `()` means none.
        background: The class that the foreground metrics of masks leave out, or None.
        positive: The number of the class that `sensitivity`, `class_auroc` and the like are about. With two classes,
            the default is 1.
        prevalence: The share of that class in use, for `ppv`, `npv`, `class_aupr` and `positive_ece`.
        from_logits: If False, the first argument of `update` holds probabilities, as torchmetrics' `preds` may.
        sync_on_compute: Whether results cover all the processes of `torch.distributed`. Every process must then ask
            for them, or the others wait. Set it to False if only one process evaluates.

    Example:
        >>> import surefoot
        >>> scorer = surefoot.Scorer(metrics=["accuracy"])
        >>> scorer.update(logits=[[2.0, -1.0], [0.5, 3.0]], labels=[0, 0])
        >>> scorer.compute()
        {'accuracy': 0.5}
    """

    def __init__(
        self,
        bins: int = 15,
        metrics: str | Sequence[str] | None = None,
        *,
        multilabel: bool = False,
        void: Void = None,
        background: int | None = 0,
        positive: int | None = None,
        prevalence: float | None = None,
        from_logits: bool = True,
        sync_on_compute: bool = True,
    ) -> None:
        super().__init__()
        check_bins(bins)
        metrics = [metrics] if isinstance(metrics, str) else metrics
        self.bins, self.metrics = bins, None if metrics is None else tuple(metrics)
        self.multilabel, self.void, self.background = multilabel, void, background
        self.positive, self.prevalence = positive, prevalence
        self.from_logits, self.sync_on_compute = from_logits, sync_on_compute
        # Lightning logs only metrics that were submodules of the model from the start.
        self._parts = nn.ModuleList(_OneMetric(self, name) for name in self.metrics or metric_names())
        self._defaults = {"_state": None, "_identity": None}
        self._make_identity()
        self.reset()

    def _make_identity(self) -> None:
        # A MetricCollection lets metrics share their state if all its tensors are equal, and it cannot look into
        # `_state`. This tensor differs between Scorers, so they share only where `compute_groups` names them.
        self._identity = torch.tensor(list(id(self).to_bytes(8)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_identity()

    def reset(self) -> None:
        """Forget all that it has seen."""
        self._state = _State(self.bins, self.metrics)
        self._update_count = 0
        self._batch_values: dict[str, Tensor] = {}

    def update(self, logits: Any = None, labels: Any = None, *, probs: Any = None) -> None:
        """Add a batch. Give either `logits` or `probs`, as a tensor, a NumPy array, a list or a data frame.

        Args:
            logits: (N, classes, *spatial). A single sigmoid output needs no class axis. The columns of data frames are
                matched by name from batch to batch.
            labels: (N, *spatial) class numbers, or class names beside a data frame. Masks may be one-hot, and may be
                larger than the outputs. A multi-label model's are (N, labels), with 1 for each label of an image.
            probs: Probabilities, in the same shapes as `logits`.
        """
        self._add(logits, labels, probs)

    def forward(self, logits: Any = None, labels: Any = None, *, probs: Any = None) -> dict[str, Tensor]:
        """Add a batch as `update` does, and also compute the metrics of that batch alone, which is slower.

        Args:
            logits: (N, classes, *spatial).
            labels: (N, *spatial) class numbers.
            probs: Probabilities, in place of `logits`.

        Returns:
            A tensor with no axes for each metric.
        """
        batch = _State(self.bins, self.metrics)
        batch.add(*self._add(logits, labels, probs))
        self._batch_values = {name: self._as_tensor(value) for name, value in batch.values(self.metrics).items()}
        return dict(self._batch_values)

    @torch.inference_mode()
    def _add(self, logits: Any, labels: Any, probs: Any) -> tuple[Task, Tensor, Tensor]:
        """Check and count a batch, and return its task, logits and class numbers."""
        if (logits is None) == (probs is None) or labels is None:
            raise InputError("Give labels= and either logits= or probs=.")
        state, are_logits = self._state, probs is None and self.from_logits
        outputs = probs if logits is None else logits
        is_multi_label = self.multilabel or are_multi_hot(labels, outputs, state.task)
        batch = (self._read_labels if is_multi_label else self._read_classes)(outputs, labels, are_logits)
        state.add_later(*batch)
        self._update_count += 1
        return batch

    def _read_classes(self, outputs: Any, labels: Any, are_logits: bool) -> tuple[Task, Tensor, Tensor]:
        """Check a batch in which each image or pixel has one class."""
        state = self._state
        if is_frame(outputs):
            outputs, labels, state.classes = read_frame(outputs, labels, state.classes)
        labels = given_labels(labels, outputs)
        if are_logits:
            outputs = with_class_axis(outputs, labels)
            self._check_are_logits(outputs.movedim(1, -1))
        values = as_logits(outputs, labels, are_probabilities=not are_logits)
        task = task_for(values, self.background, self.positive, self.prevalence)
        numbers = as_labels(labels, values, self.void)
        state.only_one_hot = False
        if 1 not in state.marks:
            state.marks |= foreground_marks(labels, values, self.void)
        return task, values, numbers

    def _read_labels(self, outputs: Any, labels: Any, are_logits: bool) -> tuple[Task, Tensor, Tensor]:
        """Check a multi-label batch."""
        if self.positive is not None or self.prevalence is not None:
            raise InputError("positive and prevalence are about one class, and these labels are multi-label.")
        state = self._state
        if getattr(outputs, "ndim", 0) > 2:
            task, values, present = region_batch(outputs, labels, self.void)
        else:
            task, values, present, state.classes = multi_label_batch(outputs, labels, state.classes)
        if are_logits:
            self._check_are_logits(values.reshape(-1, 1))
        log_odds = as_log_odds(values, are_probabilities=not are_logits)
        state.only_one_hot = state.only_one_hot and not self.multilabel and bool((present.count_nonzero(1) == 1).all())
        return task, log_odds, present

    def _check_are_logits(self, values: Tensor) -> None:
        if (check := self._state.check).update(values):
            self._state.check = ProbabilityCheck()  # a refused batch counts for nothing
            raise check.error(_PASS_AS_PROBS)

    def merge(self, other: Self) -> Self:
        """Add what another Scorer has seen, such as another worker's.

        Until it is reset, a Scorer that was merged by hand does not also gather those of other processes.

        Args:
            other: A Scorer with the same `bins`, `metrics`, `background`, `positive` and `prevalence`.

        Returns:
            This Scorer.
        """
        if any(vars(other)[name] != vars(self)[name] for name in _SHARED_SETTINGS):
            raise InputError(f"Only Scorers with the same {', '.join(_SHARED_SETTINGS)} can be merged.")
        self._state.merge(other._state)
        self._state.is_merged = True
        self._update_count += other._update_count
        return self

    def compute(self) -> dict[str, float]:
        """Compute the metrics of all that it has seen.

        Returns:
            A dict of floats by the metrics' names, with NaN for those that are undefined. A `MetricCollection` gets
            tensors in place of floats. Lightning's `self.log` gets one tensor, so `metrics` must name just one.
        """
        library = calling_library()
        if library == "lightning":
            return cast(Any, self._only_part().compute())
        values: dict[str, Any] = self._seen().values(self.metrics)
        if library:
            values = {name: self._as_tensor(value) for name, value in values.items()}
        return values

    def intervals(self) -> dict[str, Estimate]:
        """Compute the metrics with their 95% confidence intervals.

        Returns:
            An estimate for each metric's name, with the attributes `value`, `low` and `high`.
        """
        return self._seen().estimates(self.metrics)

    def abstention(self, threshold: float = Terms.threshold) -> dict[str, float]:
        """Count what remains if the model answers only when it is confident enough.

        Args:
            threshold: The confidence from which an answer counts as certain.

        Returns:
            `ct`, `cf`, `ut` and `uf`, which count the certain and uncertain answers that are true and false; and the
            remaining accuracy and error rates, `rar` and `rer`.
        """
        metric_set = self._seen().metric_set
        if metric_set is None or metric_set.ranking is None:
            raise InputError("This Scorer keeps no ranks. Add auroc to its metrics.")
        counts = counts_at(threshold, {"levels": torch.stack(metric_set.ranking.levels()).cpu()})
        return {name: value.item() for name, value in counts.items()}

    def __getitem__(self, name: str) -> "_OneMetric":
        """Return one metric, for Lightning's `self.log("val_ece", self.scorer["ece"])`."""
        parts = {part.name: part for part in self._parts if isinstance(part, _OneMetric)}
        if name not in parts:
            raise unknown_name("metric of this Scorer", str(name), parts)
        return parts[name]

    def items(self) -> Iterator[tuple[str, "_OneMetric"]]:
        """Yield each metric's name with `self[name]`, which is what Lightning's `self.log_dict(self.scorer)` reads."""
        if (metric_set := self._state.metric_set) is None:
            raise InputError("The Scorer has seen nothing. Call update before logging it.")
        for name in self.metrics or metric_set.names:
            yield name, self[name]

    def __repr__(self) -> str:
        return f"Scorer(bins={self.bins}, metrics={self.metrics and list(self.metrics)})"

    def _seen(self) -> _State:
        """Return the checked state of this Scorer, joined with those of the other processes if there are any."""
        self._state.catch_up()
        states = [self._state]
        if self.sync_on_compute and not self._state.is_merged and _processes() > 1:
            if self._state.metric_set is not None:
                self._state.metric_set.move_to(torch.device("cpu"))
            states *= _processes()
            distributed.all_gather_object(states, self._state)
        whole = states[0]
        if len(states) > 1:
            whole = _State(self.bins, self.metrics)
            for state in states:
                whole.merge(state)
        # The checks follow the exchange, so that all processes raise alike and none is left waiting.
        if not whole.images:
            raise InputError("The Scorer has seen nothing. Call update first.")
        check_foreground_marks(whole.marks)
        if whole.only_one_hot:
            raise InputError(
                "Every image has exactly one label, so these labels may be one-hot. If the classes exclude each other, "
                "pass labels.argmax(1). If the model is multi-label, make the Scorer with multilabel=True."
            )
        for state in states:
            if state.check.is_evident:
                raise state.check.error(_PASS_AS_PROBS)
        return whole

    def _only_part(self) -> "_OneMetric":
        if self.metrics is None or len(self.metrics) != 1:
            raise InputError(
                "Lightning logs one number for each metric, and this Scorer has several. Use self.log_dict(scorer) or "
                "self.log(name, scorer['ece']). In a MetricCollection, give each Scorer one: Scorer(metrics='ece')."
            )
        return self[self.metrics[0]]

    @property
    def _forward_cache(self) -> Tensor | None:
        """The value of the last call to `forward`, which Lightning logs for a step."""
        return self._only_part()._forward_cache if calling_library() == "lightning" else None

    def _filter_kwargs(self, **arguments: Any) -> dict[str, Any]:
        """Pick the keyword arguments of a MetricCollection that are meant for this metric."""
        renamed = {_TORCHMETRICS_NAMES.get(name, name): value for name, value in arguments.items()}
        return {name: value for name, value in renamed.items() if name in ("logits", "labels", "probs")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._state.catch_up()
        if self._state.metric_set is not None and self.device.type == "cpu":  # this frees the GPU's memory
            self._state.metric_set.move_to(self.device)
        return self


class _OneMetric(TorchMetric):
    """One of a Scorer's metrics, in the form that Lightning logs. The Scorer holds all the state."""

    scorer: Scorer

    def __init__(self, scorer: Scorer, name: str) -> None:
        super().__init__()
        self.name = name
        vars(self)["scorer"] = scorer  # a plain assignment would make the Scorer a submodule of its own submodule

    def compute(self) -> Tensor:
        return self._as_tensor(self.scorer._seen().values([self.name])[self.name])

    def reset(self) -> None:
        self.scorer.reset()

    @property
    def _forward_cache(self) -> Tensor | None:
        return self.scorer._batch_values.get(self.name)

    def _as_tensor(self, value: float) -> Tensor:
        return self.scorer._as_tensor(value)


def _processes() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def fit_temperature(logits: Any, labels: Any, *, void: Void = None) -> float:
    """Find the temperature T for which softmax(logits / T) has the lowest NLL (Guo et al. 2017).

    Fit it on validation data, not on the data that you report. If no such T exists, as when every answer is right, it
    warns and returns a safe one. Of masks with over 2^24 logits, it uses a uniform sample of about that size.

    Args:
        logits: (N, classes, *spatial), as a tensor, a NumPy array, a list or a data frame.
        labels: (N, *spatial) class numbers, or class names beside a data frame.
        void: The label or labels of unlabelled pixels. The default is 255, unless that is a class.

    Returns:
        The temperature. It is above 1 if the model is overconfident.

    Example:
        >>> import surefoot
        >>> round(surefoot.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]), 2)
        3.64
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
