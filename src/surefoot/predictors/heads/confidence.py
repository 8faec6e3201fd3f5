"""A confidence c that the network learns by paying for hints (DeVries and Taylor 2018)."""

import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from surefoot.core.options import Options
from surefoot.predictors.heads.head import Head, labelled_mean, of_label

_FIRST_PRICE, _NUDGE = 0.1, 1.01
_PRICES = (1e-4, 1e4)  # a price that ran further off would take too many steps to come back


class ConfidenceOptions(Options):
    budget: float = Field(0.3, gt=0)  # the mean of -log c that training holds to


class LearnedConfidence(Head):
    name, Settings = "learned-confidence", ConfidenceOptions
    options: ConfidenceOptions
    price: Tensor  # lambda

    def __init__(self, options: ConfidenceOptions, layer: str, width: int) -> None:
        super().__init__(options, layer, width)
        self.register_buffer("price", torch.tensor(_FIRST_PRICE))
        self.bias.data.fill_(-options.budget - math.log(-math.expm1(-options.budget)))  # c starts on budget

    def answer(self, logits: Tensor, own: Tensor) -> dict[str, Tensor]:
        return {"logits": logits, "score": own}

    def loss(self, logits: Tensor, score: Tensor, labels: Tensor, done: Tensor | float) -> Tensor:
        """-log(c p_y + 1 - c) for a random half and -log p_y for the others, less lambda log c."""
        log_p, log_c = of_label(logits.log_softmax(1), labels), functional.logsigmoid(score)
        if not self.training:  # the price moves, so only the plain loss compares one epoch with another
            return -labelled_mean(log_p, labels)
        hinted = torch.where(torch.rand_like(score) < 0.5, (log_c + log_p).logaddexp(log_c - score), log_p)
        spent, price = -labelled_mean(log_c, labels), self.price.clone()
        self.price.copy_(torch.where(spent > self.options.budget, price * _NUDGE, price / _NUDGE).clamp(*_PRICES))
        return price * spent - labelled_mean(hinted, labels)
