"""Maps of log-odds that are linear between evenly spaced knots, and so can be applied by one look-up."""

import torch
from torch import Tensor

REACH, KNOTS = 24.0, 385  # the knots lie between -REACH and REACH


def between_knots(table: Tensor, log_odds: Tensor, start: Tensor | None = None) -> Tensor:
    """Interpolate a table that has a value for each knot.

    Several tables may be joined into one. `start` then gives the index at which each row's own table begins.
    """
    position = knot_position(log_odds)
    left = position.floor().clamp_(max=KNOTS - 2)
    at = left.int().clamp_(min=0)  # a NaN must get through, to be reported
    at = at if start is None else at + start
    below, above = (each.index_select(0, at.flatten()).view_as(at) for each in (table, table[1:]))
    return torch.lerp(below, above, position.sub_(left))


def knot_position(log_odds: Tensor) -> Tensor:
    """Return the fractional index of each value among the knots."""
    return (log_odds.clamp(-REACH, REACH) + REACH) * ((KNOTS - 1) / (2 * REACH))
