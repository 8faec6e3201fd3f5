"""Tests whether images could be recovered from their features. If so, a guard must not store any image's features."""

import math

import torch
from torch import Tensor

_WIDEST_SHARE = 1 / 4  # features with this share of an image's values have room for the whole picture
_NARROWEST = 32  # fewer features than this cannot hold a picture
_EXPLAINED = 0.95  # the share of the downsampled images' variance from which they count as recovered
_MOST_ROWS = 500


def reveals_images(features: Tensor, downsampled: Tensor | None, image_values: float = math.inf) -> bool:
    """Judge (images, width) features by their width, and by how well a linear map turns them back into the images.

    Args:
        features: One vector for each image.
        downsampled: The same images, downsampled and flattened. None where there are no images.
        image_values: The number of values in a whole image, where that is known.
    """
    width = features.shape[1]
    if width >= _WIDEST_SHARE * image_values:
        return True
    if downsampled is None or width < _NARROWEST:
        return False
    inputs, targets = (each[:_MOST_ROWS].cpu().double() for each in (features, downsampled))
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    # Ridge regression with an intercept, whose leave-one-out residuals have a closed form.
    kernel = inputs @ inputs.T
    scale = kernel.diagonal().mean() + 1e-30
    inverse = torch.linalg.inv(kernel / scale + 1 + 1e-3 * torch.eye(len(kernel)))
    residuals = inverse @ targets / inverse.diagonal()[:, None]
    return bool(residuals.square().sum() < (1 - _EXPLAINED) * targets.square().sum())
