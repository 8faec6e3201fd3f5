"""Testing whether a rate, such as the error, is higher in one slice of the images than in the rest.

Each group of images gives one rate inside the slice and one outside it, so that a patient with many images is still
one piece of evidence. The two sides are compared by the signed likelihood ratio of a quasi-binomial model (Wedderburn
1974). Where each group is one answer, that is the G-test of a 2×2 table. The rates of pixels or boxes vary less than
single answers do, and the model's dispersion allows for that.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FEWEST_GROUPS = 5  # on each side; fewer cannot show how much groups vary


@dataclass(frozen=True)
class Rates:
    """A rate in each image, as (N,) parts of (N,) wholes, with the number of each image's group."""

    parts: Array
    wholes: Array
    groups: Array

    def select(self, keep: Array) -> "Rates":
        return Rates(self.parts[keep], self.wholes[keep], self.groups[keep])

    def pooled(self, among: Array) -> float:
        """Return the rate over all the answers of the images that a mask marks, or NaN if they have none."""
        whole = self.wholes @ among
        return float(self.parts @ among / whole) if whole else math.nan

    def excess(self, inside: Array) -> float:
        """Return a z-score of how much higher the rate is in the images that a mask marks than in the others.

        It is 0 if the rate is not higher there, both pooled and by group, and NaN if the groups are too few to tell.
        """
        sides = self._by_group(inside), self._by_group(~inside)
        if min(map(len, sides)) < FEWEST_GROUPS:
            return math.nan
        if sides[0].mean() <= sides[1].mean() or self.pooled(inside) <= self.pooled(~inside):
            return 0.0
        # A small slice may vary little by chance, so it is taken to vary at least as much as the rest does.
        own, others = map(_dispersion, sides)
        others = others or own or 1.0
        sizes = np.array([len(sides[0]) / max(own, others), len(sides[1]) / others])
        means = np.array([side.mean() for side in sides])
        common = means @ sizes / sizes.sum()
        shares, expected = np.stack([means, 1 - means]), np.array([[common], [1 - common]])
        deviance = 2 * (shares * np.log((shares / expected).clip(min=1e-300))).sum(0) @ sizes
        # Wallace's (1959) conversion from Student's t, since the dispersion is an estimate.
        freedom = sum(map(len, sides)) - 2
        return math.sqrt(freedom * math.log1p(max(0.0, deviance) / freedom)) * (8 * freedom + 1) / (8 * freedom + 3)

    def _by_group(self, among: Array) -> Array:
        parts, wholes = (np.bincount(self.groups[among], each[among]) for each in (self.parts, self.wholes))
        return np.clip(parts[wholes > 0] / wholes[wholes > 0], 0, 1)


def critical_score(risk: float, tests: int = 1) -> float:
    """Return the z-score that any of so many tests exceeds by chance with at most this probability (Bonferroni)."""
    return -NormalDist().inv_cdf(risk / max(1, tests))


def _dispersion(rates: Array) -> float:
    """Return the rates' variance as a share of that of single answers with their mean, or 0 if they are all alike."""
    mean, variance = rates.mean(), rates.var(ddof=1)
    return min(1.0, variance / (mean * (1 - mean))) if variance > 1e-12 else 0.0
