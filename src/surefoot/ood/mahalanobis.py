"""The Mahalanobis score."""

import torch
from torch import Tensor

from surefoot.core.predictions import FeatureSet
from surefoot.ood.features import FeatureScore, Tensors, principal_axes, unit

_PLENTY = 10  # with this many images for each feature, the covariance is no longer shrunk


class Mahalanobis(FeatureScore):
    """Minus the squared distance to the nearest class mean, under one covariance for all classes (Lee et al. 2018).

    Features are first scaled to length 1 (Müller and Hein 2025). With few images, the covariance is shrunk. `fit` needs
    the labels.

    Example:
        >>> import torch
        >>> from surefoot import ood
        >>> labels = torch.arange(200) % 2
        >>> features = torch.eye(8)[labels] + torch.randn(200, 8) / 20
        >>> fitted = ood.Mahalanobis().fit(features=features, labels=labels)
        >>> familiar, unknown = fitted.score_samples(features=torch.eye(8)[[0, 7]])
        >>> bool(familiar > unknown)
        True
    """

    name = "mahalanobis"
    needs_every_class = True
    keeps_features = True  # the mean of a class that has one image is that image's features

    @property
    def needs_labels(self) -> bool:
        return True

    def fit_features(self, reference: FeatureSet) -> Tensors:
        features = unit(reference.features)
        _, labels, counts = reference.labels.unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features) / counts[:, None]
        origin = features.mean(0)
        # Where classes are mostly single images, their covariance is unknown, and that of the whole set stands in.
        within = len(counts) <= len(features) / 2
        whitening = _whitening(features.sub_(means[labels] if within else origin))
        return {"origin": origin, "whitening": whitening, "centres": (means - origin) @ whitening}

    def score_features(self, fitted: Tensors, features: Tensor) -> Tensor:
        white, centres = (unit(features) - fitted["origin"]) @ fitted["whitening"], fitted["centres"]
        nearest = (2 * white @ centres.T - centres.square().sum(1)).argmax(1)
        return -(white - centres[nearest]).square().sum(1)


def _whitening(deviations: Tensor) -> Tensor:
    """Return the covariance to the power −1/2. With few images it is shrunk towards a sphere (Ledoit and Wolf 2004)."""
    count, width = deviations.shape
    squares, axes = principal_axes(deviations)
    identity = torch.eye(width, device=deviations.device)
    if not len(squares):
        return identity
    variances = squares / count
    sphere, size = variances.sum() / width, variances.square().sum()
    noise = (torch.linalg.vector_norm(deviations, dim=1).pow(4).mean() - size) / count
    share = (noise / (size - width * sphere.square()).clamp(min=1e-30)).clamp(0, 1)
    share *= max(0, 1 - count / (_PLENTY * width))
    floor = share * sphere + 1e-7 * variances[0]  # for directions in which nothing familiar varies
    return (axes * (((1 - share) * variances + floor).rsqrt() - floor.rsqrt())) @ axes.T + floor.rsqrt() * identity
