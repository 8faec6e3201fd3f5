"""Temperature scaling, and the solver that finds the temperature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.calibration.calibrator import Calibrator
from surefoot.core.predictions import FOLDS, LabelledPredictions, Predictions

COLDEST, HOTTEST = 0.01, 1000.0
_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 25  # as many logits as fit a CPU's cache, or keep a GPU busy
_FEW_CLASSES = 64
_ROUGH = 1 << 18  # logits in the subsample that gives the starting point
_ALL_RIGHT = "Every held-out answer was right, so no temperature can be fitted; it stays at 1."


class Temperature(Calibrator):
    """Temperature scaling (Guo et al. 2017): softmax(logits / T), with the T that minimises the NLL.

    It never changes the predicted class. Where no best T exists, `fit` warns and takes a safe one.

    Attributes:
        temperature_: The fitted T. Above 1, the model was too confident.

    Example:
        >>> from surefoot import calibration
        >>> logits, labels = [[4.0, 0.0], [4.0, 0.0], [0.0, 4.0], [0.0, 4.0]] * 50, [0, 0, 1, 0] * 50
        >>> fitted = calibration.Temperature().fit(logits, labels)
        >>> round(fitted.temperature_, 3)
        3.641
        >>> fitted.predict_proba([[4.0, 0.0]]).round(2)
        array([[0.75, 0.25]])
    """

    name = "temperature"
    only_divides = True

    @property
    def divisor(self) -> float:
        return float(self.tensors["temperature"])

    @property
    def temperature_(self) -> float:
        return float(self._fitted_tensors["temperature"])

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        return self._at(*best_temperature(rows.logits, rows.labels))

    def fitted_by_fold(self, held_out: LabelledPredictions) -> Sequence[Self] | None:
        is_plain = held_out.iou_targets is None and type(self).fitted_to_logits is Temperature.fitted_to_logits
        if not is_plain or held_out.logits.numel() < 2 * _ROUGH:  # with fewer, there is next to no time to save
            return None
        left_out = torch.arange(FOLDS + 1, device=held_out.blocks.device)[:, None]  # the last is no fold's number
        solutions = best_temperatures(held_out.logits, held_out.labels, held_out.blocks % FOLDS != left_out)
        return [self._at(*each) for each in solutions]

    def _at(self, temperature: float, warning: str) -> Self:
        return self.with_state({"temperature": torch.tensor(temperature)}, f"T = {temperature:.3g}", warning)

    def apply(self, output: Predictions) -> Predictions:
        return replace(output, logits=output.logits / self.tensors["temperature"])


class Solution(NamedTuple):
    """A temperature, and a warning if it is not a true optimum."""

    temperature: float
    warning: str = ""


def best_temperature(logits: Tensor, labels: Tensor) -> Solution:
    """Minimise the NLL of (rows, classes) logits. It is convex in 1 / T, so the one minimum is found."""
    return best_temperatures(logits, labels)[0]


@torch.inference_mode()
def best_temperatures(logits: Tensor, labels: Tensor, subsets: Tensor | None = None) -> list[Solution]:
    """Do what `best_temperature` does for each of some subsets of the rows, given as (subsets, rows) booleans.

    The last subset is solved first. Each search starts where the one before it made its last pass over the logits, so
    similar subsets need no pass of their own.
    """
    if logits.shape[1] < _FEW_CLASSES:  # reductions over a few classes are slow along the contiguous axis
        logits = logits.T.contiguous().T
    top = logits.amax(1, keepdim=True)
    shortfall = (logits.gather(1, labels[:, None]) - top).clamp_(min=-1e4)[:, 0]

    def by_subset(values: Tensor) -> Tensor:
        return values.sum(-1)[None] if subsets is None else torch.stack([(values * each).sum(-1) for each in subsets])

    passes: dict[float, list[list[float]]] = {}  # by the sharpness, each subset's cumulants

    def cumulants(subset: int, sharpness: float) -> list[float]:
        if sharpness not in passes:
            passes[sharpness] = by_subset(_cumulants(logits, top, sharpness)).tolist()
        return passes[sharpness][subset]

    rough = 1.0
    if (stride := min(logits.numel() // _ROUGH, len(logits) // 1000)) > 1 and shortfall[::stride].any():
        sample = logits[::stride], top[::stride]
        rough = _solve(lambda at: _cumulants(*sample, at).sum(1).tolist(), shortfall[::stride].sum().item(), rough, 0.1)
    targets = by_subset(shortfall).tolist()
    found = [Solution(1.0, _ALL_RIGHT)] * len(targets)
    for subset in reversed(range(len(targets))):
        if targets[subset]:
            start = next(reversed(passes), rough)
            found[subset] = _with_warning(1 / _solve(partial(cumulants, subset), targets[subset], start, 0.02))
    return found


def _with_warning(temperature: float) -> Solution:
    if COLDEST * 1.05 < temperature < HOTTEST / 1.05:
        return Solution(temperature)
    cause = "the held-out answers are no better than guesses" if temperature > 1 else "the logits hardly differ"
    return Solution(temperature, f"The temperature stopped at its bound of {temperature:.3g}: {cause}.")


def _solve(cumulants: Callable[[float], list[float]], target: float, sharpness: float, tolerance: float) -> float:
    """Find the sharpness, 1 / T, at which the NLL's slope is 0, by Halley's method with bisection as a fallback.

    Args:
        cumulants: Gives the sums of the rows' `_cumulants` at a sharpness.
        target: The sum of the true classes' logits, each less its row's top one.
        sharpness: Where to start.
        tolerance: The relative size of the last step. One of s leaves an error near s³.
    """
    low, high = 1 / HOTTEST, 1 / COLDEST
    while high / low > 1 + 1e-7:
        mean, variance, skew = cumulants(sharpness)
        slope = mean - target
        low, high = (low, sharpness) if slope > 0 else (sharpness, high)
        bend = variance - slope * skew / (2 * variance) if variance > 0 else 0.0
        newton = abs(slope) / variance if variance > 0 else math.inf
        proposal = sharpness - slope / bend if bend > 0 else math.nan
        if newton < tolerance * sharpness and low <= proposal <= high:
            return proposal
        sharpness = proposal if low < proposal < high else math.sqrt(low * high)
    return sharpness


def _cumulants(logits: Tensor, top: Tensor, sharpness: float) -> Tensor:
    """Return the (3, rows) first cumulants of the logits under softmax(sharpness × logits): the NLL's derivatives."""
    step = max(1, (_CHUNK if logits.is_cpu else _ACCELERATOR_CHUNK) // logits.shape[1])
    moments = logits.new_empty(4, len(logits))
    for start in range(0, len(logits), step):
        part = slice(start, start + step)
        centred = (logits[part] - top[part]).clamp_(min=-1e4)
        terms = (centred * (sharpness / math.log(2))).exp2_()  # much quicker than exp on a CPU
        for order in range(4):
            torch.sum(terms.mul_(centred) if order else terms, 1, out=moments[order, part])
    first, second, third = moments[1:] / moments[0]
    variance = second - first.square()
    return torch.stack([first, variance, third - first * (second + 2 * variance)])
