"""Isotonic regression: one rising map for the probabilities of all classes (Zhang et al. 2020), keeping their order."""

from dataclasses import replace
from operator import add
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.odds import NEGLIGIBLE, Odds, log_odds_of_pair, pair_of_logits
from surefoot.core.pipeline import Output, Rows, Stage
from surefoot.core.tiles import LOG2_E

REACH, KNOTS = 24.0, 385  # the map is linear between knots that are evenly spaced in log-odds, within this reach
_TILT = 1e-3  # added to the slope, so that flat stretches make no ties


class Isotonic(Stage):
    name = "isotonic"

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        if rows.claimed is None:
            knots = _position(_log_odds(rows.logits)).round_().long()
            trials, successes = knots.flatten(), knots.gather(1, rows.labels[:, None])[:, 0]
        else:
            trials = _position(log_odds_of_pair(rows.logits)).round_().long()
            successes = trials[rows.labels == 1]
        counts, hits = (np.bincount(values.cpu().numpy(), minlength=KNOTS) for values in (trials, successes))
        used = np.flatnonzero(counts)
        found, sizes, widths = _pooled(np.column_stack([hits[used], counts[used], np.ones_like(used)]))
        # Half a hit and half a miss keep each step off 0 and 1, where a single surprise would cost an infinite NLL.
        found, among, widths = _pooled(np.column_stack([sizes * (found + 0.5) / (sizes + 1), sizes, widths]))
        table = np.interp(np.arange(KNOTS), used, np.log(found / (among - found)).repeat(widths.astype(int)))
        return cls({"log_odds": torch.from_numpy(table).float()}, f"{len(sizes)} steps")

    def apply(self, output: Output) -> Output:
        raw = _log_odds(output.logits) if output.claimed is None else log_odds_of_pair(output.logits)
        mapped = between_knots(self.tensors["log_odds"], raw).add_(raw, alpha=_TILT)
        logits = functional.logsigmoid(mapped) if output.claimed is None else pair_of_logits(mapped)
        return replace(output, logits=logits)


def _pooled(steps: np.ndarray) -> np.ndarray:
    """Rows of hits, trials and knots, added up until their rates rise; as columns. SciPy's is slow to import."""
    pools: list[list[float]] = []
    for step in steps.tolist():
        while pools and pools[-1][0] * step[1] >= step[0] * pools[-1][1]:
            step = list(map(add, pools.pop(), step))
        pools.append(step)
    return np.array(pools).T


def between_knots(table: Tensor, log_odds: Tensor, start: Tensor | None = None) -> Tensor:
    """The table has a value for each knot; with `start`, each row's knots begin there in a longer one."""
    position = _position(log_odds)
    left = position.floor().clamp_(max=KNOTS - 2)
    at = left.int().clamp_(min=0)  # a NaN must get through, to be reported
    at = at if start is None else at + start
    below, above = (each.index_select(0, at.flatten()).view_as(at) for each in (table, table[1:]))
    return torch.lerp(below, above, position.sub_(left))


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against all the others, exact also where its probability rounds to 1."""
    log_probs = logits.log_softmax(1).clamp_(min=-1e3)
    odds = Odds.of(log_probs)
    rest = log_probs.clamp(min=NEGLIGIBLE).mul_(LOG2_E).exp2_().neg_().add_(1).log_()
    return log_probs.sub_(rest).scatter_(1, odds.top, -odds.against)


def _position(log_odds: Tensor) -> Tensor:
    return (log_odds.clamp(-REACH, REACH) + REACH) * ((KNOTS - 1) / (2 * REACH))
