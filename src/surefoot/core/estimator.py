"""The base classes of calibrators, scores and thresholds.

`BaseEstimator` gives them scikit-learn's conventions, and `Estimator` is what the engine fits and applies.
"""

import inspect
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from numbers import Integral, Real
from typing import Any, Literal, Self

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, unknown_name
from surefoot.core.predictions import LabelledPredictions, Predictions

# What an estimator may ask for beside the logits and the labels. The engine supplies it where the model allows.
# - "members": the logits of each pass of each network, in `member_logits`.
# - "features": what the last layer is given, in `features`; also `downsampled` and `channel_stds`.
# - "training features": all that `familiar_features` needs.
# - "shifted copies": further rows of the same images under random shifts, told apart by `shift_family`.
# - "embedding": a frozen general encoder's view of each image, which `Task.with_embedding` puts into the predictions.
# - "unknowns": the rows of unknown images, in `unknowns`, where the user lets the run learn from them.
Need = Literal["members", "features", "training features", "shifted copies", "embedding", "unknowns"]


class Inapplicable(Exception):
    """An estimator cannot serve these predictions. The message completes "The method cannot be used: ..."."""


class NotFittedError(InputError, AttributeError):
    """An estimator was used before `fit`. As in scikit-learn, it is both a ValueError and an AttributeError."""


class BaseEstimator:
    """Follows scikit-learn's conventions, without depending on it.

    The constructor takes the hyperparameters, as plain JSON values, and only keeps each under its own name. `fit`
    checks them, and keeps what it finds in attributes whose names end in an underscore.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the hyperparameters, by the names that the constructor takes.

        Args:
            deep: Has no effect, since no hyperparameter is itself an estimator. scikit-learn passes it.
        """
        return {name: getattr(self, name) for name in self._param_defaults}

    def set_params(self, **params: Any) -> Self:
        """Change hyperparameters, and return the estimator. Fit it again afterwards.

        Args:
            **params: New values, by the names that the constructor takes.
        """
        if unknown := [name for name in params if name not in self._param_defaults]:
            raise unknown_name(
                f"parameter of {type(self).__name__}", unknown[0], self.get_params() or ["(it has none)"]
            )
        vars(self).update(params)
        return self

    def check_params(self) -> None:
        """Raise an InputError if a hyperparameter has an impossible value."""

    @property
    def _param_defaults(self) -> dict[str, Any]:
        kind: type = type(self)
        return _defaults(kind)

    def _check_number(self, name: str, above: float = 0, below: float = math.inf, whole: bool = False) -> None:
        """Check that a hyperparameter lies strictly between two limits. It may be None if that is its default."""
        value = getattr(self, name)
        if value is None and self._param_defaults.get(name) is None:
            return
        if not (isinstance(value, Integral if whole else Real) and above < float(value) < below):
            limits = f"above {above:g}" + (f" and below {below:g}" if below < math.inf else "")
            kind = "a whole number" if whole else "a number"
            raise InputError(f"{type(self).__name__}'s {name} should be {kind} {limits}, not {value!r}.")

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit on held-out data first.")

    def __sklearn_is_fitted__(self) -> bool:
        return any(name.endswith("_") and not name.startswith("_") for name in vars(self))

    def __sklearn_tags__(self) -> Any:
        """Describe the estimator to scikit-learn's tools. Only they call this, so scikit-learn is loaded already."""
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def __repr__(self) -> str:
        defaults = self._param_defaults
        changed = (f"{name}={value!r}" for name, value in self.get_params().items() if value != defaults.get(name))
        return f"{type(self).__name__}({', '.join(changed)})"


class Estimator(BaseEstimator, ABC):
    """A step that is fitted on held-out predictions, and then changes new ones.

    `fitted_to` leaves the estimator as it is, and returns a fitted one, which is called a stage. All that a stage has
    learned is in its `tensors`, so it can be cached and stored in a guard without being pickled.
    """

    name = ""  # as it is written in a method's name, and in a stored guard
    needs: frozenset[Need] = frozenset()
    keeps_features = False  # whether its tensors hold the features of single images
    is_slow = False  # whether the score and novelty that it sets are worth keeping between passes over a set
    only_divides = False  # whether all that it does is to divide the logits by `divisor`, which a guard can undo
    plugin_kind = ""  # "score" or "calibrator" if it runs a user's code, which a stored guard does not hold

    tensors: Mapping[str, Tensor] = {}
    summary = ""  # what was fitted, in a few words
    warning = ""

    @abstractmethod
    def fitted_to(self, held_out: LabelledPredictions) -> "Estimator":
        """Return a fitted estimator, usually made by `with_state`, or raise Inapplicable."""

    @abstractmethod
    def apply(self, output: Predictions) -> Predictions:
        """Change the predictions, in plain torch operations so that it exports. The tensors are on their device."""

    def check(self, held_out: LabelledPredictions) -> None:
        """Raise Inapplicable before shifted copies are made of these rows' images, if they would be of no use."""

    def check_unchanged(self) -> None:
        """Raise an InputError if this stage runs a user's code that gives other results than when it was fitted."""

    def fitted_without(self, held_out: LabelledPredictions, families: Sequence[int]) -> list["Estimator"]:
        """Fit once on all the rows, and then once without each of these families of shift."""
        kept = (held_out.select(torch.as_tensor(held_out.shift_family != family)) for family in families)
        return [self.fitted_to(rows) for rows in (held_out, *kept)]

    def fitted_by_fold(self, held_out: LabelledPredictions) -> Sequence["Estimator"] | None:
        """Fit without each fold and then on all the rows, where those fits can share their work. Else return None."""
        return None

    def fitted_like(self, held_out: LabelledPredictions, by_fold: Sequence["Estimator"]) -> "Estimator | None":
        """Fit on all the rows, repeating a choice that the folds' fits made. Return None if they made none."""
        return None

    @property
    def familiar_novelty(self) -> Tensor | None:
        """A sample of the `Predictions.novelty` that it gives to new familiar images, or None if it sets none."""
        return None

    @property
    def divisor(self) -> float:
        """The number that a stage divides the logits by, if it `only_divides`."""
        return 1

    @property
    def only_divides_maps(self) -> bool:
        """Whether it does no more than divide by `divisor` to full-size maps that have no score."""
        return self.only_divides

    @property
    def key(self) -> str:
        """A hash that changes whenever a fit to the same predictions could."""
        return digest(self.name, self.get_params())

    def unfitted(self) -> Self:
        """Return a new estimator with the same hyperparameters."""
        return type(self)(**self.get_params())

    def with_state(self, tensors: Mapping[str, Tensor], summary: str = "", warning: str = "") -> Self:
        """Return a copy that holds the result of a fit."""
        fitted = self.unfitted()
        fitted.tensors, fitted.summary, fitted.warning = tensors, summary, warning
        return fitted

    def with_tensors(self, changed: Mapping[str, Tensor]) -> Self:
        """Return a copy in which these tensors are added or replaced."""
        return self.with_state({**self.tensors, **changed}, self.summary, self.warning)

    def __call__(self, output: Predictions) -> Predictions:
        if not isinstance(output, Predictions):
            methods = [name for name in ("predict_proba", "score_samples", "predict") if hasattr(self, name)]
            raise TypeError(f"{type(self).__name__} cannot be called on arrays. Use its {' or '.join(methods)}.")
        return self.on(output.logits.device).apply(output)

    def on(self, device: torch.device) -> Self:
        """Return the stage with its tensors on this device. Each copy is made once and kept."""
        if self._devices <= {device}:
            return self
        if device not in self._copies:
            self._copies[device] = self.with_tensors({name: each.to(device) for name, each in self.tensors.items()})
        return self._copies[device]

    def _fit_stage(self, held_out: LabelledPredictions) -> "Estimator":
        """Call `fitted_to` for a public `fit`, whose caller expects InputErrors and Python's warnings."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                stage = self.fitted_to(held_out)
        except Inapplicable as reason:
            raise InputError(f"{type(self).__name__} cannot be fitted: {reason}.") from None
        if stage.warning:
            warnings.warn(stage.warning, stacklevel=3)
        return stage

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the private attributes, which only cache what is derived from the tensors."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.tensors.values()}

    @cached_property
    def _copies(self) -> dict[torch.device, Self]:
        return {}


@cache
def _defaults(kind: type) -> dict[str, Any]:
    """Map each named parameter of a class's constructor to its default."""
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
