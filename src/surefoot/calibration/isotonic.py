"""Calibration by isotonic regression."""

from dataclasses import replace
from operator import add
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.knots import KNOTS, between_knots, knot_position
from surefoot.core.odds import Odds, exp_, log_odds_of_pair, pair_of_logits
from surefoot.core.predictions import LabelledPredictions, Predictions

_TILT = 1e-3  # added to the slope, so that flat stretches make no ties


class Isotonic(Calibrator):
    """Isotonic regression: one increasing map for the probabilities of all classes (Zhang et al. 2020).

    The classes keep their order, so the predicted one does not change. A single column of scores gets ordinary isotonic
    regression instead, which may move a score across 0.5. The map is smoothed so that it never reaches 0 or 1.

    Example:
        >>> from surefoot import calibration
        >>> scores, right = [0.6, 0.6, 0.9, 0.9, 0.9, 0.9] * 100, [0, 1, 0, 1, 1, 1] * 100
        >>> calibration.Isotonic().fit(probs=scores, labels=right).predict_proba(probs=[0.6, 0.9])[:, 1].round(2)
        array([0.5 , 0.74])
    """

    name = "isotonic"

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        if rows.top_label is None:
            knots = knot_position(_log_odds(rows.logits)).round_().long()
            cases, successes = knots.flatten(), knots.gather(1, rows.labels[:, None])[:, 0]
        else:
            cases = knot_position(log_odds_of_pair(rows.logits)).round_().long()
            successes = cases[rows.labels == 1]
        counts, hits = (np.bincount(values.cpu().numpy(), minlength=KNOTS) for values in (cases, successes))
        used = np.flatnonzero(counts)
        found, sizes, widths = _pooled(np.column_stack([hits[used], counts[used], np.ones_like(used)]))
        # Half a hit and half a miss keep each step off 0 and 1, where a single surprise would cost an infinite NLL.
        found, among, widths = _pooled(np.column_stack([sizes * (found + 0.5) / (sizes + 1), sizes, widths]))
        table = np.interp(np.arange(KNOTS), used, np.log(found / (among - found)).repeat(widths.astype(int)))
        return self.with_state({"log_odds": torch.from_numpy(table).float()}, f"{len(sizes)} steps")

    def apply(self, output: Predictions) -> Predictions:
        raw = _log_odds(output.logits) if output.top_label is None else log_odds_of_pair(output.logits)
        mapped = between_knots(self.tensors["log_odds"], raw).add_(raw, alpha=_TILT)
        logits = functional.logsigmoid(mapped) if output.top_label is None else pair_of_logits(mapped)
        return replace(output, logits=logits)


def _pooled(steps: np.ndarray) -> np.ndarray:
    """Pool adjacent violators: merge rows of (hits, cases, knots) until the hit rates increase, and return the columns.

    SciPy has this too, but is slow to import.
    """
    pools: list[list[float]] = []
    for step in steps.tolist():
        while pools and pools[-1][0] * step[1] >= step[0] * pools[-1][1]:
            step = list(map(add, pools.pop(), step))
        pools.append(step)
    return np.array(pools).T


def _log_odds(logits: Tensor) -> Tensor:
    """Return the log-odds of each class against all the others, exactly also where its probability rounds to 1."""
    log_probs = logits.log_softmax(1).clamp_(min=-1e3)
    odds = Odds.of(log_probs)
    rest = exp_(log_probs.clone()).neg_().add_(1).log_()
    return log_probs.sub_(rest).scatter_(1, odds.top, -odds.against)
