"""The stages that run a plug-in: they name it in errors, key it by its code, and notice when that code has changed.

A guard stores no code. Instead, each stage keeps a probe: some inputs, and what the plug-in made of them when it was
fitted. A plug-in that gives anything else for those inputs is not the one that the thresholds were set for.
"""

import traceback
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.registry import CALIBRATORS
from surefoot.core.devices import full_precision
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, is_out_of_memory
from surefoot.core.estimator import Estimator, Inapplicable
from surefoot.core.foreign_errors import summarise
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.storage import grouped, prefixed
from surefoot.core.user_code import is_users_file, plugin_digest
from surefoot.ood.score import Score
from surefoot.plugins.adapters import STATE_RULE, PluginFault, as_calibrator, as_score

_FEWEST_PROBED, _MOST_PROBED, _PROBE_VALUES = 8, 128, 1 << 16  # a probe's rows, and about how many values it holds
_IMAGE_COLUMNS = ("features", "downsampled", "channel_stds")
_TOLERANCE = 1e-3  # relative: more than another device or batch size changes a result by


class Plugin(Estimator):
    """Wraps the estimator that runs a user's code. Its tensors are that estimator's `state`, and the `probe`.

    Args:
        name: The name that it is registered under.
        code: The registered function, class or instance.
    """

    def __init__(self, name: str, code: Any) -> None:
        self.name, self.code = name, code
        self.needs, self.keeps_features = self._template.needs, self._template.keeps_features
        self.is_slow = self._template.is_slow

    @abstractmethod
    def _adapted(self) -> Estimator:
        """Return an unfitted estimator that runs the code."""

    @abstractmethod
    def _result(self, output: Predictions) -> Tensor:
        """Return the part of the predictions that this kind of plug-in sets."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return nothing, since any hyperparameters are part of the registered code."""
        return {}

    def unfitted(self) -> Self:
        return type(self)(self.name, self.code)

    @property
    def key(self) -> str:
        return digest(self.name, plugin_digest(self.code))

    def __repr__(self) -> str:
        return f"<plug-in {self.plugin_kind} '{self.name}'>"

    def check(self, held_out: LabelledPredictions) -> None:
        with self._naming_errors():
            self._template.check(held_out)

    def apply(self, output: Predictions) -> Predictions:
        if torch.compiler.is_exporting():
            return self._stage.apply(output)
        if not output.logits.numel():  # an image without boxes, which the user's code need not expect
            return output if self.plugin_kind == "calibrator" else replace(output, score=output.logits[:, 0])
        with self._naming_errors(), torch.no_grad():
            changed = self._stage.apply(output)
            self._check_result(output, changed)
        return changed

    def check_unchanged(self) -> None:
        probe = dict[str, Any](grouped(self.tensors)["probe"])
        expected = probe.pop("result")
        try:
            if _agree(self._probed(self._stage, Predictions(**probe)), expected):
                return
            fault = "gives other results than when the guard was made"
        except InputError as error:
            fault = f"does not work as it did when the guard was made ({summarise(error.__cause__ or error)})"
        raise InputError(
            f"The plug-in {self.plugin_kind} '{self.name}' {fault}, so the guard's thresholds would not hold. "
            "Give the plug-in as it was, or repeat the run with this one."
        )

    @cached_property
    def _template(self) -> Estimator:
        with self._naming_errors():
            return self._adapted()

    @cached_property
    def _stage(self) -> Estimator:
        """The wrapped estimator, rebuilt from the stored state."""
        return self._template.with_state(grouped(self.tensors).get("state", {}))

    def _fitted(self, rows: LabelledPredictions) -> Estimator:
        """Fit the wrapped estimator, and check on the probe that a guard could rely on it."""
        with self._naming_errors():
            fitted = self._template.fitted_to(rows)
            if type(fitted) is not type(self._template):
                if CALIBRATORS.get(getattr(fitted, "name", "")) is type(
                    fitted
                ):  # as Platt hands many classes to Vector
                    return fitted
                raise PluginFault("should return self.with_state(tensors) from its fit.")
        probe = _probe_like(rows, self)
        result = self._probed(fitted, probe)
        tensors = prefixed("state", fitted.tensors) | prefixed("probe", probe.columns | {"result": result})
        stage = self.with_state(tensors, fitted.summary, fitted.warning)
        some = torch.arange(0, len(result), 2, device=result.device)
        with self._naming_errors():
            if not _agree(self._probed(fitted, probe.select(some)), result[some]):
                raise PluginFault(
                    "gives the same input different results. No threshold can hold for it: "
                    "draw no random numbers, and let no row's result depend on the other rows."
                )
            try:
                stage.check_unchanged()
            except InputError:
                raise PluginFault(f"gives other results after it is stored and loaded. {STATE_RULE}") from None
        return stage

    def _probed(self, stage: Estimator, probe: Predictions) -> Tensor:
        with self._naming_errors(), torch.no_grad(), full_precision():
            return self._result(stage(probe))

    def _check_result(self, given: Predictions, changed: Predictions) -> None:
        """Check the result's shape, and that it has no NaN. A NaN in the model's own logits is reported elsewhere."""
        result = self._result(changed)
        wanted = given.logits.shape if self.plugin_kind == "calibrator" else given.logits[:, 0].shape
        if result.shape != wanted:
            raise PluginFault(f"returned the shape {list(result.shape)}. It should return {list(wanted)}.")
        if (is_nan := result.isnan()).any():
            is_nan = is_nan.any(1) if is_nan.dim() == given.logits.dim() else is_nan
            if (is_nan & given.logits.amax(1).isfinite()).any():
                raise PluginFault("returned NaN. Look for a division by 0, or the logarithm of a probability of 0.")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Turn whatever the user's code raises into an InputError that names the plug-in."""
        start = f"The plug-in {self.plugin_kind} '{self.name}'"
        try:
            yield
        except PluginFault as fault:
            raise InputError(f"{start} {fault}") from None
        except Exception as error:
            if isinstance(error, Inapplicable) or is_out_of_memory(error) or str(error).startswith(start):
                raise
            frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users_file(each.filename)]
            place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
            raise InputError(f"{start} failed{place} ({summarise(error)}).") from error


class PluginScore(Plugin, Score):
    """A registered score."""

    plugin_kind = "score"

    def __init__(self, name: str, code: Any) -> None:
        super().__init__(name, code)
        self.is_log_odds = isinstance(self._template, Score) and self._template.is_log_odds

    def _adapted(self) -> Estimator:
        return as_score(self.code)

    def _result(self, output: Predictions) -> Tensor:
        # Without a score, the answers are ordered by their confidence.
        return output.logits.softmax(1).amax(1) if output.score is None else output.score

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        stage = self._fitted(held_out)
        assert isinstance(stage, type(self))
        return stage

    def score(self, output: Predictions) -> Tensor:
        return self._result(self.apply(output))

    @property
    def familiar_novelty(self) -> Tensor | None:
        return self._stage.familiar_novelty


class PluginCalibrator(Plugin, Calibrator):
    """A registered calibrator."""

    plugin_kind = "calibrator"

    def _adapted(self) -> Estimator:
        return as_calibrator(self.code)

    def _result(self, output: Predictions) -> Tensor:
        return output.logits.softmax(1)

    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        return self._fitted(rows)

    def for_boxes(self) -> Estimator:
        assert isinstance(self._template, Calibrator)
        substitute = self._template.for_boxes()
        return self if substitute is self._template else substitute


def _probe_like(rows: LabelledPredictions, plugin: Plugin) -> Predictions:
    """Make inputs with the values that held-out rows have, but rearranged so that none describes any one image.

    Each row's classes are sorted and then shuffled, and so is each column of features. A quarter of the rows are also
    scaled, so that the probe covers inputs that are more and less sure than the held-out ones.
    """
    names = ["logits", "top_label"]
    names += ["member_logits"] * (
        "members" in plugin.needs or (plugin.plugin_kind == "score" and rows.top_label is not None)
    )
    names += _IMAGE_COLUMNS * ("features" in plugin.needs)
    names = [name for name in names if name in rows.columns]
    width = sum(rows.columns[name].shape[1:].numel() for name in names)
    sample = rows.sample(min(_MOST_PROBED, max(_FEWEST_PROBED, _PROBE_VALUES // width)))
    columns: dict[str, Any] = {name: sample.columns[name] for name in names}
    generator, device = torch.Generator().manual_seed(0), sample.logits.device

    def shuffled_order(values: Tensor, axis: int) -> Tensor:
        shuffle = torch.rand(values.shape, generator=generator).argsort(axis).to(device)
        return values.argsort(dim=axis).gather(axis, shuffle)

    for name in sorted(columns.keys() & set(_IMAGE_COLUMNS)):
        columns[name] = columns[name].gather(0, shuffled_order(columns[name], 0))
    order = shuffled_order(sample.logits, 1) if sample.top_label is None else None
    factors = torch.ones(len(sample), device=device)
    factors[::4] = torch.logspace(-1, 0.5, len(factors[::4]), device=device)
    for name in columns.keys() & {"logits", "member_logits"}:
        rows_of_logits = columns[name].reshape(len(sample), -1, columns[name].shape[-1])
        if order is not None:
            rows_of_logits = rows_of_logits.gather(2, order[:, None].expand_as(rows_of_logits))
        columns[name] = (rows_of_logits * factors[:, None, None]).reshape_as(columns[name])
    return Predictions(**columns)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Say whether two results are the same but for rounding."""
    if found.shape != expected.shape:
        return False
    usual_deviation = float((expected - expected.nanmedian()).abs().nanmedian().nan_to_num(0, 0))
    slack = _TOLERANCE * usual_deviation + 1e-6
    return torch.allclose(found.to(expected), expected, rtol=_TOLERANCE, atol=slack, equal_nan=True)
