"""Scores of class probabilities. Each is on a log scale, so that very sure answers do not tie."""

import math
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from surefoot.core.estimator import Inapplicable
from surefoot.core.odds import RULED_OUT, Odds, log_odds_of_pair, top_log_odds
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.ood.score import Score, members

_POWER, _LIKELIEST = 0.1, 100  # GEN's gamma and M


class MaxSoftmax(Score):
    """The log-odds of the method's own confidence (Hendrycks and Gimpel 2017)."""

    name = "max-softmax"

    def score(self, output: Predictions) -> Tensor:
        if output.top_label is not None:
            return log_odds_of_pair(output.logits)
        return top_log_odds(output.logits)


class _OfEveryClass(Score):
    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if members(held_out)[0].shape[1] == 1:
            raise Inapplicable("it compares classes, and there is only one")
        return self.with_state({})


class Entropy(_OfEveryClass):
    """-log of the entropy of the method's own probabilities: averaged, and calibrated if it calibrates them."""

    name = "entropy"

    def score(self, output: Predictions) -> Tensor:
        odds = Odds.of(output.logits if output.top_label is None else members(output)[0])
        against = odds.against
        surprise = -(odds.others - against).exp_().mul_(odds.others).sum(1)
        # With o the odds against the top class, the entropy is o × (log(1 + o) / o + surprise / (1 + o)).
        o = against[:, 0].exp()
        floored = o.clamp(min=1e-4)
        return -against[:, 0] - (floored.log1p() / floored + surprise / (1 + o)).log()


class Gen(_OfEveryClass):
    """The generalised entropy: the mean of (p (1 - p))^0.1 over the 100 likeliest classes (Liu et al. 2023).

    -10 log of it spreads as log-odds do, which is what the bins for pixels are made for.
    """

    name = "gen"
    needs = frozenset({"members"})

    def score(self, output: Predictions) -> Tensor:
        each = torch.stack([self._log_sum(logits) for logits in members(output)])
        terms = len(each) * min(members(output)[0].shape[1], _LIKELIEST)
        return (math.log(terms) - each.logsumexp(0)) / _POWER

    @staticmethod
    def _log_sum(logits: Tensor) -> Tensor:
        odds = Odds.of(logits)
        against = odds.against
        if logits.shape[1] > _LIKELIEST:
            odds = Odds.of(logits.topk(_LIKELIEST, 1).values)
        log_top = -against.exp().log1p()
        log_probs = odds.others + log_top
        terms = torch.where(odds.is_top, against + 2 * log_top, log_probs + (-log_probs.exp()).log1p())
        return (_POWER * terms).logsumexp(1)


class MutualInformation(Score):
    """-log of the members' mean KL divergence from their mean, before any calibration."""

    name = "mutual-information"
    needs = frozenset({"members"})

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if held_out.top_label is not None:
            raise Inapplicable("it needs each pass's class probabilities, which boxes and top-1 files do not keep")
        if len(members(held_out)) == 1:
            raise Inapplicable("it compares passes, and there is only one. Put it after ensemble or dropout-inference")
        return self.with_state({})

    def score(self, output: Predictions) -> Tensor:
        """A sum of terms that are never negative, since the usual difference of entropies cancels to noise."""
        each = [logits.log_softmax(1).clamp(min=RULED_OUT) for logits in members(output)]
        peak = reduce(torch.maximum, each)
        mean = reduce(torch.add, ((log_probs - peak).exp() for log_probs in each)) / len(each)
        total = reduce(torch.add, (_divergence((log_probs - peak).exp() / mean) for log_probs in each))
        by_class = (peak + (mean * total / len(each)).log()).clamp(min=RULED_OUT)
        return -by_class.logsumexp(1)


def _divergence(ratio: Tensor) -> Tensor:
    """r log r - r + 1, by its series near 1."""
    excess = ratio - 1
    series = excess.square() * (1 / 2 - excess * (1 / 6 - excess / 12))
    return torch.where(excess.abs() < 0.05, series, ratio * ratio.clamp(min=1e-30).log() - excess)
