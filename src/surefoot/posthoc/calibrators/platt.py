"""Platt scaling (Platt 1999): a positive slope and an offset on the log-odds of a score, so its order is kept."""

from dataclasses import replace

import numpy as np
import torch

from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.pipeline import Output, Rows, Stage
from surefoot.posthoc.calibrators.affine import Vector

_FLATTEST = 1e-3  # the slope where higher scores are no more often right
_BEND = np.array([[0, 1], [1, 2]])  # the place of each second derivative among the powers
_RIDGE = 1e-4 * np.eye(2)  # keeps a step finite where all the scores are equal


class Platt(Stage):
    name = "platt"

    @classmethod
    def fit(cls, rows: Rows) -> Stage:
        if rows.logits.shape[1] != 2:
            return Vector.fit(rows)  # its extension to many classes
        scores = log_odds_of_pair(rows.logits).cpu().double().clamp(-1e3, 1e3).numpy()
        right = rows.labels.cpu().numpy() == 1
        # Platt's soft targets keep the optimum finite where the rows are all right, or separable.
        hits = int(right.sum())
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(rows) - hits + 2))
        slope, offset = _best_line(scores, targets).tolist()
        return cls({"line": torch.tensor([slope, offset])}, f"slope {slope:.3g}, offset {offset:.3g}")

    def apply(self, output: Output) -> Output:
        slope, offset = self.tensors["line"]
        log_odds = log_odds_of_pair(output.logits) * slope + offset
        return replace(output, logits=pair_of_logits(log_odds))


def _best_line(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Newton's steps, halved until they help. A detector has a thousand lines to fit, too many for a general solver."""
    powers = np.stack([scores * scores, scores, np.ones_like(scores)])
    design, line, step, lowest = powers[1:], np.array([_FLATTEST, 0]), np.zeros(2), np.inf
    for _ in range(200):
        log_odds = (line - step) @ design
        softplus = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0)
        if (loss := softplus.sum() - targets @ log_odds) > lowest:
            step /= 2
            continue
        line, lowest, chances = line - step, loss, np.exp(log_odds - softplus)
        gradient, bend = design @ (chances - targets), (powers @ (chances * (1 - chances)))[_BEND] + _RIDGE
        step = np.linalg.solve(bend, gradient)
        if step[0] > (room := line[0] - _FLATTEST):
            step[:] = room, (gradient[1] - bend[0, 1] * room) / bend[1, 1]
        if gradient @ step < 1e-7 * len(scores):
            break
    return line - step
