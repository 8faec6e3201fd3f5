"""Converts the arrays that public estimators are given to predictions, and their results back to arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.arrays import (
    Void,
    as_logits,
    as_tensor,
    checked_probabilities,
    labels_for,
    log_probabilities,
    with_class_axis,
)
from surefoot.core.errors import InputError, some
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.probabilities import ProbabilityCheck, in_unit_range
from surefoot.core.seeds import reseed

_BLOCKS = 200  # groups are dealt into so many blocks, as they are in a run
_MOST_PIXEL_LOGITS = 1 << 24  # of larger masks, a uniform sample of the pixels is fitted on


@dataclass(frozen=True)
class ArrayStyle:
    """The kind of array that a user passed, so that results go back in the same kind."""

    device: torch.device | None  # None stands for NumPy
    dtype: torch.dtype  # float64 for float64 and for lists, and otherwise float32

    @classmethod
    def of(cls, values: Any) -> Self:
        if isinstance(values, Tensor):
            return cls(values.device, torch.float64 if values.dtype == torch.float64 else torch.float32)
        is_narrow = str(getattr(values, "dtype", "")) in ("float16", "float32")
        return cls(None, torch.float32 if is_narrow else torch.float64)

    def convert(self, result: Tensor) -> Any:
        """Return the result as a NumPy array, or as a tensor on the user's device."""
        result = result.to(self.device or "cpu", self.dtype if result.is_floating_point() else result.dtype)
        return result.numpy() if self.device is None else result


@dataclass(frozen=True)
class GivenOutputs:
    """A model's outputs as a user passed them, after checking."""

    values: Tensor  # (N, width, *spatial), not to be changed in place. The width is 1 for a single sigmoid output.
    checked: Tensor  # (N, classes, *spatial) logits or probabilities, which may share the user's memory
    are_probabilities: bool
    style: ArrayStyle
    names: tuple[str, ...] = ()  # of a data frame's columns

    @classmethod
    def read(cls, logits: Any, probs: Any, labels: Any = None) -> Self:
        """Check logits or probabilities, of which exactly one must be given. Labels only help to find the axes."""
        if (logits is None) == (probs is None):
            raise InputError("Give the model's outputs once: either as logits=, or as probs=.")
        given = logits if probs is None else probs
        values = with_class_axis(given, None if labels is None else as_tensor(labels, "The labels"))
        style, names = ArrayStyle.of(given), column_names(given)
        if probs is not None:
            return cls(values, checked_probabilities(values), True, style, names)
        _refuse_probabilities(values if values.is_floating_point() else values.float())
        return cls(values, as_logits(values, None, are_probabilities=False), False, style, names)

    @cached_property
    def logits(self) -> Tensor:
        """The outputs as (N, classes, *spatial) float32 logits."""
        return log_probabilities(self.checked) if self.are_probabilities else self.checked

    def probabilities(self) -> Tensor:
        """Return (N, classes, *spatial) probabilities on the CPU. Given ones keep their type, and are not copied."""
        if self.are_probabilities and self.checked.numel() and in_unit_range(self.checked, slack=0):
            return self.checked.cpu()
        return self.exact_probabilities()

    def exact_probabilities(self) -> Tensor:
        """Return (N, classes, *spatial) float64 probabilities on the CPU. Given ones keep their exact values."""
        values = self.values.cpu().double()
        if values.shape[1] == 1:
            values = torch.cat([1 - values if self.are_probabilities else torch.zeros_like(values), values], 1)
        return values.clamp(0, 1) if self.are_probabilities else values.softmax(1)

    def check_columns(self, fitted_width: int, fitted_names: tuple[str, ...]) -> None:
        """Raise an InputError unless the outputs have the columns that an estimator was fitted on, in their order."""
        check_order(self.names, fitted_names)
        if (width := self.values.shape[1]) != fitted_width:
            mend = " One row is written as [[...]], and one sigmoid map as (N, 1, height, width)."
            raise InputError(f"These outputs have {width} columns, but it was fitted on {fitted_width}.{mend}")


def column_names(values: Any) -> tuple[str, ...]:
    """Return the names of a data frame's columns. Any other array has none."""
    return tuple(map(str, getattr(values, "columns", ())))


def check_order(names: tuple[str, ...], fitted_names: tuple[str, ...]) -> None:
    """Refuse a data frame that has the columns which an estimator was fitted on, but in another order."""
    if names != fitted_names and sorted(names) == sorted(fitted_names):
        raise InputError(f"These columns are in another order than it was fitted on, which is {some(fitted_names)}.")


def _refuse_probabilities(logits: Tensor) -> None:
    """Refuse logits that are evidently probabilities. A single row can be, unless it holds only 0 and 1."""
    check, is_lone_row = ProbabilityCheck(), len(logits) == 1 and bool(logits.frac().any())
    if check.update(logits.movedim(1, -1), alone=is_lone_row):
        raise check.error("Pass them as probs=, or pass the model's logits.")


def number_distinct(values: Any, rows: int, what: str) -> Tensor:
    """Number the distinct values, which may be names, from 0. There must be one value for each row."""
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(f"There are {rows:,} rows, so {what} should have the shape [{rows}], not {list(array.shape)}.")
    return torch.from_numpy(
        np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)[1]
    ).flatten()


def shuffled_groups(groups: Any, rows: int) -> Tensor:
    """Number each row's group from 0, in a fixed random order, so that sorted data is split evenly.

    Without `groups`, each row is a group of its own.
    """
    numbers = torch.arange(rows) if groups is None else number_distinct(groups, rows, "groups")
    return torch.from_numpy(np.random.default_rng(0).permutation(int(numbers.max()) + 1))[numbers]


def read_labels(labels: Any, logits: Tensor, void: Void) -> Tensor:
    """Return one class number for each row or pixel of the logits, with -1 for void pixels."""
    if labels is None:
        raise InputError("fit needs labels=: the true class number of each row.")
    numbers = labels_for(as_tensor(labels, "The labels (class numbers, not names)"), logits, void)
    if not (numbers >= 0).any():
        raise InputError("There is nothing labelled to fit on.")
    return numbers


def labelled_rows(output: Predictions, labels: Tensor, groups: Any) -> LabelledPredictions:
    """Join predictions to checked labels. Each labelled pixel of a mask becomes a row."""
    device, columns = output.logits.device, dict[str, Any](output.columns)
    blocks = (shuffled_groups(groups, len(labels)) % _BLOCKS).to(device)
    if labels.dim() > 1:
        places = (labels.flatten() >= 0).nonzero()[:, 0]
        if (share := _MOST_PIXEL_LOGITS / output.logits.shape[1] / len(places)) < 1:
            places = places[(torch.rand(len(places), generator=torch.Generator().manual_seed(0)) < share).to(device)]
        image, pixel = places // labels[0].numel(), places % labels[0].numel()
        columns = {name: each.flatten(1 - labels.dim()).movedim(-1, 1)[image, pixel] for name, each in columns.items()}
        labels, blocks = labels.flatten()[places], blocks[image]
    seeds = reseed(torch.arange(len(labels), device=device), "rows")
    return LabelledPredictions(**columns, labels=labels, blocks=blocks, seeds=seeds)
