"""From saved numbers of either kind to finite logits."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.limits import MAX_CLASSES

Kind = Literal["logits", "probabilities"]

COULD_BE_LOGITS = "they lie in [0, 1]"  # all that speaks for a lone column's being probabilities

_ONE = 1 + 1e-6
_SLACK = 0.01  # half-precision softmax sums to 1 about this well
_ROWS_TO_SHOW_ROUNDING = 100


class Logits(NamedTuple):
    values: Tensor  # (members, N, classes) float32
    floor: float | None  # the log-probability that stands for 0, if there is one
    kind: Kind  # what the saved numbers were read as
    why: str


def to_logits(values: NDArray[Any], kind: Kind | None, why: str, source: str) -> Logits:
    """`why` justifies a `kind`."""
    scores = _shaped(values, source)
    lowest, highest = map(float, scores.aminmax())
    if math.isnan(lowest) or highest == math.inf:
        _refuse(~(scores < math.inf).all(-1), source, "a value is missing, NaN or infinite. Mend or remove the row")
    if kind != "logits":
        if lowest >= 0 and highest > 1 and scores.shape[-1] > 1 and not _off_one(scores / 100).any():
            scores, kind, why = scores / 100, "probabilities", "every row sums to 100 per cent"
        elif kind is None and (lowest < 0 or highest > _ONE):
            kind, why = "logits", "they are not all in [0, 1]"
        else:
            _check_probabilities(scores, why, source)
            if kind is None:
                kind = "probabilities"
                why = COULD_BE_LOGITS if scores.shape[-1] == 1 else "every row sums to 1"
    if kind == "logits":
        if scores.shape[-1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
        all_finite = max(-lowest, highest) < torch.finfo(torch.float32).max
        logits, floor = (scores.float(), None) if all_finite else _floored(scores.float(), 1e-7, source)
    else:
        rounded = _rounding_step(scores) > 0 and scores.shape[1] >= _ROWS_TO_SHOW_ROUNDING
        if scores.shape[-1] == 1:
            scores = torch.cat([1 - scores.double(), scores.double()], dim=-1).clamp_min(0)
        logits, floor = _floored(scores.log().float(), 1e-3 if rounded else 1e-7, source)
    return Logits(logits, floor, kind, why)


def _shaped(values: NDArray[Any], source: str) -> Tensor:
    if values.dtype.kind not in "biuf" or not 1 <= values.ndim <= 3 or not values.size:
        raise InputError(
            f"{source} holds {values.dtype} values of shape {values.shape}. "
            "Give numbers, shaped (images, classes) or (members, images, classes), for at least one image."
        )
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[-1] > MAX_CLASSES:
        raise InputError(f"{source} has {values.shape[-1]:,} classes, and the limit is {MAX_CLASSES:,}.")
    dtype = np.float64 if values.dtype.itemsize > 4 else np.float32
    return torch.from_numpy(np.require(values, dtype, ["C", "W"])).view(-1, *values.shape[-2:])


def _refuse(faulty: Tensor, source: str, cause: str) -> None:
    """`faulty` is (members, N)."""
    if faulty.any():
        raise InputError(f"{source}, row {int(faulty.any(0).nonzero()[0]) + 1}: {cause}.")


def _check_probabilities(scores: Tensor, why: str, source: str) -> None:
    outside = (scores.amin(-1) < 0) | (scores.amax(-1) > _ONE)
    cause = f"a value is outside [0, 1], though taken for a probability because {why}. Give fractions, not per cent"
    _refuse(outside, source, cause)
    if scores.shape[-1] > 1:
        cause = "the values lie in [0, 1] but do not sum to 1. Give every class's probability, or name them as logits"
        _refuse(_off_one(scores), source, cause)


def _off_one(scores: Tensor) -> Tensor:
    """Rounding can lose half a step in every class, but gain only in those that are not 0."""
    excess, half_step = scores.sum(-1) - 1, _rounding_step(scores) / 2
    gained = half_step * (scores > 0).sum(-1) if half_step else 0
    return (excess < -_SLACK - half_step * scores.shape[-1]) | (excess > _SLACK + gained)


def _rounding_step(scores: Tensor) -> float:
    """0.01 for values with two decimals or fewer, and so on; 0 for values that were not rounded."""
    sample = scores.flatten()[:: 1 + scores.numel() // 100_000].double()
    sample = torch.cat([sample, scores[0, :1000].amax(-1).double()])
    return next((10.0**-n for n in range(2, 7) if (sample - sample.round(decimals=n)).abs().max() < 6e-8), 0.0)


def _floored(logits: Tensor, at_most: float, source: str) -> tuple[Tensor, float | None]:
    """A probability of 0 becomes min(the smallest other one, `at_most`) / (2 × classes), so that losses stay finite."""
    top = logits.amax(-1, keepdim=True)
    _refuse(~top[..., 0].isfinite(), source, "no class has a finite logit or a probability above 0. Remove the row")
    if logits.min() > -math.inf:
        return logits, None
    total = logits.logsumexp(-1, keepdim=True)
    smallest = float((logits - total).nan_to_num_(neginf=0).min())
    floor = min(smallest, math.log(at_most)) - math.log(2 * logits.shape[-1])
    return torch.maximum(logits, total + floor), floor


def refloored(logits: Tensor, old: float, new: float) -> Tensor:
    """With another stand-in for 0. Every true value is at least four times the old one."""
    zeros = logits.log_softmax(-1) < old + math.log(2)
    return torch.where(zeros, logits.masked_fill(zeros, -math.inf).logsumexp(-1, keepdim=True) + new, logits)
