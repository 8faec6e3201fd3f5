"""NMS for oriented boxes, as YOLO does it: Fast NMS (Bolya et al. 2019) by ProbIoU (Llerena et al. 2021)."""

import torch
from torch import Tensor

_BLOCK = 512  # so many boxes are compared with the stronger ones at a time
_TINY = 1e-30


def oriented_nms(points: Tensor, labels: Tensor, least_overlap: float, most: int) -> Tensor:
    """Return the positions of up to `most` boxes that no stronger box of their class overlaps, kept or not.

    Args:
        points: (boxes, 4, 2) corners, in order of falling score. Stretching an axis changes no overlap.
        labels: (boxes,) classes.
        least_overlap: The ProbIoU above which one box suppresses another.
        most: How many boxes are wanted.
    """
    centres = points.mean(1)
    reach = points - centres[:, None]
    # Each box is taken as the Gaussian with the mean and covariance of a point that is spread evenly over it.
    gaussians = torch.cat([centres, (reach.mT @ reach / 12).flatten(1)[:, [0, 3, 1]]], 1)
    places, kept = torch.arange(len(points)), labels[:0]
    for block in places.split(_BLOCK):
        stronger, weaker = ((labels[:, None] == labels[block]) & (places[:, None] < block)).nonzero().unbind(1)
        beaten = weaker[_probiou(gaussians[stronger], gaussians[block[weaker]]) > least_overlap]
        kept = torch.cat([kept, block[beaten.bincount(minlength=len(block)) == 0]])
        if len(kept) >= most:
            break
    return kept[:most]


def _probiou(first: Tensor, second: Tensor) -> Tensor:
    """One minus the Hellinger distance between Gaussians. Each row is x, y, their variances and their covariance."""
    (x, y), mean = (first[:, :2] - second[:, :2]).unbind(1), (first + second) / 2
    distance = (mean[:, 3] * x**2 + mean[:, 2] * y**2 - 2 * mean[:, 4] * x * y) / _determinant(mean) / 8
    shared = ((_determinant(first) * _determinant(second)).sqrt() / _determinant(mean)).sqrt() * (-distance).exp()
    return 1 - (1 - shared).clamp(min=0).sqrt()


def _determinant(gaussians: Tensor) -> Tensor:
    return (gaussians[:, 2] * gaussians[:, 3] - gaussians[:, 4] ** 2).clamp(min=_TINY)
