"""Turns a plain function, or a class in scikit-learn's style, into an estimator that a run can fit and apply.

The user's code always gets flat rows, so what is written for images also serves pixels and boxes.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.calibration.calibrator import Calibrator
from surefoot.core.arrays import as_tensor
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator, Inapplicable, Need
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.probabilities import SLACK
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.score import NO_FEATURES, Score, members

STATE_RULE = "What fit finds must be tensors, arrays or numbers, in attributes whose names end in an underscore."

_INPUTS = ("logits", "probs", "features", "members")
_LARGEST_SCORE = 1e29  # stands in for infinity, and stays below the values that thresholds reserve


class PluginFault(Exception):
    """A plug-in broke a rule. The message completes "The plug-in score 'name' ..."."""


def as_score(code: Any) -> Score:
    """Return an unfitted score that runs this function, class or instance."""
    instance = _instance(code)
    if isinstance(instance, Score) and not _overrides(instance, Score, "fit", "score_samples"):
        instance.check_params()
        return instance
    return _UserScore(code)


def as_calibrator(code: Any) -> Calibrator:
    """Return an unfitted calibrator that runs this class or instance."""
    instance = _instance(code)
    if isinstance(instance, Calibrator) and not _overrides(instance, Calibrator, "fit", "predict_proba"):
        instance.check_params()
        return instance
    if not hasattr(instance, "predict_proba"):
        raise PluginFault("should be a class with fit(logits, labels) and predict_proba(logits).")
    return _UserCalibrator(code)


class _UserScore(Score):
    """Code that takes `logits` or `features` is fitted and run once for each member, and the scores are averaged."""

    def __init__(self, code: Any) -> None:
        self.code, instance = code, _instance(code)
        self.inputs = _input_names(_scoring_method(instance), _INPUTS)
        if not self.inputs and isinstance(instance, Score):
            self.inputs = (instance.main_input,)
        if not self.inputs:
            raise PluginFault(f"has no parameter that names what it needs. Choose from {', '.join(_INPUTS)}.")
        self.fit_inputs: tuple[str, ...] = ()
        has_nothing_to_fit = isinstance(instance, Score) and not (
            instance.needs_fit or _overrides(instance, Score, "fit")
        )
        if hasattr(instance, "fit") and not has_nothing_to_fit:
            self.fit_inputs = _input_names(instance.fit, (*_INPUTS, "labels")) or (*self.inputs, "labels")
        self.all_inputs = {*self.inputs, *self.fit_inputs}
        needs: dict[str, Need] = {"logits": "members", "members": "members", "features": "features"}
        self.needs = frozenset(needs[name] for name in self.all_inputs & needs.keys())
        self.keeps_features = "features" in self.fit_inputs

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        count = self._member_count(held_out)
        if not self.fit_inputs:
            return self.with_state({})
        instances = [_instance(self.code) for _ in range(count)]
        state: dict[str, Tensor] = {}
        for member, instance in enumerate(instances):
            _fit(instance, **{name: _input(name, held_out, member) for name in self.fit_inputs})
            state |= prefixed(str(member), _state_of(instance))
        fitted = self.with_state(state)
        fitted._instances = instances
        return fitted

    def score(self, output: Predictions) -> Tensor:
        scores, shape = [], output.logits[:, 0].shape
        for member in range(self._member_count(output)):
            method = _scoring_method(self._instances[min(member, len(self._instances) - 1)])
            result = _call(method, **{name: _input(name, output, member) for name in self.inputs})
            scores.append(_checked(result, output.logits[:, 0].flatten(), "one number for each row").float())
        return torch.stack(scores).clamp(-_LARGEST_SCORE, _LARGEST_SCORE).mean(0).reshape(shape)

    @cached_property
    def _instances(self) -> list[Any]:
        """The user's object for each member, with its fitted state. Without any state, one serves all."""
        by_member = grouped(self.tensors) or {"0": {}}
        return [_restored(self.code, by_member[member]) for member in sorted(by_member, key=int)]

    def _member_count(self, output: Predictions) -> int:
        """Return how often the code is run. Raise Inapplicable if the predictions lack one of its inputs."""
        if "features" in self.all_inputs:
            if output.features is None:
                raise Inapplicable(NO_FEATURES)
            return output.features.shape[1]
        each = members(output)
        if each[0].shape[1] == 1 and "probs" in self.all_inputs:
            raise Inapplicable("it compares classes, and there is only one")
        return len(each) if "logits" in self.all_inputs else 1


class _UserCalibrator(Calibrator):
    """Calls the user's `fit` and `predict_proba`, with the logits and labels as positional arguments."""

    def __init__(self, code: Any) -> None:
        self.code = code

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        instance = _instance(self.code)
        if hasattr(instance, "fit"):
            _fit(instance, self._first_argument(instance.fit, rows.logits), rows.labels)
        fitted = self.with_state(_state_of(instance))
        fitted._fitted_instance = instance
        return fitted

    def apply(self, output: Predictions) -> Predictions:
        method, rows = self._fitted_instance.predict_proba, _as_rows(output.logits, 1)
        probs = _checked(_call(method, self._first_argument(method, rows)), rows, "a probability for each class")
        if not torch.compiler.is_exporting() and ((probs.amin(1) < -SLACK) | ((probs.sum(1) - 1).abs() > SLACK)).any():
            raise PluginFault("returned values that are negative or do not sum to 1. Return probabilities, not logits.")
        probs = probs if probs.dtype == torch.float64 else probs.float()
        logits = probs.clamp(min=torch.finfo(probs.dtype).tiny).log().float()
        return replace(output, logits=logits.reshape(output.logits.movedim(1, -1).shape).movedim(-1, 1))

    @cached_property
    def _fitted_instance(self) -> Any:
        return _restored(self.code, self.tensors)

    @staticmethod
    def _first_argument(method: Callable[..., Any], logits: Tensor) -> Tensor:
        """Return the logits, or their softmax for a method whose first parameter is called `probs`."""
        return logits.softmax(1) if next(iter(inspect.signature(method).parameters), "") == "probs" else logits


def _instance(code: Any) -> Any:
    """Return an object that may be fitted without changing what was registered."""
    if inspect.isclass(code):
        return code()
    return copy.deepcopy(code) if hasattr(code, "fit") else code


def _overrides(instance: Any, base: type, *methods: str) -> bool:
    return any(getattr(type(instance), name) is not getattr(base, name) for name in methods)


def _scoring_method(instance: Any) -> Callable[..., Any]:
    method = getattr(instance, "score_samples", getattr(instance, "forward", instance))
    if not callable(method):
        raise PluginFault("should be a function, or a class with a method score_samples.")
    return method


def _input_names(method: Callable[..., Any], allowed: tuple[str, ...]) -> tuple[str, ...]:
    """Return the inputs that a method's parameters name. A method that is inherited from `Score` names none."""
    if getattr(method, "__func__", None) in (Score.fit, Score.score_samples):
        return ()
    parameters = inspect.signature(method).parameters
    for name, each in parameters.items():
        if (
            name not in allowed
            and each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ):
            raise PluginFault(f"has the parameter '{name}'. Give it a default, or name one of {', '.join(allowed)}.")
    return tuple(name for name in parameters if name in allowed)


def _input(name: str, output: Predictions, member: int) -> Tensor:
    """Return one input as flat rows. For boxes, the classes are the detector's own, and not (wrong, right)."""
    if name == "features":
        assert output.features is not None
        return output.features[:, member]
    if name == "labels":
        assert isinstance(output, LabelledPredictions)
        # A box's label says whether it is right. A wrong one's true class is not known.
        return output.labels if output.top_label is None else output.top_label.where(output.labels == 1, -1)
    if name == "members":
        return _as_rows(torch.stack(members(output), 1), 2)
    if name == "logits":
        return _as_rows(members(output)[member], 1)
    return _as_rows(output.logits if output.top_label is None else members(output)[0], 1).softmax(1)


def _as_rows(values: Tensor, class_axis: int) -> Tensor:
    """Fold the spatial axes, which follow the class axis, into the rows."""
    if values.dim() == class_axis + 1:
        return values
    return values.flatten(class_axis + 1).movedim(-1, 1).flatten(0, 1)


def _call(method: Callable[..., Any], *arguments: Tensor, **keywords: Tensor) -> Any:
    """Call it on copies, which it may change. They are NumPy arrays if any parameter is annotated as one."""
    annotations = (str(each.annotation) for each in inspect.signature(method).parameters.values())
    takes_arrays = any("ndarray" in each.lower() and "Tensor" not in each for each in annotations)

    def copied(tensor: Tensor) -> Any:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor.cpu().numpy() if takes_arrays else tensor

    return method(*map(copied, arguments), **{name: copied(each) for name, each in keywords.items()})


@torch.inference_mode(False)
@torch.enable_grad()
def _fit(instance: Any, *arguments: Tensor, **keywords: Tensor) -> None:
    """Call the user's `fit` with autograd on, since it may use an optimiser."""
    _call(instance.fit, *arguments, **keywords)


def _checked(result: Any, like: Tensor, wanted: str) -> Tensor:
    """Return the result as a tensor, after checking that it has the shape of `like`."""
    if not isinstance(result, Tensor | np.ndarray | list):
        raise PluginFault(f"returned {type(result).__name__}. It should return {wanted}, as a tensor.")
    values = as_tensor(result, "Its result").to(like.device)
    if values.shape != like.shape:
        raise PluginFault(f"returned the shape {list(values.shape)}. It should return {wanted}: {list(like.shape)}.")
    return values


def _state_of(instance: Any) -> dict[str, Tensor]:
    """Return the fitted attributes as tensors, under names that also record their types."""
    state: dict[str, Tensor] = {}
    for name, value in vars(instance).items():
        if name.endswith("_") and not name.startswith("_") and value is not None:
            try:
                state |= prefixed(name, _encoded(value))
            except (TypeError, InputError):
                raise PluginFault(f"keeps a {type(value).__name__} in {name}. {STATE_RULE}") from None
    return state


def _encoded(value: Any) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {"tensor": value.detach().clone()}
    if isinstance(value, np.ndarray):
        return {"array": as_tensor(value.copy(), "")}
    if isinstance(value, bool | int | float | np.number | np.bool_):
        return {"number": torch.from_numpy(np.array(value))}
    if isinstance(value, Estimator):  # the `stage_` of a subclass that calls our own `fit`
        return prefixed("stage", {"": torch.zeros(0), **value.tensors})
    if isinstance(value, list | tuple):
        kind, items = "list", {str(place): each for place, each in enumerate(value)}
    elif isinstance(value, dict) and all(isinstance(key, str) and "/" not in key for key in value):
        kind, items = "dict", value
    else:
        raise TypeError
    return {f"{kind}/{key}/{name}": tensor for key, each in items.items() for name, tensor in _encoded(each).items()}


def _restored(code: Any, state: Mapping[str, Tensor]) -> Any:
    """Return a new instance with the attributes that `_state_of` found."""
    instance = _instance(code)
    for name, tensors in grouped(state).items():
        setattr(instance, name, _decoded(tensors, instance))
    return instance


def _decoded(tensors: Mapping[str, Tensor], instance: Any) -> Any:
    ((kind, parts),) = grouped(tensors).items()
    if kind == "stage":
        return instance.with_state({name: tensor for name, tensor in parts.items() if name})
    if kind in ("list", "dict"):
        items = {key: _decoded(each, instance) for key, each in grouped(parts).items()}
        return items if kind == "dict" else [items[key] for key in sorted(items, key=int)]
    tensor = parts[""]
    return tensor if kind == "tensor" else tensor.cpu().numpy() if kind == "array" else tensor.item()
