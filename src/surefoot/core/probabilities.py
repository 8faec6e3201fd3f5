"""Whether numbers look like probabilities, allowing for rounding and quantising.

Every reader of a model's outputs asks here, so that live models, saved files and tensors are held to one standard.
The classes are the last axis throughout.
"""

import torch
from torch import Tensor

from surefoot.core.errors import InputError

SLACK = 0.01  # half-precision and 8-bit probabilities miss [0, 1], or a sum of 1, by up to this much

DECIMAL_STEPS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # to which probabilities are rounded
BYTE_STEPS = (1 / 127, 1 / 255, 1 / 256)  # to which they are quantised
_STEPS = sorted(DECIMAL_STEPS + BYTE_STEPS, reverse=True)
_ENOUGH_ROWS = 8  # logits do not sum to 1 by chance in this many rows
_ENOUGH_VALUES = 20  # of a single column, where only the range is evidence


def in_unit_range(values: Tensor, slack: float = SLACK) -> bool:
    """Say whether every value lies in [0, 1], give or take `slack`. NaN does not."""
    # `aminmax` would copy a tensor whose axes were permuted.
    return float(values.amin()) >= -slack and float(values.amax()) <= 1 + slack


def outside_unit_range(values: Tensor) -> Tensor:
    """Say for each row whether a value is further outside [0, 1] than rounding explains."""
    return (values.amin(-1) < -SLACK) | (values.amax(-1) > 1 + SLACK)


def misses_sum_of_one(values: Tensor) -> Tensor:
    """Say for each row whether its sum is further from 1 than rounding, quantising or clamping explains."""
    excess = values.sum(-1) - 1
    misses = excess.abs() > SLACK
    if not misses.any():
        return misses
    step, floor = rounding_step(values), float(values.min())
    # Rounding can gain half a step in each class that is not 0. Truncating to a byte can lose a whole step in each.
    gained = step / 2 * (values > 0).sum(-1)
    lost = (step if step in BYTE_STEPS else step / 2) * values.shape[-1]
    # A clamp raises many values to the same small floor.
    at_floor = values == floor
    if 0 < floor <= 2 * SLACK and at_floor.sum() > 1:
        gained = gained + floor * at_floor.sum(-1)
    return (excess < -SLACK - lost) | (excess > SLACK + gained)


def rounding_step(values: Tensor) -> float:
    """Return the step that the values were rounded to: 0.01 for two decimals, 1/255 for bytes, and 0 for none."""
    sample = values.flatten()[:: 1 + values.numel() // 100_000].double()
    sample = torch.cat([sample, values.reshape(-1, values.shape[-1])[:1000].amax(-1).double()])
    return next((step for step in _STEPS if (sample - (sample / step).round() * step).abs().max() < 6e-8), 0.0)


class ProbabilityCheck:
    """Notices that values given as logits are evidently probabilities, also where they come a row at a time."""

    def __init__(self) -> None:
        self._ruled_out = self._has_fractions = False
        self._rows = self._classes = 0
        self._lowest, self._highest, self._worst_sum = 1.0, 0.0, 0.0

    def update(self, values: Tensor, alone: bool = False) -> bool:
        """Add a batch, and say whether all that was seen so far is evidently probabilities.

        `alone` says that no more will follow, so that a single row has to decide.
        """
        if self._ruled_out or not values.numel():
            return False
        self._classes = values.shape[-1]
        is_in_range = in_unit_range(values[:1]) and in_unit_range(values)  # the first row usually settles it
        if not is_in_range or (self._classes > 1 and misses_sum_of_one(values).any()):
            self._ruled_out = True
            return False
        rows = values.numel() // self._classes
        self._rows += rows
        self._lowest, self._highest = min(self._lowest, float(values.min())), max(self._highest, float(values.max()))
        self._worst_sum = max(self._worst_sum, float((values.sum(-1) - 1).abs().max()))
        self._has_fractions |= alone or bool(((values > 0) & (values < 1)).any())
        # If rows come one at a time, wait for more: a later one may still lie outside [0, 1].
        return (alone or rows > 1 or self._rows >= _ENOUGH_VALUES) and self._is_evident(1 if alone else 2)

    @property
    def is_evident(self) -> bool:
        """Whether the values are evidently probabilities. Read it once all batches have been added."""
        return self._is_evident(2)

    def _is_evident(self, fewest_rows: int) -> bool:
        if self._ruled_out or not self._has_fractions:  # logits that are typed in by hand are often just 0 and 1
            return False
        if self._classes > 1:
            return self._rows >= (fewest_rows if self._worst_sum < 1e-5 else _ENOUGH_ROWS)
        # An untrained network's single logit may lie in [0, 1] too, but in a narrow band that does not end at 0.
        ends_at_zero = 0 <= self._lowest < 0.02 * self._highest
        return self._rows >= _ENOUGH_VALUES and (ends_at_zero or self._highest - self._lowest > 0.5)

    @property
    def evidence(self) -> str:
        """The evidence for probabilities, as a clause that follows "they"."""
        return "all lie in [0, 1]" + (" and sum to 1" if self._classes > 1 else "")

    def error(self, mend: str) -> InputError:
        """Make the error that refuses such values. `mend` is its last sentence, which says what to do."""
        return InputError(f"These values were given as logits, but they {self.evidence}, as probabilities do. {mend}")
