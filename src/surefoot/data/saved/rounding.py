"""Finding out how a classifier's saved probabilities were rounded, and rounding others in the same way.

A format is one way to round, such as "3 decimals" or "float16". Neither of two formats need be the coarser, since one
may keep more digits near 0 and the other near 1. So a precision is a sequence of formats, which is empty for exact
probabilities.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.probabilities import BYTE_STEPS, DECIMAL_STEPS

Precision = Sequence[str]  # keys of `FORMATS`, in its order


class Format(NamedTuple):
    """Numbers with so many digits in a base, and with at least `step` between neighbours."""

    step: float
    digits: float = math.inf
    base: int = 10
    dtype: torch.dtype | None = None
    is_lone: bool = False  # only the second of two classes was saved, so the first is as coarse near 0 as it is near 1

    @property
    def widest(self) -> float:
        """The gap just below 1."""
        return max(self.step, self.base**-self.digits)

    @property
    def smallest(self) -> float:
        """The gap above 0 of the class that has the wider one."""
        return self.widest if self.is_lone else self.step

    def covers(self, other: "Format") -> bool:
        """Say whether this format is at least as coarse as another, both near 0 and near 1."""
        return self.step >= other.step and self.widest >= other.widest and self.smallest >= other.smallest


_LONE = " in one column"
_HALVES = {"bfloat16": Format(0, 8, 2, torch.bfloat16), "float16": Format(2.0**-24, 11, 2, torch.float16)}
_DIGITS = {f"{digits} significant digits": Format(0, digits) for digits in range(2, 7)}
_STEPS = {f"{digits} decimals": Format(float(f"1e-{digits}")) for digits in range(2, 21)}
_STEPS |= {f"multiples of 1/{round(1 / step)}": Format(step) for step in BYTE_STEPS}
_WRITTEN = _STEPS | _DIGITS
_LONE_FORMATS = {name + _LONE: each._replace(is_lone=True) for name, each in (_HALVES | _DIGITS).items()}
FORMATS = _LONE_FORMATS | _HALVES | _DIGITS | _STEPS  # in the order in which they are applied

# So many different values show a format. Fewer are enough for a fine one, which nobody types by hand.
_ENOUGH, _ENOUGH_IF_FINE, _FINE = 20, 8, 1e-5
_SAMPLED = 2000
_MOST_MULTIPLES = 1e6  # a larger float32 lies near a multiple of the step by chance
_TINY = 1e-37  # a smaller float32 has lost digits
_WITH_EXPONENT = 1e-15  # pandas' JSON keeps the digits of a smaller number, although it rounds the larger ones


def evident_precision(probs: Tensor) -> Precision:
    """Return how one model's (N, classes) probabilities were evidently rounded. Too few of them show nothing."""
    values = probs.numpy().ravel()
    fractions = values[(values > _TINY) & (values < 1)]
    if len(fractions) < _ENOUGH_IF_FINE:
        return ()
    sample = np.unique(fractions[:: 1 + len(fractions) // _SAMPLED]).astype(np.float64)
    written = _written_as(sample)
    found = coarsest(_halved_as(sample, written), written) or (_rescaled_from(fractions) if values.min() == 0 else ())
    if probs.shape[1] == 2 and not found:  # the first column may have been computed from the second
        return evident_precision(probs[:, 1:])
    return as_lone(found) if probs.shape[1] == 1 else found


def _gaps(sample: NDArray[Any], formats: Iterable[Format]) -> NDArray[Any]:
    """Return the gap between neighbouring numbers of each format at each value, as (formats, values)."""
    step, digits, base = np.array([each[:3] for each in formats]).T[:, :, None]
    places = np.floor(np.log(sample) / np.log(base) + 1e-7) + 1
    return np.asarray(np.maximum(step, base ** (places - digits)))


def _written_as(sample: NDArray[Any]) -> Precision:
    """Find the decimals, significant digits or bytes that hold these different values with the widest gaps."""
    gaps = _gaps(sample, _WRITTEN.values())
    multiples = (sample / gaps).round()
    # The error of a float32 is relative to its value, unless it was computed as 1 minus another.
    is_short = np.array([[each.step >= min(DECIMAL_STEPS)] for each in _WRITTEN.values()])
    fits = abs(sample - multiples * gaps) <= np.where(is_short, 6e-8, 1.2e-7 * sample)
    fits = (fits | ((sample <= _WITH_EXPONENT) & (gaps >= _WITH_EXPONENT))).all(1)
    for place in sorted(np.flatnonzero(fits), key=lambda place: -round(np.log(gaps[place]).mean(), 6)):
        name, own = list(_WRITTEN)[place], multiples[place]
        shown = np.unique((own * gaps[place])[(own > 0) & (own < _MOST_MULTIPLES)])
        if len(shown) >= (_ENOUGH if _WRITTEN[name].widest > 1.1 * _FINE else _ENOUGH_IF_FINE):
            return (name,)
    return ()


def _halved_as(sample: NDArray[Any], written: Precision) -> Precision:
    """Find the 16-bit format that these different values survive, but for the digits with which they were written."""
    blur = _gaps(sample, [FORMATS[name] for name in written])[0] if written else 0
    for name, gaps in zip(_HALVES, _gaps(sample, _HALVES.values()), strict=True):
        is_fine = name == "float16" and np.max(blur) <= 1.1 * _FINE
        nearest = (sample / gaps).round() * gaps
        if len(np.unique(nearest[gaps > 3 * blur])) < (_ENOUGH_IF_FINE if is_fine else _ENOUGH):
            continue
        # Seven decimals or more need not be evident in large values, and a float32 is printed with about so many.
        fits = abs(sample - nearest) <= blur / 2 + np.maximum(1.2e-7 * sample, 6e-8 * (gaps > _FINE))
        # NumPy and pandas write the fewest digits that identify a float16, as any short number does too.
        if name == "float16" and written and len(sample) >= _ENOUGH:
            doubtful = sample[~fits][-_ENOUGH:]
            fits = np.isclose(doubtful.astype(np.float16).astype(str).astype(float), doubtful, 1.2e-7, 0)
        if fits.all():
            return (name,)
    return ()


def _rescaled_from(fractions: NDArray[Any]) -> Precision:
    """Find the format of rows that were scaled to a sum of 1 after rounding.

    They still have many values of about one step, and none halfway to the next. Those values differ with the sums
    of their rows, whereas exact shares of a vote, as a forest gives them, are all the same.
    """
    smallest = float(fractions.min())
    steps = {name: FORMATS[name].step for name in (*_STEPS, "float16")}
    name = min(steps, key=lambda name: abs(math.log(steps[name] / smallest)))
    pile = fractions[fractions < 1.2 * steps[name]]
    is_piled_up = abs(smallest / steps[name] - 1) < 0.1 and len(pile) >= _ENOUGH and np.ptp(pile) > smallest**2 / 2
    return (name,) if is_piled_up and not (abs(fractions / steps[name] - 1.5) < 0.1).any() else ()


def as_lone(precision: Precision) -> Precision:
    """Return the precision of one column that is taken from probabilities of this precision."""
    return coarsest([name + _LONE if name + _LONE in FORMATS else name for name in precision])


def beyond(precision: Precision, other: Precision) -> Precision:
    """Return the formats of `precision` that are coarser than each of `other`, near 0 or near 1."""
    return tuple(name for name in precision if not any(FORMATS[each].covers(FORMATS[name]) for each in other))


def coarsest(*precisions: Precision) -> Precision:
    """Return the precision to which probabilities of all these can be rounded, so that they look alike."""
    names = {name for each in precisions for name in each}
    return tuple(name for name in FORMATS if name in names and beyond([name], list(names - {name})))


def needs_rounding(probs: Tensor, own: Precision, wanted: Precision) -> bool:
    """Say whether rounding would bring probabilities nearer to `wanted`. It restores 16-bit ones that were printed."""
    if any(name not in own or FORMATS[name].dtype for name in wanted):
        return True
    return bool(wanted) and bool(((probs > 0) & (probs <= _WITH_EXPONENT)).any())


def rounded(probs: Tensor, precision: Precision) -> Tensor:
    """Round probabilities as NumPy does. A row of several classes that would lose them all is left as it is."""
    result = probs
    for each in map(FORMATS.__getitem__, precision):
        if each.is_lone and probs.shape[-1] == 2:
            second = _rounded(result[..., 1:], each)
            result = torch.cat([1 - second, second], -1)
        else:
            result = _rounded(result, each)
    return result if probs.shape[-1] == 1 else result.where(result.amax(-1, keepdim=True) > 0, probs)


def _rounded(probs: Tensor, to: Format) -> Tensor:
    if to.dtype and not torch.compiler.is_exporting():  # a graph's runtime may drop a pair of casts
        return probs.to(to.dtype).to(probs.dtype)
    values = probs.double()
    scale: Tensor | float = float(round(1 / to.step)) if to.step else 0
    if to.digits < math.inf:
        places = (values.where(values > 0, 1).log() / math.log(to.base) + 0.5).round()
        most = round(-math.log(to.step, to.base)) if to.step else 300
        scale = torch.full_like(values, to.base).pow((to.digits - places).clamp(max=most))
    return ((values * scale).round() / scale).to(probs.dtype)


def floor_of(precision: Precision, classes: int) -> float | None:
    """Return the log-probability that stands for 0 in a large file of this precision, if rounding gives any 0."""
    if not any(FORMATS[name].smallest for name in precision):
        return None
    step = max(FORMATS[name].step for name in precision)
    return math.log(min(step or 1, 1e-3 if step in DECIMAL_STEPS else 1e-7) / (2 * classes))


def in_words(precision: Precision, joined_by: str = "and") -> str:
    """Name a precision, to follow "rounded to"."""
    return f" {joined_by} ".join(precision)
