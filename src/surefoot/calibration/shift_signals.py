"""Two signs that an image is shifted, which the shift-aware calibrator reads.

One is its distance from the prototype, the mean clean image, of the class that it was given. The other is how far its
texture, measured by the standard deviations of early channels, lies from that of clean images of any class.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.seeds import normal

_RANK = 64  # the number of principal axes that prototypes are fitted along
_SHORTEST = 0.01  # a flat image has no direction, and its rounding errors must not be blown up into one
_SHRINKAGE = 0.02  # of the covariance, towards a sphere
_NO_CENTRE = -1e30  # the nearness of a class that has no prototype
_STD_FLOOR = 0.05  # this share of a layer's mean std is added, so that a silent channel has a logarithm
_TEXTURE_SHRINKAGE = 0.5  # added to the eigenvalues of the textures' correlation matrix


def fit_prototypes(vectors: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Fit a linear discriminant analysis to (rows, width) vectors, scaled to length 1, along their principal axes.

    A class without rows gets no centre.
    """
    if not len(labels):
        shapes = {"projection": (1, vectors.shape[1]), "offset": (1,), "centres": (classes, 1)}
        return {name: torch.zeros(shape) for name, shape in shapes.items()} | {
            "lengths": torch.full((classes,), _NO_CENTRE)
        }
    vectors = functional.normalize(vectors, eps=_SHORTEST)
    origin = vectors.mean(0)
    axes = _main_axes(vectors.sub_(origin))
    points = vectors @ axes
    counts = labels.bincount(minlength=classes)
    centres = points.new_zeros(classes, points.shape[1]).index_add_(0, labels, points) / counts.clamp(min=1)[:, None]
    variances, turn = torch.linalg.eigh((points - centres[labels]).T.cov(correction=0).reshape(axes.shape[1], -1))
    whitening = turn * (variances.clamp(min=0) + _SHRINKAGE * variances.mean() + 1e-10).rsqrt()
    centres = centres @ whitening
    projection = axes @ whitening
    return {
        "projection": projection.T.contiguous(),
        "offset": -origin @ projection,
        "centres": 2 * centres,
        "lengths": torch.where(counts > 0, -centres.square().sum(1), _NO_CENTRE),
    }


def prototype_distances(fitted: Mapping[str, Tensor], vectors: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared Mahalanobis distance to the answer's centre, and its excess over that to the nearest other.

    `answers` and both results are (rows, 1), and the results are on logarithmic scales. They are NaN where the
    answer's class has no centre, or no other class has one.
    """
    points = functional.linear(functional.normalize(vectors, eps=_SHORTEST), fitted["projection"], fitted["offset"])
    nearness = functional.linear(points, fitted["centres"], fitted["lengths"])
    own = nearness.gather(1, answers)
    other = nearness.scatter(1, answers, _NO_CENTRE).amax(1, keepdim=True)
    own = torch.where(torch.minimum(own, other) > _NO_CENTRE / 2, own, torch.nan)
    distance = (points.square().sum(1, keepdim=True) - own).clamp(min=1e-3)
    return torch.where(own.isnan(), own, distance.log()), ((other - own) / 4).asinh()


def _main_axes(centred: Tensor) -> Tensor:
    """Approximate the principal axes by power iteration. An exact decomposition of wide features is far slower."""
    width = centred.shape[1]
    if width <= _RANK:
        return torch.eye(width)
    axes = normal(torch.zeros(1, dtype=torch.int64), (width, _RANK))[0]
    for _ in range(3):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes


def fit_texture(channel_stds: Tensor) -> dict[str, Tensor]:
    """Fit one Gaussian to the logarithms of (rows, layers, channels) standard deviations."""
    floor = _STD_FLOOR * channel_stds.mean((0, 2))[:, None] + 1e-6
    logs = (channel_stds + floor).log().flatten(1)
    centre, scale = logs.mean(0), logs.std(0, correction=0)
    scale = scale + _STD_FLOOR * scale.mean() + 1e-3
    variances, axes = torch.linalg.eigh(((logs - centre) / scale).T.cov(correction=0))
    whitening = axes * (variances + _TEXTURE_SHRINKAGE).rsqrt() / scale[:, None]
    return {"floor": floor, "centre": centre, "whitening": whitening.T.contiguous()}


def texture_distance(fitted: Mapping[str, Tensor], channel_stds: Tensor) -> Tensor:
    """Return (rows, 1) logarithms of the squared Mahalanobis distance, divided by the number of channels."""
    points = functional.linear(
        (channel_stds + fitted["floor"]).log().flatten(1) - fitted["centre"], fitted["whitening"]
    )
    return points.square().mean(1, keepdim=True).clamp(min=1e-3).log()
