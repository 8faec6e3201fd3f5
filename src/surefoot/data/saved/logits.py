"""Deciding whether saved numbers are logits or probabilities, and converting them to finite logits."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.probabilities import (
    DECIMAL_STEPS,
    ProbabilityCheck,
    in_unit_range,
    misses_sum_of_one,
    outside_unit_range,
    rounding_step,
)
from surefoot.data.image_sets import checks_are_deferred
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.saved.rounding import Precision, coarsest, evident_precision, needs_rounding, rounded

Kind = Literal["logits", "probabilities"]

# Reasons for a kind. Each follows "because" in a note.
STATED = "that was stated"
COULD_BE_LOGITS = "they lie in [0, 1]"  # the only evidence that a lone column holds probabilities
COULD_BE_PER_CENT = "some are above 1"  # the only evidence that a lone column without a negative value holds logits

_ROWS_TO_SHOW_ROUNDING = 100
_ROWS_TO_SHOW_SIGN = 20  # among so many logits of a sigmoid, some are usually negative


class Logits(NamedTuple):
    values: Tensor  # (members, N, classes) float32
    floor: float | None  # the log-probability that stands for 0, if there is one
    kind: Kind  # what the saved numbers were read as
    why: str
    precisions: tuple[Precision, ...]  # how each member's saved probabilities were evidently rounded


def to_logits(
    values: NDArray[Any], kind: Kind | None, why: str, source: str, precision: Precision | None = None
) -> Logits:
    """Convert saved numbers to finite logits.

    Args:
        values: An array of shape (N,), (N, classes) or (members, N, classes).
        kind: What the numbers are, or None to decide from their values.
        why: The reason for a given `kind`, as a clause that follows "because".
        source: How messages refer to the numbers.
        precision: What to round the probabilities to. By default, all members are rounded as the coarsest is.
    """
    scores = shaped(values, source)
    lowest, highest = map(float, scores.aminmax())
    are_faulty = math.isnan(lowest) or highest == math.inf
    # A row may also rule out every class, by logits of minus infinity or by probabilities of 0.
    may_be_empty = scores.shape[-1] > 1 and (lowest == -math.inf or (lowest == 0 and kind != "logits" and highest <= 1))
    if are_faulty or (may_be_empty and checks_are_deferred()):
        faulty = ~(scores < math.inf).all(-1) | ((scores == lowest).all(-1) & may_be_empty)
        good = ~faulty.any(0)
        if checks_are_deferred() and good.any() and not good.all():  # a guard refers those rows, and answers the rest
            read = to_logits(scores[:, good].numpy(), kind, why, source, precision)
            logits = read.values.new_full((len(scores), len(good), read.values.shape[-1]), math.nan)
            logits[:, good] = read.values
            return read._replace(values=logits)
        _refuse(faulty & are_faulty, source, "a value is missing, NaN or infinite. Mend or remove the row")
    if kind != "logits":
        scores, kind, why = _decided(scores, kind, why, source)
    elif why != STATED and (check := ProbabilityCheck()).update(scores):
        raise InputError(
            f"{source}: the values are taken for logits because {why}, but they {check.evidence}, as probabilities "
            "do. Say which they are: --kind probabilities or --kind logits (in Python, kind=)."
        )
    # Logits of minus infinity may be the logarithms of rounded probabilities.
    shown = scores if kind != "logits" else scores.softmax(-1) if lowest == -math.inf else scores[:, :0]
    own = tuple(map(evident_precision, shown))
    precision = coarsest(*own) if precision is None else precision
    if is_changed := any(needs_rounding(*each, precision) for each in zip(shown, own, strict=True)):
        probs = scores if kind != "logits" else scores.sigmoid() if scores.shape[-1] == 1 else scores.softmax(-1)
        scores = rounded(probs if probs.shape[-1] > 1 else _with_first_class(probs), precision)
    if kind == "logits" and not is_changed:
        if scores.shape[-1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
        all_finite = max(-lowest, highest) < torch.finfo(torch.float32).max
        logits, floor = (scores.float(), None) if all_finite else _floored(scores.float(), 1e-7, source)
    else:
        is_rounded = rounding_step(scores) in DECIMAL_STEPS and scores.shape[1] >= _ROWS_TO_SHOW_ROUNDING
        if scores.shape[-1] == 1:
            scores = _with_first_class(scores)
        logits, floor = _floored(scores.log().float(), 1e-3 if is_rounded else 1e-7, source)
    return Logits(logits, floor, kind, why, own)


def _with_first_class(probs: Tensor) -> Tensor:
    return torch.cat([1 - probs.double(), probs.double()], dim=-1).clamp_min(0)


def shaped(values: NDArray[Any], source: str) -> Tensor:
    """Check saved numbers, and return them as (members, N, width) floats."""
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
    """Raise an error that names the first row in which the (members, N) booleans `faulty` are true, if any is."""
    if faulty.any():
        raise InputError(f"{source}, row {int(faulty.any(0).nonzero()[0]) + 1}: {cause}.")


def _decided(scores: Tensor, kind: Kind | None, why: str, source: str) -> tuple[Tensor, Kind, str]:
    """Decide the kind. Return the scores, scaled into [0, 1] if they are probabilities, the kind, and the reason."""
    several, outside = scores.shape[-1] > 1, outside_unit_range(scores)
    if several and outside.any():
        for fractions, reason in _rescalings(scores):
            if in_unit_range(fractions) and not misses_sum_of_one(fractions).any():
                return fractions.clamp(0, 1), "probabilities", reason
    if kind is None and (
        outside.any() or (scores.min() < 0 and scores.max() < 0.5 and not _mostly_fit(scores, outside))
    ):
        if not several and scores.shape[1] >= _ROWS_TO_SHOW_SIGN and scores.min() >= 0:
            return scores, "logits", COULD_BE_PER_CENT
        if not _mostly_fit(scores, outside):
            return scores, "logits", "they are not all in [0, 1]"
        why = "nearly every row sums to 1"
    cause = f"a value is outside [0, 1], though taken for a probability because {why}. Give fractions, not per cent"
    _refuse(outside, source, cause)
    if several:
        cause = (
            "the values lie in [0, 1] but do not sum to 1. Give every class's probability, or say --kind logits. "
            "If they are a multi-label model's independent sigmoids, give --task multilabel"
        )
        _refuse(misses_sum_of_one(scores), source, cause)
    if kind is None:
        why = "every row sums to 1" if several else COULD_BE_LOGITS
    return scores.clamp(0, 1), "probabilities", why


def _mostly_fit(scores: Tensor, outside: Tensor) -> bool:
    """Say whether nearly all rows are probabilities. If so, the others are damaged and are no sign of logits."""
    if scores.shape[-1] == 1 or outside.float().mean() > 0.1:  # evident logits need no further pass
        return False
    return bool((~outside & ~misses_sum_of_one(scores)).float().mean() > 0.9)


def _rescalings(scores: Tensor) -> Iterator[tuple[Tensor, str]]:
    """Yield the scores as fractions under each other scale that probabilities are saved on, with its reason."""
    first = scores[0, 0]  # one row rules out both scales for most logits, without a pass over all of them
    if first.min() >= 0 and scores.min() >= 0:
        yield scores / 100, "every row sums to 100 per cent"
    if torch.equal(first, first.round()) and scores.min() >= -128 and torch.equal(scores, scores.round()):
        unsigned = scores + 128 if scores.min() < 0 else scores
        yield unsigned / 256, "they are bytes, and every row sums to 1 on that scale"


def _floored(logits: Tensor, at_most: float, source: str) -> tuple[Tensor, float | None]:
    """Replace each probability of 0 with a floor, so that losses stay finite. Return the logits and the floor's log.

    The floor is min(the smallest other probability, `at_most`) / (2 × classes).
    """
    top = logits.amax(-1, keepdim=True)
    _refuse(~top[..., 0].isfinite(), source, "no class has a finite logit or a probability above 0. Remove the row")
    if logits.min() > -math.inf:
        return logits, None
    total = logits.logsumexp(-1, keepdim=True)
    smallest = float((logits - total).nan_to_num_(neginf=0).min())
    floor = min(smallest, math.log(at_most)) - math.log(2 * logits.shape[-1])
    return torch.maximum(logits, total + floor), floor


def refloored(logits: Tensor, old: float, new: float) -> Tensor:
    """Change the floor that stands for a probability of 0. Every real value is at least four times the old floor."""
    zeros = logits.log_softmax(-1) < old + math.log(2)
    return torch.where(zeros, logits.masked_fill(zeros, -math.inf).logsumexp(-1, keepdim=True) + new, logits)
