"""Finding out how a classifier's saved probabilities were rounded, and rounding others in the same way.

A step is the gap between neighbouring values, such as 0.01 for two decimals. A step of 0 means no rounding.
"""

import math

import numpy as np
from torch import Tensor

from surefoot.core.probabilities import BYTE_STEPS, DECIMAL_STEPS

_HALF_STEP = 2.0**-24  # that of the smallest half-precision numbers. All larger ones are multiples of it.
# From the finest up. Nothing in a guard depends on a thirteenth decimal.
STEPS = sorted([1e-12, 1e-11, 1e-10, 1e-9, 1e-8, 1e-7, _HALF_STEP, *DECIMAL_STEPS, *BYTE_STEPS])
# So many different values show a step. Fewer are enough from five decimals on, which nobody types by hand.
_ENOUGH, _ENOUGH_IF_FINE, _FINE = 20, 8, 1e-5
_SAMPLED = 2000
_MOST_MULTIPLES = 1e6  # a larger float32 lies near a multiple of the step by chance


def evident_step(probs: Tensor) -> float:
    """Return the step that these probabilities were evidently rounded to. It is 0 if they are too few to show one."""
    values = probs.numpy().ravel()
    fractions = values[(values > 0) & (values < 1)]
    if len(fractions) < _ENOUGH_IF_FINE:
        return 0
    sample = np.unique(fractions[:: 1 + len(fractions) // _SAMPLED]).astype(np.float64)
    steps = np.array(STEPS)[:, None]
    multiples = (sample / steps).round()
    # The error of a float32 is relative to its value, unless it was computed as 1 minus another.
    fits = (abs(sample - multiples * steps) <= np.where(steps >= min(DECIMAL_STEPS), 6e-8, 1.2e-7 * sample)).all(1)
    # A few bfloat16 numbers, or 1 minus a float32, are multiples of that step too.
    fits[STEPS.index(_HALF_STEP)] &= values.min() == 0 and (sample.astype(np.float16) == sample).all()
    for step, own in zip(steps[fits, 0][::-1].tolist(), multiples[fits][::-1], strict=True):
        if len(np.unique(own[(own > 0) & (own < _MOST_MULTIPLES)])) >= (_ENOUGH if step > _FINE else _ENOUGH_IF_FINE):
            return step
    # Rows that were scaled to a sum of 1 afterwards still have zeros, many values of about one step, and none
    # halfway to the next.
    smallest = float(fractions.min())
    nearest = min(STEPS, key=lambda step: abs(math.log(step) - math.log(smallest)))
    is_piled_up = abs(smallest / nearest - 1) < 0.1 and (fractions < 1.2 * nearest).sum() >= _ENOUGH
    if not is_piled_up or values.min() > 0:
        return 0
    return 0 if (abs(fractions - 1.5 * nearest) < 0.1 * nearest).any() else nearest


def rounded(probs: Tensor, step: float) -> Tensor:
    """Round probabilities as NumPy does. A row of several classes that would lose them all is left as it is."""
    result = ((probs.double() * round(1 / step)).round() / round(1 / step)).to(probs.dtype)
    return result if probs.shape[-1] == 1 else result.where(result.amax(-1, keepdim=True) > 0, probs)


def floor_of(step: float, classes: int) -> float:
    """Return the log-probability that stands for 0 in a large file with this step."""
    return math.log(min(step, 1e-3 if step in DECIMAL_STEPS else 1e-7) / (2 * classes))


def in_words(step: float) -> str:
    """Name a step, to follow "rounded to"."""
    if step in BYTE_STEPS:
        return f"multiples of 1/{round(1 / step)}"
    return "half precision" if step == _HALF_STEP else f"{round(-math.log10(step))} decimals"
