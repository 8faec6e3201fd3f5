"""Scores of a network's logits, computed for each member and then averaged."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from surefoot.core.estimator import Inapplicable
from surefoot.core.odds import RULED_OUT, Odds
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.metrics import curves
from surefoot.ood.score import Score, members


class _OfMagnitude(Score):
    """Reads how high the logits are, which softmax discards."""

    needs = frozenset({"members"})

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        each = members(held_out)
        for logits in each if held_out.top_label is None else ():  # a box's are always raw
            lowest, highest = logits.logsumexp(1).aminmax()
            if lowest > -1 and highest < 0.1:  # they sum to 1, but for rounding
                raise Inapplicable("it reads the size of raw logits, and these outputs are only probabilities")
        # A lone logit z arrives as (0, z), which would make one class look familiar and the other not.
        lone = each[0].shape[1] == 2 and not each[0][:, 0].any()
        return self.with_state({"centring": held_out.logits.new_tensor(0.5)} if lone else {})

    def score(self, output: Predictions) -> Tensor:
        each = members(output)
        if "centring" in self.tensors:
            each = tuple(logits - self.tensors["centring"] * logits[:, 1:] for logits in each)
        return torch.stack([self.measure(logits) for logits in each]).mean(0)

    @staticmethod
    @abstractmethod
    def measure(logits: Tensor) -> Tensor: ...


class MaxLogit(_OfMagnitude):
    """The highest logit (Hendrycks et al. 2022)."""

    name = "max-logit"

    @staticmethod
    def measure(logits: Tensor) -> Tensor:
        return logits.amax(1)


class Energy(_OfMagnitude):
    """The negative free energy: log of the sum of exp(logit) (Liu et al. 2020)."""

    name = "energy"

    @staticmethod
    def measure(logits: Tensor) -> Tensor:
        return logits.logsumexp(1)


class PNorm(Score):
    """The highest centred logit over the centred logits' p-norm (Cattelan and Silva 2024).

    p is the one of 1 to 10 that best tells right from wrong on the held-out rows. The score is standardised on them,
    so that folds which choose differently share a scale.
    """

    name = "p-norm"
    needs = frozenset({"members"})

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if members(held_out)[0].shape[1] < 3:
            raise Inapplicable("with fewer than three classes it is the same for every answer")
        held_out = held_out.sample(max(1000, (1 << 21) // _values(held_out)))
        right = held_out.labels == (1 if held_out.top_label is not None else held_out.logits.argmax(1))
        shares = [_log_shares(logits) for logits in members(held_out)]
        tried = {p: _peakedness(shares, p) for p in (2, 1, *range(3, 11))}  # with no errors to go by, the first wins
        p = max(tried, key=lambda p: _auroc(tried[p], right))
        spread, centre = torch.std_mean(tried[p], correction=0)
        return self.with_state(
            {"p": centre.new_tensor(p), "centre": centre, "spread": spread.clamp(min=1e-6)}, f"p = {p}"
        )

    def score(self, output: Predictions) -> Tensor:
        peakedness = _peakedness([_log_shares(logits) for logits in members(output)], self.tensors["p"])
        return (peakedness - self.tensors["centre"]) / self.tensors["spread"]


def _values(rows: LabelledPredictions) -> int:
    return (rows.logits if rows.member_logits is None else rows.member_logits).shape[1:].numel()


def _log_shares(logits: Tensor) -> Tensor:
    """log(|centred logit| / the top one) of the other classes. One that is ruled out takes no part."""
    odds = Odds.of(logits)
    out = odds.others <= RULED_OUT
    top = -odds.others.masked_fill(out, 0).sum(1, keepdim=True) / ((~out).sum(1, keepdim=True) + 1)
    shares = (odds.others + top).abs() / top.clamp(min=1e-30)
    # Equal logits are the least sure of all, and 0 / 0 must not read as the opposite.
    return shares.masked_fill(top == 0, logits.shape[1]).masked_fill(out, 0).clamp(min=1e-9).log()


def _peakedness(shares: Sequence[Tensor], p: Tensor | int) -> Tensor:
    """log(top / the p-norm of the others). It rises with top / the whole p-norm, which would round to 1."""
    return -torch.stack([(p * each).logsumexp(1) for each in shares]).mean(0) / p


def _auroc(scores: Tensor, right: Tensor) -> float:
    ordered = right.cpu()[scores.cpu().argsort(descending=True)].double()
    return curves.auroc(ordered, 1 - ordered).nan_to_num().item()
