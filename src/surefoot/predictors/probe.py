"""A linear probe: multinomial logistic regression on a frozen network's features."""

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.predictions import FOLDS, LastLayer

# The precisions of a Gaussian prior on the weights, for features of mean squared length 1. The strongest is first.
_PENALTIES = (1.0, 0.1, 0.01, 1e-3, 1e-4)
_USUAL_PENALTY = 0.01
_FEWEST_CHECKS = 20  # images on which to choose among them


def fit_probe(features: Tensor, labels: Tensor, blocks: Tensor, classes: int, has_bias: bool = True) -> LastLayer:
    """Fit a last layer. Its weight decay is the one with the lowest NLL on a fifth of the images, left out for that.

    Args:
        features: (images, width).
        labels: (images,) class numbers.
        blocks: (images,). The images of a block may depend on each other, so they are left out together.
        classes: The number of classes.
        has_bias: Whether the layer has a bias.
    """
    with torch.inference_mode(False):
        features, labels = features.float().clone(), labels.clone()
        centre = features.mean(0) * has_bias
        scale = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
        rows = torch.cat([(features - centre) / scale, features.new_full((len(features), 1), has_bias)], 1)
        is_left_out = blocks % FOLDS == 0
        # A class must have something left to learn from.
        is_left_out &= labels[~is_left_out].bincount(minlength=classes)[labels] > 0
        best, penalty = rows.new_zeros(classes, rows.shape[1]), _USUAL_PENALTY
        if is_left_out.sum() >= _FEWEST_CHECKS:
            fitting, checks = ((rows[part], labels[part]) for part in (~is_left_out, is_left_out))
            lowest = torch.inf
            for candidate in _PENALTIES:
                weights = _minimise(*fitting, best, candidate)
                if (loss := float(functional.cross_entropy(checks[0] @ weights.T, checks[1]))) >= lowest:
                    break
                best, penalty, lowest = weights, candidate, loss
        weights = _minimise(rows, labels, best, penalty)
        return LastLayer(weights[:, :-1] / scale, weights[:, -1] - weights[:, :-1] @ centre / scale)


@torch.enable_grad()
def _minimise(rows: Tensor, labels: Tensor, start: Tensor, penalty: float) -> Tensor:
    """Return the (classes, width + 1) weights with the lowest penalised NLL. The last column is the free bias."""
    weights = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [weights], max_iter=200, history_size=20, tolerance_grad=1e-6, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = functional.cross_entropy(rows @ weights.T, labels)
        loss = loss + penalty * weights[:, :-1].square().sum() / (2 * len(rows))
        loss.backward()
        return loss.detach()

    optimiser.step(objective)
    return weights.detach()
