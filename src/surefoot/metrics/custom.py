"""Turns a function that a user registered into an accumulator, with a confidence interval."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.arrays import as_tensor
from surefoot.core.errors import InputError, is_out_of_memory
from surefoot.core.foreign_errors import summarise
from surefoot.core.metric import Estimate, Evaluation, Layout, Metric, Outcomes, Resampling, condensed
from surefoot.core.process import ignoring_warnings
from surefoot.core.seeds import reseed
from surefoot.metrics.intervals import in_unit_range, percentile, proportion
from surefoot.metrics.registry import METRICS
from surefoot.metrics.small_samples import Margin, effective_sample_size, zero_count_bound

# The field of `Outcomes` from which each parameter of a user's function is taken.
PARAMETERS = {
    "probs": "logits",
    "logits": "logits",
    "labels": "truth",
    "predicted": "predicted",
    "confidence": "confidence",
    "correct": "correct",
}

_PROBE_ROWS = 61  # the function is first tried on this many rows; a prime is unlikely to be the number of classes
_MOST_PIXELS = 1 << 17  # in the sample that a function of the whole set is given
_MOST_VALUES = 1 << 21  # rows × classes, in that sample and in any set that is bootstrapped
_DRAWS = 100  # each costs one call of a function of the whole set
_VOID_KEY = torch.iinfo(torch.int64).max
# A function of the whole set may well raise these on a few rows, for example if they are all of one class.
_DEPENDS_ON_THE_ROWS = (ValueError, ArithmeticError, LookupError, RuntimeError)

Columns = Mapping[str, Tensor]  # by the names of the fields of `Outcomes`


@dataclass(frozen=True, eq=False)
class UserMetric:
    """A registered function. Calling this with a layout makes its accumulator, as calling a `Metric` class does."""

    name: str
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    interval: bool

    @property
    def metrics(self) -> tuple[str, ...]:
        return (self.name,)

    def __call__(self, layout: Layout, /) -> Metric:
        return _UserAccumulator(layout, self)

    def apply(self, columns: Columns) -> Tensor:
        """Call the function on copies of these rows. The result is a single number, or has a value for each row."""
        arguments = {
            name: columns["logits"].softmax(1).contiguous()
            if name == "probs"
            else columns[PARAMETERS[name]].clone(memory_format=torch.contiguous_format)
            for name in self.parameters
        }
        try:
            result = self.function(**arguments)
        except Exception as error:
            if is_out_of_memory(error):  # the engine then tries a smaller batch
                raise
            raise InputError(f"Your metric '{self.name}' failed ({summarise(error)}).") from error
        rows = len(next(iter(columns.values())))
        values = as_tensor(result, f"What your metric '{self.name}' returns")
        if values.shape in ((rows,), (rows, 1)):
            return values.flatten()
        if values.numel() != 1:
            raise InputError(
                f"Your metric '{self.name}' returned the shape {list(values.shape)} for {rows} rows. "
                "Return one value for each row, or a single number."
            )
        return values.reshape(())


class _UserAccumulator(Metric):
    """Sums the values of a function of each row, or keeps the rows for a function of the whole set."""

    def __init__(self, layout: Layout, user_metric: UserMetric) -> None:
        super().__init__(layout)
        self.metrics = user_metric.metrics
        self._user_metric: UserMetric | None = user_metric
        self._is_per_row: bool | None = None  # unknown until the first rows come
        self._is_sampled = False  # of pixels, only those with the lowest random keys are kept
        self._highest_key: Tensor | None = None  # in the sample, once it is full

    def __getstate__(self) -> dict[str, Any]:
        """Leave the function out, since it may be a lambda. A copy finds it in the registry."""
        return vars(self) | {"_user_metric": None, "_highest_key": None}

    @property
    def user_metric(self) -> UserMetric:
        found = self._user_metric or METRICS[self.metrics[0]].accumulator
        assert isinstance(found, UserMetric)
        return found

    def update(self, outcomes: Outcomes) -> None:
        user = self.user_metric
        if lacking := [name for name in user.parameters if getattr(outcomes, PARAMETERS[name]) is None]:
            warnings.warn(
                f"Your metric '{user.name}' is left out: it needs {' and '.join(lacking)}, which these outputs do not "
                "have. Let it take confidence, correct or predicted instead.",
                stacklevel=1,
            )
            return
        if not len(outcomes.correct):
            return
        columns = {PARAMETERS[name]: getattr(outcomes, PARAMETERS[name]) for name in user.parameters}
        if self._is_per_row is None:
            self._is_per_row = self._returns_rows(columns)
        if self._is_per_row:
            self._add_values(user.apply(columns), outcomes)
        else:
            self._keep_rows(columns, outcomes)

    def _returns_rows(self, columns: Columns) -> bool:
        """Find out which form the function has, by trying it on the first rows, repeated if they are too few."""
        probe = {}
        for name, column in columns.items():
            first = column[:_PROBE_ROWS].cpu()
            probe[name] = first[torch.arange(_PROBE_ROWS) % len(first)]
        try:
            with ignoring_warnings():
                return self.user_metric.apply(probe).dim() == 1
        except InputError as error:
            if isinstance(error.__cause__, _DEPENDS_ON_THE_ROWS):
                return False  # if it fails on the whole set too, `compute` raises that error
            raise

    def _add_values(self, values: Tensor, outcomes: Outcomes) -> None:
        if len(outcomes.correct) == 1:  # a function that squeezes its result gives a single number for one row
            values = values.reshape(1)
        if values.dim() == 0:
            raise self._inconsistent()
        values = values.to(outcomes.blocks.device, torch.float32 if outcomes.blocks.is_mps else torch.float64)
        if outcomes.weights is not None:
            values = values.where(outcomes.weights > 0, 0)
        sums = {
            "count": outcomes.weights,
            "sum": values,
            "not 0 or 1": (values != 0) & (values != 1),
            "not in [0, 1]": (values < 0) | (values > 1),
        }
        for name, added in sums.items():
            self.add(name, (self.layout.blocks,), outcomes.blocks, added)

    def _keep_rows(self, columns: Columns, outcomes: Outcomes) -> None:
        positions, count = outcomes.positions.to(outcomes.blocks.device), len(outcomes.correct)
        self._is_sampled |= len(condensed(outcomes.positions)) < count  # these are the pixels of one image
        keys = reseed(torch.arange(count, device=positions.device) + (positions << 32), "metric")
        if outcomes.weights is not None:
            keys = keys.masked_fill(outcomes.weights == 0, _VOID_KEY)
        rows = {**columns, "key": keys, "block": outcomes.blocks}
        if self._highest_key is not None and self._highest_key.is_cpu and keys.is_cpu:  # a GPU would synchronise
            rows = _taken(rows, (keys <= self._highest_key).nonzero()[:, 0])
        self.keep(**{name: column.clone() for name, column in rows.items()})  # the caller may reuse its tensors
        if self._is_sampled and sum(map(len, self.kept["key"])) > 2 * self._sample_size:
            self._prune()

    @property
    def _sample_size(self) -> int:
        return min(_MOST_PIXELS, _MOST_VALUES // self._width)

    @property
    def _width(self) -> int:
        return self.layout.classes if "logits" in self.kept else 1

    def _prune(self) -> None:
        device = self.kept["key"][-1].device
        rows = {name: torch.cat([piece.to(device) for piece in pieces]) for name, pieces in self.kept.items()}
        if len(rows["key"]) > self._sample_size:
            rows = _taken(rows, rows["key"].topk(self._sample_size, largest=False, sorted=False).indices)
            self._highest_key = rows["key"].max()
            self.kept.update({name: [column] for name, column in rows.items()})

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._is_sampled |= other._is_sampled
        if self._is_sampled:
            self._prune()

    def compute(self, resampling: Resampling) -> Evaluation:
        if not self.user_metric.interval:
            resampling = replace(resampling, weights=resampling.weights[:1])
        if self.sums and self.kept:
            raise self._inconsistent()
        return Evaluation({self.metrics[0]: self._mean(resampling) if self.sums else self._of_whole_set(resampling)})

    def _mean(self, resampling: Resampling) -> Estimate:
        sums, counts = self.total("sum"), self.total("count")
        values = (resampling.weights @ sums) / (resampling.weights @ counts)
        sample_size = effective_sample_size(counts, resampling)
        if self.total("not in [0, 1]").any():  # an unobserved value is taken to lie as far from the mean as 0 does
            margin = (zero_count_bound(sample_size) * values[0].abs()).item()
            return percentile(values, resampling, Margin(margin, margin))
        estimate = in_unit_range(values, resampling, sample_size)
        if self.total("not 0 or 1").any() or estimate.draws is None:
            return estimate
        _, low, high = proportion(sums, counts, resampling).tolist()
        return replace(estimate, low=low, high=high)

    def _of_whole_set(self, resampling: Resampling) -> Estimate:
        if self._is_sampled:
            self._prune()
        rows = {name: self.column(name) for name in self.kept}
        if (is_void := rows.pop("key") == _VOID_KEY).all():
            return Estimate(math.nan)
        if is_void.any():
            rows = _taken(rows, (~is_void).nonzero()[:, 0])
        blocks = rows.pop("block")
        if (value := self.user_metric.apply(rows)).dim() and len(blocks) > 1:
            raise self._inconsistent()
        draws = _DRAWS if len(blocks) * self._width <= _MOST_VALUES else 0
        resampling = replace(resampling, weights=resampling.weights[: 1 + draws])
        with ignoring_warnings():
            drawn = [self._drawn(rows, weights.long()[blocks]) for weights in resampling.weights[1:]]
        values = torch.tensor([float(value), *drawn], dtype=torch.float64)
        if not ((values < 0) | (values > 1)).any():
            counts = blocks.bincount(minlength=self.layout.blocks).double()
            return in_unit_range(values, resampling, effective_sample_size(counts, resampling))
        return percentile(values, resampling)

    def _drawn(self, rows: Columns, repeats: Tensor) -> float:
        """Compute the metric on one bootstrap draw, or return NaN if it is undefined there."""
        try:
            return float(self.user_metric.apply(_taken(rows, torch.repeat_interleave(repeats))))
        except InputError:
            return math.nan

    def _inconsistent(self) -> InputError:
        return InputError(
            f"Your metric '{self.metrics[0]}' returned a value for each row of some batches, but not of others. "
            "Always return one value for each row, or always a single number."
        )


def _taken(columns: Columns, places: Tensor) -> dict[str, Tensor]:
    return {name: column.index_select(0, places) for name, column in columns.items()}
