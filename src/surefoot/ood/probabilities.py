"""Scores of class probabilities. Each is on a log scale, so that very sure answers do not tie."""

import math
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from surefoot.core.estimator import Inapplicable
from surefoot.core.odds import RULED_OUT, Odds, exp_, log_odds_of_pair, log_sum_exp, top_log_odds
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.ood.score import Score, members


class MaxSoftmax(Score):
    """The top class's probability (Hendrycks and Gimpel 2017), as log-odds. It needs no fit.

    Example:
        >>> from surefoot import ood
        >>> ood.MaxSoftmax().score_samples(logits=[[6.0, 0.0, 0.0], [1.0, 0.0, 0.0]]).round(2)
        array([5.31, 0.31])
    """

    name = "max-softmax"

    def score(self, output: Predictions) -> Tensor:
        if output.top_label is not None:
            return log_odds_of_pair(output.logits)
        return top_log_odds(output.logits)


class _OfEveryClass(Score):
    """The base of scores that read the probabilities of all classes, which a detector with one class does not have."""

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if members(held_out)[0].shape[1] == 1:
            raise Inapplicable("it compares classes, and there is only one")
        return self.with_state({})


class Entropy(_OfEveryClass):
    """Minus the logarithm of the entropy. It needs no fit.

    In a run, it reads the method's own probabilities: averaged over the members, and calibrated if the method is.

    Example:
        >>> from surefoot import ood
        >>> ood.Entropy().score_samples(logits=[[6.0, 0.0, 0.0], [1.0, 0.0, 0.0]]).round(2)
        array([3.37, 0.02])
    """

    name = "entropy"

    def score(self, output: Predictions) -> Tensor:
        odds = Odds.of(output.logits if output.top_label is None else members(output)[0])
        second = odds.others.amax(1, keepdim=True)
        weights = exp_(odds.others - second)
        total = weights.sum(1)
        against, surprise = total.log() + second[:, 0], -weights.mul_(odds.others).sum(1) / total
        # With o the odds against the top class, the entropy is o × (log(1 + o) / o + surprise / (1 + o)).
        o = against.exp()
        floored = o.clamp(min=1e-4)
        return -against - (floored.log1p() / floored + surprise / (1 + o)).log()


class GEN(_OfEveryClass):
    """Generalised entropy (Liu et al. 2023): −log(mean of (p (1 − p))^gamma) / gamma. It needs no fit.

    Dividing by gamma gives it the range of log-odds, for which the bins that rank pixels are made.

    Args:
        gamma: The exponent. The smaller it is, the more the unlikely classes count.
        top_classes: How many of the likeliest classes the mean is taken over. The paper calls it M.

    Example:
        >>> from surefoot import ood
        >>> ood.GEN(gamma=0.1).score_samples(logits=[[6.0, 0.0, 0.0], [1.0, 0.0, 0.0]]).round(2)
        array([5.77, 1.66])
    """

    name = "gen"
    needs = frozenset({"members"})

    def __init__(self, gamma: float = 0.1, top_classes: int = 100) -> None:
        self.gamma, self.top_classes = gamma, top_classes

    def check_params(self) -> None:
        self._check_number("gamma")
        self._check_number("top_classes", above=1, whole=True)

    def score(self, output: Predictions) -> Tensor:
        each = torch.stack([self._log_sum(logits) for logits in members(output)])
        terms = len(each) * min(members(output)[0].shape[1], self.top_classes)
        return (math.log(terms) - each.logsumexp(0)) / self.gamma

    def _log_sum(self, logits: Tensor) -> Tensor:
        """Return the logarithm of the sum of (p (1 − p))^gamma, exactly also where p rounds to 1."""
        odds = Odds.of(logits)
        against = odds.against
        if logits.shape[1] > self.top_classes:
            odds = Odds.of(logits.topk(self.top_classes, 1).values)
        log_top = -against.exp().log1p()
        log_probs = odds.others + log_top
        # No class but the top one has a probability above a half, so 1 − p loses no digits.
        terms = exp_(log_probs.clone()).neg_().add_(1).log_().add_(log_probs)
        return log_sum_exp(terms.scatter_(1, odds.top, against + 2 * log_top).mul_(self.gamma))


class MutualInformation(Score):
    """Minus the logarithm of the mutual information: the members' mean KL divergence from their mean.

    The members are the networks of an ensemble or the passes of MC dropout, before any calibration. It needs no fit.

    Example:
        >>> from surefoot import ood
        >>> agree, differ = [[3.0, 0.0], [2.0, 0.0]], [[3.0, 0.0], [0.0, 3.0]]
        >>> ood.MutualInformation().score_samples(members=[agree, differ]).round(1)
        array([4.7, 0.7])
    """

    name = "mutual-information"
    needs = frozenset({"members"})
    main_input = "members"

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if held_out.top_label is not None:
            raise Inapplicable("it needs each pass's class probabilities, which boxes and top-1 files do not keep")
        if len(members(held_out)) == 1:
            raise Inapplicable("it compares passes, and there is only one. Put it after ensemble or dropout-inference")
        return self.with_state({})

    def score(self, output: Predictions) -> Tensor:
        """Sum terms that are never negative. The usual difference of two entropies would cancel to noise."""
        each = [logits.log_softmax(1).clamp(min=RULED_OUT) for logits in members(output)]
        peak = reduce(torch.maximum, each)
        mean = reduce(torch.add, ((log_probs - peak).exp() for log_probs in each)) / len(each)
        total = reduce(torch.add, (_divergence((log_probs - peak).exp() / mean) for log_probs in each))
        by_class = (peak + (mean * total / len(each)).log()).clamp(min=RULED_OUT)
        return -by_class.logsumexp(1)


def _divergence(ratio: Tensor) -> Tensor:
    """Return r log r − r + 1, using its Taylor series where r is near 1."""
    excess = ratio - 1
    series = excess.square() * (1 / 2 - excess * (1 / 6 - excess / 12))
    return torch.where(excess.abs() < 0.05, series, ratio * ratio.clamp(min=1e-30).log() - excess)
