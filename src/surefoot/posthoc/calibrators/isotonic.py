"""Isotonic regression: one rising map for the probabilities of all classes (Zhang et al. 2020), keeping their order."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from surefoot.core.odds import pair_of_logits
from surefoot.core.pipeline import Output, Rows, Stage

_REACH, _KNOTS = 24.0, 385  # the map is linear between knots that are evenly spaced in log-odds, within this reach
_TILT = 1e-3  # added to the slope, so that flat stretches make no ties


class Isotonic(Stage):
    name = "isotonic"

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        from scipy.optimize import isotonic_regression

        knots = _position(_log_odds(rows.logits)).round_().long().cpu()
        labels = rows.labels.cpu()
        if rows.claimed is None:
            trials, successes = knots.flatten(), knots.gather(1, labels[:, None])[:, 0]
        else:
            trials, successes = knots[:, 1], knots[labels == 1, 1]
        counts, hits = (values.bincount(minlength=_KNOTS).double() for values in (trials, successes))
        used = counts.nonzero()[:, 0]
        starts = isotonic_regression((hits / counts)[used].numpy(), weights=counts[used].numpy()).blocks
        step = torch.bucketize(torch.arange(len(used)), torch.as_tensor(starts[1:].copy()), right=True)
        sizes, found = (step.bincount(values[used]) for values in (counts, hits))
        # Half a hit and half a miss keep each step off 0 and 1, where a single surprise would cost an infinite NLL.
        rates = isotonic_regression(((found + 0.5) / (sizes + 1)).numpy(), weights=sizes.numpy()).x
        table = _interpolate(used, torch.as_tensor(rates).logit()[step])
        return cls({"log_odds": table.float()}, f"{len(sizes)} steps")

    def apply(self, output: Output) -> Output:
        table = self.tensors["log_odds"]
        raw = _log_odds(output.logits)
        position = _position(raw)
        left = position.long().clamp_(max=_KNOTS - 2)
        mapped = torch.lerp(table[left], table[left + 1], position - left).add_(raw, alpha=_TILT)
        if output.claimed is not None:
            return replace(output, logits=pair_of_logits(mapped[:, 1]))
        return replace(output, logits=torch.nn.functional.logsigmoid(mapped))


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against all the others, exact also where its probability rounds to 1."""
    log_probs = logits.log_softmax(1).clamp_(min=-1e3)
    top = log_probs.argmax(1, keepdim=True)
    others = log_probs.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
    return log_probs - log_probs.exp().neg_().log1p_().scatter_(1, top, others)


def _position(log_odds: Tensor) -> Tensor:
    return (log_odds.clamp(-_REACH, _REACH) + _REACH) * ((_KNOTS - 1) / (2 * _REACH))


def _interpolate(knots: Tensor, values: Tensor) -> Tensor:
    from numpy import interp

    return torch.as_tensor(interp(range(_KNOTS), knots.numpy(), values.numpy()))
