"""Cross-fitting: whatever is fitted on held-out images is also fitted without each fold of them, to judge that fold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from surefoot.core.allocator import release_memory_if_grown
from surefoot.core.predictions import FOLDS

Fold = int | None  # the fold that a fit has not seen; None stands for the full fit, which is the one deployed
Fitted = TypeVar("Fitted", covariant=True)
Other = TypeVar("Other")


class HasFolds(Protocol):
    def without(self, fold: int) -> Self: ...


Data = TypeVar("Data", bound=HasFolds)


@dataclass(frozen=True)
class CrossFitted(Generic[Fitted]):
    """One thing for each fold, made without that fold, and one made from them all."""

    folds: tuple[Fitted, ...]
    full: Fitted

    @staticmethod
    def same(value: Other) -> "CrossFitted[Other]":
        """For something that owes nothing to the held-out images."""
        return CrossFitted((value,) * FOLDS, value)

    @staticmethod
    def of(values: Iterable[Other]) -> "CrossFitted[Other]":
        """From values in the order of iteration: the folds', and then the full fit."""
        *folds, full = values
        return CrossFitted(tuple(folds), full)

    def __getitem__(self, fold: Fold) -> Fitted:
        return self.full if fold is None else self.folds[fold]

    def __iter__(self) -> Iterator[Fitted]:
        return iter((*self.folds, self.full))

    def map(self, change: Callable[[Fitted], Other]) -> "CrossFitted[Other]":
        return CrossFitted.of(change(each) for each in self)


def cross_fit(
    fit: Callable[[Data, Fold], Other],
    held_out: Data,
    fit_like_folds: Callable[[Data, Sequence[Other]], Other | None] | None = None,
) -> CrossFitted[Other]:
    """Fit once without each fold, and then on everything. Calibrators, scores, thresholds and dropout rates all do so.

    Args:
        fit: From the data that it may see, and the fold that is left out of it, to the fitted thing.
        held_out: All the data.
        fit_like_folds: Makes the full fit, given the folds' fits, where it must follow their choices. If it returns
            None, `fit` makes it.
    """
    folds = []
    for fold in range(FOLDS):
        folds.append(fit(held_out.without(fold), fold))
        release_memory_if_grown()  # a fit leaves its small result among the holes of its large temporaries
    full = fit_like_folds(held_out, folds) if fit_like_folds else None
    return CrossFitted(tuple(folds), fit(held_out, None) if full is None else full)
