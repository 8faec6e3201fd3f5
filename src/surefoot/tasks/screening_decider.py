"""The last stage of a screening guard, which answers "no" or "yes" to the positive class, or refers the image."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from surefoot.conformal.quantiles import FAR
from surefoot.core.odds import log_odds_of_class
from surefoot.core.predictions import Predictions
from surefoot.core.screening import Screening
from surefoot.tasks.deciders import Decider, DecisionInputs


class ScreeningDecider(Decider):
    """Decides on probabilities that a `PositiveCalibrator` has made. With costs, it takes the cheapest decision.

    Costs add three tensors, which are log-odds of the positive class: it is the label from `break_even` on, and an
    image between `no` and `yes` is referred. A fourth, `alarm`, is there if a limit on missing that class is the only
    promise. An image that the limit forbids to clear is then called positive from there on, since referring it would
    cost more. That changes no miss.

    Args:
        positive: The number of the positive class.
    """

    name = "decide at least cost"

    def __init__(self, positive: int) -> None:
        self.positive = positive

    @classmethod
    def of(cls, screening: Screening) -> Self:
        """Make the decider for these terms. Its other thresholds are not yet set."""
        # A score from an earlier stage is about the model's own label, which this guard may not give.
        limits = {"by_confidence": 1.0}
        if costs := screening.costs:
            no, yes = map(_log_odds, costs.thresholds)
            limits |= {"no": no, "yes": yes, "break_even": _log_odds(costs.break_even)}
            if screening.only_limits_misses:
                limits["alarm"] = _log_odds(1 - costs.refer / costs.alarm)
        return cls(screening.positive).with_state({name: torch.tensor(each) for name, each in limits.items()})

    def with_pass_mark(self, confidence: Tensor, right: Tensor) -> Self:
        """Add none: a mark would suit the held-out images' mix, while the confidences suit the mix in use."""
        return self

    def read(self, output: Predictions) -> DecisionInputs:
        limits, logits = self.tensors, output.logits
        if "break_even" not in limits:
            return super().read(output)
        log_odds = log_odds_of_class(logits, self.positive)
        is_yes = log_odds >= limits["yes"]
        if "alarm" in limits:
            is_yes = is_yes | (log_odds > limits["class_score"][0].maximum(limits["alarm"]))
        is_positive = torch.arange(logits.shape[1], device=logits.device) == self.positive
        likeliest_other = torch.where(is_positive, -FAR, logits).argmax(1)
        label = torch.where(is_yes | (log_odds >= limits["break_even"]), self.positive, likeliest_other)
        inputs = self.read_as(output, label)
        is_label = torch.arange(logits.shape[1], device=logits.device) == label[:, None]
        score = logits.gather(1, label[:, None])[:, 0] - torch.where(is_label, -FAR, logits).logsumexp(1)
        # No threshold on the score is as low as this, so such an image is always referred.
        return replace(inputs, score=torch.where(is_yes | (log_odds <= limits["no"]), score, -2 * FAR))


def _log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability)) if probability > 0 else -FAR
