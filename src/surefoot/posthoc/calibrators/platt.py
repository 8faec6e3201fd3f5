"""Platt scaling (Platt 1999): a positive slope and an offset on the log-odds of a score, so its order is kept."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.pipeline import Output, Rows, Stage
from surefoot.posthoc.calibrators.affine import Vector

_FLATTEST = 1e-3  # the slope where higher scores are no more often right


class Platt(Stage):
    name = "platt"

    @classmethod
    def fit(cls, rows: Rows) -> Stage:
        from scipy.optimize import minimize

        if rows.logits.shape[1] != 2:
            return Vector.fit(rows)  # its extension to many classes
        scores = log_odds_of_pair(rows.logits).cpu().double().clamp(-1e3, 1e3).numpy()
        right = rows.labels.cpu().numpy() == 1
        # Platt's soft targets keep the optimum finite where the rows are all right, or separable.
        hits = int(right.sum())
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(rows) - hits + 2))

        def objective(line: Sequence[float]) -> tuple[float, list[float]]:
            log_odds = scores * line[0] + line[1]
            softplus = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0)
            errors = np.exp(log_odds - softplus) - targets
            return (softplus - targets * log_odds).mean(), [(errors * scores).mean(), errors.mean()]

        bounds = [(_FLATTEST, None), (None, None)]
        slope, offset = minimize(objective, [1.0, 0.0], jac=True, bounds=bounds, tol=1e-10).x.tolist()
        return cls({"line": torch.tensor([slope, offset])}, f"slope {slope:.3g}, offset {offset:.3g}")

    def apply(self, output: Output) -> Output:
        slope, offset = self.tensors["line"]
        log_odds = log_odds_of_pair(output.logits) * slope + offset
        return replace(output, logits=pair_of_logits(log_odds))
