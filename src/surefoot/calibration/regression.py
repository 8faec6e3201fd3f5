"""Small regressions with normal priors, which calibrate a chance or a count even on a few images."""

from typing import Literal

import torch
from torch import Tensor

_MOST_STEPS = 50
_PRESENCE_PRIOR = (0.0, 0.5), (1.0, 0.5)  # the means of the offset and the slope, and their standard deviations


def with_offset(*features: Tensor) -> Tensor:
    """Stack features of one shape on a new last axis, after a column of ones."""
    return torch.stack([torch.ones_like(features[0]), *features], -1)


def fit_glm(
    design: Tensor,
    targets: Tensor,
    weights: Tensor,
    prior: tuple[Tensor | tuple[float, ...], tuple[float, ...]],
    link: Literal["logit", "log"] = "logit",
    start: Tensor | float = 0.0,
) -> Tensor:
    """Return the likeliest (..., features) coefficients of logistic or Poisson regressions, by Newton's method.

    Args:
        design: (..., rows, features). Each position on the leading axes is a regression of its own.
        targets: (..., rows) shares for the link "logit", or counts for "log".
        weights: (..., rows). A row of weight 0 is left out.
        prior: The mean of each coefficient, and its standard deviation.
        link: The function of the target's mean that is linear in the features.
        start: What is added to that linear function.
    """
    design, targets, weights = design.double(), targets.double().nan_to_num(), weights.double()
    mean, std = (torch.as_tensor(each, dtype=torch.float64) for each in prior)
    line, precision = mean.expand(*design.shape[:-2], -1), std**-2
    for _ in range(_MOST_STEPS if design.numel() else 0):
        linear = start + (design @ line[..., None])[..., 0]
        fitted = linear.sigmoid() if link == "logit" else linear.exp()
        variance = fitted * (1 - fitted) if link == "logit" else fitted
        gradient = (design * (weights * (fitted - targets))[..., None]).sum(-2) + precision * (line - mean)
        hessian = design.mT @ (design * (weights * variance)[..., None]) + precision.diag()
        step = torch.linalg.solve(hessian, gradient[..., None])
        change = ((design @ step)[..., 0] * (weights > 0)).abs().amax(-1, keepdim=True)
        line = line - step[..., 0] / change.clamp(min=1)  # a longer step could overshoot
        if change.max() < 1e-3:
            break
    return line.float()


def fit_presence(evidence: Tensor, present: Tensor, unpredicted: Tensor) -> Tensor:
    """Fit the chance that an image holds a thing although it is not predicted, for `presence`.

    A confident miss looks like a true absence. So the chance starts from the share of all images that hold the thing,
    and only held-out images without that prediction can lower it. Evidence weaker than theirs lowers it no further.

    Args:
        evidence: (images, things), which rises with the chance, such as a class's highest log-odds in the image.
        present: (images, things) booleans: the image holds the thing.
        unpredicted: (images, things) booleans: the model does not predict it there.

    Returns:
        (3, things): the least evidence that counts, and the offset and slope of the log-odds.
    """
    count = unpredicted.sum(0)
    usual = (present.sum(0) + 0.5) / (len(present) + 1)
    start = (((present & unpredicted).sum(0) + usual) / (count + 1)).logit()
    centre = (evidence * unpredicted).sum(0) / count.clamp(min=1)
    floor = torch.cat([evidence.where(unpredicted, centre), centre[None]]).amin(0)
    design = with_offset((evidence - centre).T)
    offset, slope = fit_glm(design, present.T, unpredicted.T, _PRESENCE_PRIOR, start=start[:, None]).T
    slope = slope.clamp(min=0) * (count > 0)
    return torch.stack([floor, start + offset - slope * centre, slope])


def presence(evidence: Tensor, fitted: Tensor) -> Tensor:
    """Return the (images, things) chances that an image holds a thing which is not predicted in it."""
    return (fitted[1] + fitted[2] * torch.maximum(evidence, fitted[0])).sigmoid()
