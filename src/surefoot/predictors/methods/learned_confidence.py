"""Learned confidence (DeVries and Taylor 2018).

The network has one more output, a confidence c. In training, a low c mixes the true label into its probabilities as a
hint, at a price of -lambda log c. So it learns to lower c only where it would otherwise be wrong.
"""

import math
from collections.abc import Sequence
from types import MappingProxyType

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from surefoot.core.metric import Evaluation
from surefoot.core.options import Options
from surefoot.metrics.curves import auroc
from surefoot.metrics.ranking import Ranked
from surefoot.predictors.head import Head, labelled_mean, of_label
from surefoot.predictors.method import BaseMethod, HeadTraining

_FIRST_PRICE, _NUDGE = 0.1, 1.01
_PRICES = (1e-4, 1e4)  # a price that ran further off would take too many steps to come back
_LEAST_STD = 0.01  # of c on the test images; below it, the head says the same of every answer


class ConfidenceOptions(Options):
    """The [learned_confidence] table of a study file."""

    budget: float = Field(0.3, gt=0)  # the mean of -log c that training holds to


class ConfidenceHead(Head):
    """Its output is the log-odds of c."""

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
        """The mean of -log(c p_y + 1 - c) for a random half and -log p_y for the others, less lambda log c."""
        log_p, log_c = of_label(logits.log_softmax(1), labels), functional.logsigmoid(score)
        if not self.training:  # the price moves, so only the plain loss compares one epoch with another
            return -labelled_mean(log_p, labels)
        hinted = torch.where(torch.rand_like(score) < 0.5, (log_c + log_p).logaddexp(log_c - score), log_p)
        spent, price = -labelled_mean(log_c, labels), self.price.clone()
        self.price.copy_(torch.where(spent > self.options.budget, price * _NUDGE, price / _NUDGE).clamp(*_PRICES))
        return price * spent - labelled_mean(hinted, labels)


class LearnedConfidence(BaseMethod):
    name = ConfidenceHead.name
    description = "trained with a confidence output of its own"
    tables = MappingProxyType({"learned_confidence": ConfidenceOptions})
    training = HeadTraining(name, head=ConfidenceHead)
    needs = ("model", "layers", "class scores", "last layer")
    stored = (ConfidenceHead,)

    def warnings(self, name: str, clean: Evaluation) -> Sequence[str]:
        if "ranks" not in clean.details:
            return ()
        ranks, _, counts, _ = Ranked.of(clean.details).fine
        confidence, shares = ranks.sigmoid(), counts / counts.sum()
        mean = confidence @ shares
        if (std := ((confidence - mean).square() @ shares).sqrt()) >= _LEAST_STD:
            return ()
        own, usual = (auroc(*Ranked.of(clean.details, key).levels[1:]) for key in ("ranks", "ranks_of_confidence"))
        beside = f" Its AUROC is {own:.3f}, beside {usual:.3f} for the same network's max softmax."
        return [
            f"{name}: the confidence head has collapsed, to {mean:.2f} ± {std:.3f} on the test images."
            f"{'' if own.isnan() else beside} "
            f"Train for longer, change learned_confidence.budget, or use {name}+max-softmax."
        ]


METHODS = (LearnedConfidence(),)
