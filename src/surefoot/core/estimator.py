"""The contract of everything that is fitted on held-out predictions: calibrators, scores and a guard's thresholds."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.predictions import LabelledPredictions, Predictions

# What an estimator may ask for beside the logits and the labels. The engine supplies it where the model allows.
# - "members": the logits of each pass of each network, in `member_logits`.
# - "features": what the last layer is given, in `features`; also `downsampled` and `channel_stds`.
# - "training features": all that `familiar_features` needs.
# - "shifted copies": further rows of the same images under random shifts, told apart by `shift_family`.
Need = Literal["members", "features", "training features", "shifted copies"]


class Inapplicable(Exception):
    """An estimator cannot serve these predictions. The message completes "The method cannot be used: ..."."""


class Estimator(ABC):
    """A step that is fitted on held-out predictions, and then changes new ones.

    The constructor takes the hyperparameters, as plain JSON values, and keeps each under its own name. All that fitting
    finds is in `tensors`, so that a fitted estimator can be cached and stored in a guard without pickling it. A fitted
    estimator in a pipeline is called a stage.
    """

    name: str  # as it is written in a method's name, and in a stored guard
    needs: ClassVar[frozenset[Need]] = frozenset()
    keeps_features: ClassVar[bool] = False  # those of single images are among its tensors
    is_slow: ClassVar[bool] = False  # the score and novelty that it sets are worth keeping between passes over a set

    tensors: Mapping[str, Tensor] = {}
    summary = ""  # what was fitted, in a few words
    warning = ""

    @abstractmethod
    def fitted_to(self, held_out: LabelledPredictions) -> "Estimator":
        """A fitted estimator, as a rule made by `with_state`. It may raise Inapplicable."""

    @abstractmethod
    def apply(self, output: Predictions) -> Predictions:
        """Change the predictions, in plain torch operations so that it exports. The tensors are on their device."""

    def check(self, held_out: LabelledPredictions) -> None:  # noqa: B027
        """Raise Inapplicable before shifted copies are made of these rows' images, if they would be of no use."""

    def fitted_without(self, held_out: LabelledPredictions, families: Sequence[int]) -> list["Estimator"]:
        """A fit on all the rows, and then one without each of these families of shift."""
        kept = (held_out.select(torch.as_tensor(held_out.shift_family != family)) for family in families)
        return [self.fitted_to(rows) for rows in (held_out, *kept)]

    def fitted_like(self, held_out: LabelledPredictions, by_fold: Sequence["Estimator"]) -> "Estimator | None":
        """The fit on all the rows, if it must follow a choice that the fits without each fold made."""
        return None

    @property
    def familiar_novelty(self) -> Tensor | None:
        """If it sets `Predictions.novelty`: a sample of what that is for new images of a familiar kind."""
        return None

    @property
    def params(self) -> dict[str, Any]:
        """The hyperparameters, by the names that the constructor takes."""
        return {name: getattr(self, name) for name in _parameter_names(type(self))}

    @property
    def key(self) -> str:
        """A hash that changes whenever a fit to the same predictions could."""
        return digest(self.name, self.params)

    def unfitted(self) -> Self:
        """A new estimator with the same hyperparameters."""
        return type(self)(**self.params)

    def with_state(self, tensors: Mapping[str, Tensor], summary: str = "", warning: str = "") -> Self:
        """A copy that holds the result of a fit."""
        fitted = self.unfitted()
        fitted.tensors, fitted.summary, fitted.warning = tensors, summary, warning
        return fitted

    def with_tensors(self, changed: Mapping[str, Tensor]) -> Self:
        """A copy in which these tensors are added or replaced."""
        return self.with_state({**self.tensors, **changed}, self.summary, self.warning)

    def __call__(self, output: Predictions) -> Predictions:
        return self.on(output.logits.device).apply(output)

    def on(self, device: torch.device) -> Self:
        """With its tensors on that device. Predictions need not be where their network is: boxes are on the CPU."""
        if self._devices <= {device}:
            return self
        if device not in self._copies:
            self._copies[device] = self.with_tensors({name: each.to(device) for name, each in self.tensors.items()})
        return self._copies[device]

    def __getstate__(self) -> dict[str, Any]:
        """Whatever it has derived from its tensors is left out of a pickle."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.tensors.values()}

    @cached_property
    def _copies(self) -> dict[torch.device, Self]:
        return {}


@cache
def _parameter_names(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)
