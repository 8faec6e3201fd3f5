"""Whether new images still look like those that the guard was calibrated on, and how well it will do on them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

FEWEST_IMAGES = 10
_LEVEL = 0.01  # of a false alarm, for all signals together
# The calibration images went through the guard's cross-fitted twins, so a small gap is no sign of drift.
_ALLOWANCE = 0.05
_QUANTILES = 1000
_TITLES = {"weight": "the number of boxes", "least confidence": "the confidence of the least sure pixels"}


class Signals:
    """Gathers a few numbers for each image, a batch at a time."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, signals: Mapping[str, Tensor]) -> None:
        for name, values in signals.items():
            self._parts[name].append(values.float())

    def joined(self) -> dict[str, Tensor]:
        return {name: torch.cat(parts) for name, parts in self._parts.items()}


def baseline_of(signals: Mapping[str, Tensor], groups: int) -> dict[str, Tensor]:
    """Each signal's quantiles, and the number of independent images behind them."""
    baseline = {"groups": torch.tensor(groups)}
    for name, values in signals.items():
        kept = min(len(values), _QUANTILES)
        baseline[name] = values.sort().values[(torch.arange(kept) * 2 + 1) * len(values) // (2 * kept)]
    return baseline


@dataclass(frozen=True)
class Survey:
    """Of a set of images, without their labels."""

    images: int
    quality: str  # what is estimated
    estimate: float  # NaN where there are no answers
    drifted: bool | None  # None where the images are too few to tell
    changes: tuple[str, ...] = ()  # as in "confidence is lower"

    def __str__(self) -> str:
        estimate = "" if math.isnan(self.estimate) else f"Estimated {self.quality}: {self.estimate:.1%}. "
        if self.drifted is None:
            return f"{estimate}Drift cannot be judged on fewer than {FEWEST_IMAGES} images."
        if not self.drifted:
            return f"{estimate}No drift from the calibration data was found."
        return (
            f"{estimate}The images have drifted from the calibration data: {', and '.join(self.changes)}. "
            "The guard's promise does not cover them, and the estimate may be too high."
        )


def survey(signals: Mapping[str, Tensor], baseline: Mapping[str, Tensor], quality: str) -> Survey:
    """A two-sample Kolmogorov-Smirnov test of each signal, with Bonferroni's correction."""
    confidence = signals["confidence"].double()
    images, weights = len(confidence), signals.get("weight", torch.ones_like(confidence))
    estimate = float((confidence * weights).sum() / weights.sum())
    if images < FEWEST_IMAGES:
        return Survey(images, quality, estimate, None)
    names = sorted(signals.keys() & baseline.keys())
    chance = math.sqrt(math.log(2 * len(names) / _LEVEL) / 2 * (1 / images + 1 / int(baseline["groups"])))
    gaps = {name: _gap(signals[name], baseline[name]) for name in names}
    changes = tuple(
        f"{_TITLES.get(name, name)} is {'lower' if gap > 0 else 'higher'}"
        for name, gap in gaps.items()
        if abs(gap) > chance + _ALLOWANCE
    )
    return Survey(images, quality, estimate, bool(changes), changes)


def _gap(values: Tensor, reference: Tensor) -> float:
    """The widest between the two cumulative distributions; positive where the values are the lower."""
    points = torch.cat([values, reference])
    own, theirs = (
        torch.searchsorted(each.sort().values, points, right=True) / len(each) for each in (values, reference)
    )
    return float((own - theirs)[(own - theirs).abs().argmax()])
