"""Evidential deep learning: a Dirichlet distribution over the class probabilities (Sensoy et al. 2018).

With evidence e, alpha = e + 1 and S = sum alpha, the probabilities are alpha / S and the vacuity is K / S.
Everything is computed from log alpha, so that no amount of evidence overflows.
"""

import math
from types import MappingProxyType
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from surefoot.core.options import Options
from surefoot.predictors.head import Head, labelled_mean, of_label
from surefoot.predictors.method import BaseMethod, HeadTraining

_SERIES_FROM = 3.0  # from this log x on, series replace the gamma functions, whose large terms would cancel


class EvidentialOptions(Options):
    """The [evidential] table of a study file."""

    loss: Literal["squared", "log", "digamma"] = "log"
    kl: float | None = Field(None, ge=0)  # the weight of the KL term, which is first divided by K - 1
    anneal: float = Field(0.5, gt=0, le=1)  # the share of the training over which that weight rises from 0

    @property
    def kl_weight(self) -> float:
        """`kl` or its default. The squared loss has so weak a gradient that the usual one would drain all evidence."""
        usual = 0.01 if self.loss == "squared" else 0.3
        return usual if self.kl is None else self.kl


class EvidentialHead(Head):
    """Its output sets the level of the evidence, and the network's logits share that out among the classes."""

    name, Settings = "evidential", EvidentialOptions
    options: EvidentialOptions

    def answer(self, logits: Tensor, own: Tensor) -> dict[str, Tensor]:
        # The evidence is an exponential, since the paper's ReLU stops learning when classes are many. The head learns
        # its level, because a softmax has none, and raw logits may start so low that no gradient comes through.
        log_evidence = logits - logits.mean(1, keepdim=True) + own[:, None]
        score = log_evidence.logsumexp(1) - math.log(logits.shape[1])  # the log-odds of 1 - vacuity
        return {"logits": functional.softplus(log_evidence), "score": score}

    def loss(self, logits: Tensor, score: Tensor, labels: Tensor, done: Tensor | float) -> Tensor:
        # Misplaced evidence costs K - 1 times as much in the KL term as in the data term.
        annealed = torch.as_tensor(done / self.options.anneal).clamp(max=1)
        weight = self.options.kl_weight * annealed / (logits.shape[1] - 1)
        misplaced = logits.scatter(1, labels.clamp(min=0)[:, None], 0.0)
        return labelled_mean(DATA_TERMS[self.options.loss](logits, labels) + weight * kl_to_uniform(misplaced), labels)


class Evidential(BaseMethod):
    name = EvidentialHead.name
    description = "trained to give evidence for each class"
    tables = MappingProxyType({"evidential": EvidentialOptions})
    training = HeadTraining(name, head=EvidentialHead)
    needs = ("model", "layers", "class scores", "last layer")
    stored = (EvidentialHead,)


METHODS = (Evidential(),)


def squared_loss(log_alpha: Tensor, labels: Tensor) -> Tensor:
    """sum (y - p)^2 + p (1 - p) / (S + 1)"""
    probs = log_alpha.softmax(1)
    squares = probs.square().sum(1)
    return 1 - 2 * of_label(probs, labels) + squares + (1 - squares) * (-log_alpha.logsumexp(1)).sigmoid()


def log_loss(log_alpha: Tensor, labels: Tensor) -> Tensor:
    """log S - log alpha_y"""
    return log_alpha.logsumexp(1) - of_label(log_alpha, labels)


def digamma_loss(log_alpha: Tensor, labels: Tensor) -> Tensor:
    """psi(S) - psi(alpha_y)"""
    return _digamma(log_alpha.logsumexp(1)) - _digamma(of_label(log_alpha, labels))


DATA_TERMS = {"squared": squared_loss, "log": log_loss, "digamma": digamma_loss}


def kl_to_uniform(log_alpha: Tensor) -> Tensor:
    """KL(Dir(alpha) || Dir(1)), through the entropies of gamma distributions, which grow only as log alpha."""
    classes, log_total = log_alpha.shape[1], log_alpha.logsumexp(1)
    entropy = _gamma_entropy(log_alpha).sum(1) - _gamma_entropy(log_total) - (classes - 1) * _digamma(log_total)
    return -entropy - math.lgamma(classes)


def _digamma(log_x: Tensor) -> Tensor:
    inverse = (-log_x).exp()
    series = log_x - inverse * (1 / 2 + inverse / 12)
    return torch.where(log_x < _SERIES_FROM, log_x.clamp(max=_SERIES_FROM).exp().digamma(), series)


def _gamma_entropy(log_x: Tensor) -> Tensor:
    x, inverse = log_x.clamp(max=_SERIES_FROM).exp(), (-log_x).exp()
    series = (log_x + math.log(2 * math.pi * math.e)) / 2 - inverse * (1 / 3 + inverse * (1 / 12 + inverse / 90))
    return torch.where(log_x < _SERIES_FROM, x + x.lgamma() + (1 - x) * x.digamma(), series)
