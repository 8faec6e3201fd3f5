"""Calibrating one class against the rest, for the share of the images that it will have in use."""

import math
from dataclasses import replace

import torch

from surefoot.calibration.affine import Platt
from surefoot.core.estimator import Estimator
from surefoot.core.odds import RULED_OUT, log_odds_of_class, pair_of_logits
from surefoot.core.predictions import LabelledPredictions, Predictions


class PositiveCalibrator(Estimator):
    """Platt scaling of the positive class's log-odds, whose offset Bayes' rule then carries to another prevalence.

    That rule (Saerens et al. 2002) needs probabilities that suit the held-out images' own prevalence. A temperature
    cannot give those to a model that was trained on another mix, since it has no offset. The odds among the other
    classes stay as they are.

    Args:
        positive: The number of the positive class.
        prevalence: Its share of the images in use. By default, its share of the held-out images.
    """

    name = "calibrate positives"

    def __init__(self, positive: int, prevalence: float | None = None) -> None:
        self.positive, self.prevalence = positive, prevalence

    def fitted_to(self, held_out: LabelledPredictions) -> Estimator:
        is_positive = held_out.labels == self.positive
        pair = pair_of_logits(log_odds_of_class(held_out.logits, self.positive))
        line = Platt().fitted_to_logits(replace(held_out, logits=pair, labels=is_positive.long())).tensors["line"]
        if self.prevalence is not None:
            positives = int(is_positive.sum())
            own_odds = (positives + 0.5) / (len(held_out) - positives + 0.5)
            line = line + torch.tensor([0, math.log(self.prevalence / (1 - self.prevalence) / own_odds)])
        return self.with_state({"line": line})

    def apply(self, output: Predictions) -> Predictions:
        slope, offset = self.tensors["line"]
        logits = output.logits.clamp(min=RULED_OUT)
        own = logits[:, self.positive]
        log_odds = log_odds_of_class(logits, self.positive)
        is_positive = torch.arange(logits.shape[1], device=logits.device) == self.positive
        others = logits - (own - log_odds)[:, None]  # their log-probabilities among themselves
        return replace(output, logits=torch.where(is_positive, (slope * log_odds + offset)[:, None], others))
