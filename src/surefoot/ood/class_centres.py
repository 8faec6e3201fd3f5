"""A linear discriminant analysis of embeddings: which class an image looks like, and how clearly."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ood.features import Tensors, principal_axes, unit

_SHRINKAGE = 0.6  # of the covariance within classes, towards a sphere
_TINY = 1e-12


class Likeness(NamedTuple):
    """How some embeddings lie among the classes' centres. Each tensor has an entry for each row."""

    label: Tensor  # the class whose centre is nearest
    agreement: Tensor  # the cosine with the centre of the model's answer, less the highest with any other
    distance: Tensor  # log(the distance to the nearest centre / the mean distance to all), with both squared
    angle: Tensor  # minus the highest cosine with a centre
    judged: Tensor  # booleans: the model's answer is a class that has a centre


def fit_centres(embeddings: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Fit the mean of each class that has rows, and one covariance, to (rows, width) embeddings scaled to length 1."""
    points, counts = unit(embeddings), labels.bincount(minlength=classes)
    means = points.new_zeros(classes, points.shape[1]).index_add_(0, labels, points) / counts.clamp(min=1)[:, None]
    squares, axes = principal_axes(points - means[labels])
    variances = squares / len(points)
    floor = _SHRINKAGE * variances.sum() / points.shape[1] + _TINY
    scales = ((1 - _SHRINKAGE) * variances + floor).rsqrt() - floor.rsqrt()
    whitening = (axes * scales) @ axes.T + floor.rsqrt() * torch.eye(points.shape[1], device=points.device)
    origin = points.mean(0)
    return {"origin": origin, "whitening": whitening, "centres": (means - origin) @ whitening, "present": counts > 0}


def whitened(fitted: Tensors, embeddings: Tensor) -> Tensor:
    """Return the (rows, width) embeddings in the space of the centres, where distances are Mahalanobis distances."""
    return (unit(embeddings) - fitted["origin"]) @ fitted["whitening"]


def likeness(fitted: Tensors, embeddings: Tensor, answers: Tensor) -> Likeness:
    """Compare (rows, width) embeddings with the centres. `answers` are the model's (rows,) classes."""
    points, centres, present = whitened(fitted, embeddings), fitted["centres"], fitted["present"]
    products, own_squares, centre_squares = points @ centres.T, points.square().sum(1), centres.square().sum(1)
    cosines = torch.where(present, products * (own_squares[:, None] * centre_squares + _TINY).rsqrt(), -1)
    distances = (own_squares[:, None] - 2 * products + centre_squares).clamp(min=_TINY)
    nearest, label = torch.where(present, distances, torch.inf).min(1)
    mean = (distances * present).sum(1) / present.sum().clamp(min=1)
    agreement = cosines.gather(1, answers[:, None])[:, 0] - cosines.scatter(1, answers[:, None], -1).amax(1)
    return Likeness(label, agreement, (nearest / mean).log(), -cosines.amax(1), present[answers])
