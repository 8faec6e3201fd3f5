"""Finding slices of the images on which a model is weak, without being told where to look.

The candidates are the extremes of a few properties, such as brightness, clusters of the images' features, and the true
classes. They are made without knowing which answers are wrong. A candidate is reported if its error stands out on one
half of the groups, does so again on the other half, and is significant on the whole set after allowing for the number
of candidates. That last test bounds the chance of a false report.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import to_device
from surefoot.metrics.disparity import Array, Rates, critical_score

# For each property, what the images with its lowest and with its highest values are called.
PROPERTIES = {
    "brightness": ("darkest", "brightest"),
    "sharpness": ("blurriest", "sharpest or noisiest"),
    "size": ("smallest", "largest"),
}
FEWEST_IMAGES = 100
MOST_OF_A_SLICE = 2 / 3

_RISK, _RISK_IN_A_HALF = 0.05, 0.1
_SHARES = (0.05, 0.1, 0.25)
_LARGE_CLUSTERS, _SMALLEST_CLUSTER = (5, 10), 25  # the values of k, and a number of images
_COMPONENTS, _FITTED_ON, _STEPS, _REFINEMENTS = 32, 4000, 12, 12
_LEAST_RATIO = 1.5  # of a slice's error to the rest's; in a large set, far smaller differences are significant
_MOST_FOUND, _MOST_CLASSES = 4, 2  # classes are counted apart, since nearly every model has some weak ones
_SMALLEST_CLASS = 0.025  # a share of the images
_SHARPNESS_SIDE, _WIDEST = 256, 256  # of the centre crop that is measured, and of the features that are kept


@dataclass(frozen=True)
class Candidate:
    """Some images that might be a weak slice."""

    by: str  # a key of `PROPERTIES`, "cluster" or "class"
    name: str  # such as "darkest 5%", or the name of the class; empty for a cluster
    inside: Array  # (N,) booleans


def colour_and_sharpness(images: Tensor) -> Tensor:
    """Return (N, 4): the mean red, green and blue of (N, channels, *spatial) images, and their sharpness.

    Sharpness is the energy of the second differences over that of the first, which does not depend on the contrast.
    """
    plane = _in_colour(images)
    top, left = (max(0, side - _SHARPNESS_SIDE) // 2 for side in plane.shape[2:])
    grey = plane[..., top : top + _SHARPNESS_SIDE, left : left + _SHARPNESS_SIDE].mean(1)
    first = [grey.diff(dim=axis) for axis in (1, 2)]
    second = [each.diff(dim=axis) for axis, each in enumerate(first, 1)]
    slopes, bends = (torch.hypot(*(each.flatten(1).norm(dim=1) for each in pair)) for pair in (first, second))
    return torch.column_stack([plane.mean((2, 3)), bends / slopes.clamp(min=1e-9)])


def thumbnails(images: Tensor) -> Tensor:
    """Return each image's colours on a 4×4 grid, as (N, 48). They stand in where a model has no features."""
    return functional.avg_pool2d(functional.interpolate(_in_colour(images), (32, 32)), 8).flatten(1)


def narrowed(features: Tensor) -> Tensor:
    """Project wide features at random, which roughly keeps their distances."""
    width = features.shape[1]
    return features.float() if width <= _WIDEST else features.float() @ _projection(width, features.device)


@lru_cache(maxsize=2)
def _projection(width: int, device: torch.device) -> Tensor:
    return to_device(torch.randn(width, _WIDEST, generator=torch.Generator().manual_seed(0)) / width**0.5, device)


def _in_colour(images: Tensor) -> Tensor:
    """Return (N, 3, height, width). A volume gives its middle slice."""
    plane = images if images.dim() == 4 else images[:, :, images.shape[2] // 2]
    return plane[:, :3] if plane.shape[1] >= 3 else plane[:, :1].expand(-1, 3, -1, -1)


def candidates(measured: Tensor, areas: Tensor, features: Tensor, seed: int) -> list[Candidate]:
    """List the slices to try, from the images' `colour_and_sharpness`, their (N,) areas and (N, width) features."""
    colours = measured[:, :3]
    properties = {"size": areas, "brightness": colours.mean(1), "sharpness": measured[:, 3]}  # enlarged images blur too
    return [*_extremes({by: each.numpy() for by, each in properties.items()}), *_clusters(features, colours, seed)]


def class_candidates(labels: Array, classes: Sequence[str]) -> list[Candidate]:
    """List the images of each class that is large enough to test. Clusters follow a class only roughly."""
    is_large = np.bincount(labels) >= max(_SMALLEST_CLUSTER, _SMALLEST_CLASS * len(labels))
    return [Candidate("class", classes[number], labels == number) for number in np.flatnonzero(is_large).tolist()]


def _extremes(properties: Mapping[str, Array]) -> Iterator[Candidate]:
    """Yield the images at either end of each property. Equal values stay together."""
    for by, values in properties.items():
        for word, signed in zip(PROPERTIES[by], (values, -values), strict=True):
            counts = {0}
            for share in _SHARES:
                edge = np.quantile(signed, share, method="lower")
                inside = signed <= edge if (signed <= edge).mean() <= 2 * share else signed < edge
                if (count := int(inside.sum())) not in counts:
                    counts.add(count)
                    yield Candidate(by, f"{word} {max(0.01, inside.mean()):.0%}", inside)


def _clusters(features: Tensor, colours: Tensor, seed: int) -> Iterator[Candidate]:
    """Yield large and small clusters of the images, from their (N, width) features and their (N, 3) mean colours.

    The large ones are those of k-means, and mostly follow the classes. A small one often cuts across classes, as images
    with a stamp or a tint do, and k-means would split it up or blend it in. So the features are whitened, which lets
    such minor directions count, and each small cluster is the images that lie furthest in the direction of a centre.
    """
    generator = torch.Generator().manual_seed(seed)
    sample = torch.randperm(len(features), generator=generator)[:_FITTED_ON]
    components = _principal_components(features, sample)
    points = functional.normalize(components)
    for count in (count for count in _LARGE_CLUSTERS if count * _SMALLEST_CLUSTER <= len(points)):
        nearest = (points @ _k_means(points[sample], count, generator).T).argmax(1).numpy()
        yield from (Candidate("cluster", "", nearest == number) for number in np.unique(nearest))
    parts = components, _principal_components(colours, sample)
    points = torch.column_stack([each / (each.std(0) + 1e-3 * each.std() + 1e-12) for each in parts])
    fitted, share = points[sample], max(_SHARES[0], _SMALLEST_CLUSTER / len(points))
    centres = _k_means(functional.normalize(fitted), round(2 / share), generator)
    for _ in range(_REFINEMENTS):
        centres = fitted[(centres @ fitted.T).topk(round(share * len(fitted)), sorted=False).indices].mean(1)
    along = (centres @ points.T).numpy()
    members = torch.from_numpy(along > np.quantile(along, 1 - share, axis=1, keepdims=True)).float()
    repeats = ((members @ members.T).tril(-1) > 0.8 * members.sum(1)).any(1)
    yield from (Candidate("cluster", "", inside) for inside in members[~repeats & members.any(1).bool()].bool().numpy())


def _principal_components(values: Tensor, sample: Tensor) -> Tensor:
    values = values.float().nan_to_num(0, 0, 0)
    centred = values - values[sample].mean(0)
    return centred @ torch.linalg.eigh(centred[sample].T @ centred[sample]).eigenvectors[:, -_COMPONENTS:]


def _k_means(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return the centres of spherical k-means, started by k-means++."""
    chosen, gaps = [], torch.ones(len(points))
    for _ in range(count):
        chosen.append(int(torch.multinomial(gaps.clamp(min=1e-9), 1, generator=generator)))
        gaps = gaps.minimum(1 - points @ points[chosen[-1]])
    centres = points[chosen]
    for _ in range(_STEPS):
        nearest = torch.from_numpy((points @ centres.T).numpy().argmax(1))
        centres = functional.normalize((centres * 1e-3).index_add_(0, nearest, points))
    return centres


def likeness(cluster: Candidate, tried: list[Candidate]) -> str:
    """Name the smallest extreme, such as "darkest 10%", that holds most of a cluster. It is empty if none does."""
    extremes = (each for each in tried if each.by in PROPERTIES)
    holding = [each for each in extremes if each.inside[cluster.inside].mean() >= MOST_OF_A_SLICE]
    return min(holding, key=lambda each: each.inside.sum()).name if holding else ""


def weak_slices(errors: Rates, tried: list[Candidate], first_half: Array) -> list[Candidate]:
    """Return the candidates that are confirmed to be weak, the clearest first and classes last, without repeats.

    Args:
        errors: Each image's wrong answers, all its answers, and its group.
        tried: Candidates that were made without knowing which answers are wrong.
        first_half: (N,) booleans that mark the half of the groups on which slices are found.
    """
    halves = [(errors.select(half), half) for half in (first_half, ~first_half)]
    in_a_half, in_all = critical_score(_RISK_IN_A_HALF), critical_score(_RISK, len(tried))
    scored = []
    for candidate in tried:
        inside = candidate.inside
        matters = inside.mean() <= 0.5 and errors.pooled(inside) >= _LEAST_RATIO * errors.pooled(~inside)
        is_confirmed = matters and all(rates.excess(inside[half]) > in_a_half for rates, half in halves)
        if is_confirmed and (score := errors.excess(inside)) > in_all:
            scored.append((score, candidate))
    named = [candidate for _, candidate in scored if candidate.name]
    found: list[Candidate] = []
    covered = np.zeros(len(first_half), bool)
    for _, candidate in sorted(scored, key=lambda pair: -pair[0]):
        # Of two slices that are much the same, the one that a word describes is reported.
        if not candidate.name and any(_are_alike(candidate.inside, each.inside) for each in named):
            continue
        # It must still stand out among the images that no clearer slice holds.
        if errors.select(~covered).excess(candidate.inside[~covered]) > in_all:
            found.append(candidate)
            covered |= candidate.inside
    classes, others = ([each for each in found if (each.by == "class") == wanted] for wanted in (True, False))
    return others[:_MOST_FOUND] + classes[:_MOST_CLASSES]


def _are_alike(first: Array, second: Array) -> bool:
    return bool((first & second).sum() >= MOST_OF_A_SLICE * max(first.sum(), second.sum()))
