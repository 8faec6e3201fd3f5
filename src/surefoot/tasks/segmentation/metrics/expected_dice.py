"""The Dice that a predicted mask can expect, estimated without its truth.

A case's Dice is the mean over the foreground classes that are in its truth or its prediction, and 1 if there is none.
A predicted class is expected to reach the soft Dice of its own probabilities (Borges et al. 2024). A class that is not
predicted scores 0 if it is in the image after all. Pixel probabilities cannot say how often that happens, because a
confident miss looks like a true absence, so `Presence` learns it from held-out images.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from surefoot.core.odds import top_class
from surefoot.tasks.segmentation.pixels import BAND_VALUES

_LEAST_PEAK = 1e-6
_FOLDS = 5
# The normal prior of the logistic fit's offset and slope, which is what remains where few classes go unpredicted.
_PRIOR_MEAN, _PRIOR_STD = (0.0, 0.5), (3.0, 0.5)


class ClassTotals(NamedTuple):
    """What the probabilities of each image's pixels come to for each class. Every field is (images, classes)."""

    predicted: Tensor  # the pixels that are predicted as the class
    overlap: Tensor  # its probability, summed over those pixels
    mass: Tensor  # its probability, summed over all pixels
    peak: Tensor  # its highest probability

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        """From (images, classes, *spatial) logits, a run of pixels at a time."""
        classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
        parts = []
        for run in logits.flatten(2).split(max(1, BAND_VALUES // len(classes)), dim=2):
            probs, is_top = run.softmax(1), (top_class(run) == classes).float()
            parts.append(cls(is_top.sum(2), (probs * is_top).sum(2), probs.sum(2), probs.amax(2)))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: "list[Self]") -> Self:
        """The totals of whole images, from those of their parts."""
        predicted, overlap, mass, peak = (torch.stack(column) for column in zip(*parts, strict=True))
        return cls(predicted.sum(0), overlap.sum(0), mass.sum(0), peak.amax(0))

    @property
    def peak_log_odds(self) -> Tensor:
        peak = self.peak.clamp(_LEAST_PEAK, 0.5)
        return (peak / (1 - peak)).log()

    def select(self, images: Tensor) -> Self:
        return type(self)(*(column[images] for column in self))


class Presence(NamedTuple):
    """How likely an image is to hold a class that was not predicted in it: a logistic function of the class's peak."""

    offsets: Tensor  # one for each class
    slope: Tensor

    @classmethod
    def fit(cls, totals: ClassTotals, present: Tensor, foreground: Tensor) -> Self:
        """Start each class at the share of the images that hold it, and fit one offset and slope for all classes.

        `present` says whether each image's truth holds each class, and `foreground` which classes count.
        """
        usual = ((present.sum(0).double() + 0.5) / (len(present) + 1)).logit()
        missing = (totals.predicted == 0) & foreground
        peaks, starts = totals.peak_log_odds[missing].double(), usual.expand_as(missing)[missing]
        design, held = torch.stack([torch.ones_like(peaks), peaks], 1), present[missing].double()
        prior, precision = peaks.new_tensor(_PRIOR_MEAN), peaks.new_tensor(_PRIOR_STD) ** -2
        line = prior
        for _ in range(50):  # Newton's method, in steps that are too short to overshoot far
            chances = (starts + design @ line).sigmoid()
            gradient = design.T @ (chances - held) + precision * (line - prior)
            hessian = design.T * (chances * (1 - chances)) @ design + precision.diag()
            step = torch.linalg.solve(hessian, gradient)
            if not len(design) or (change := (design @ step).abs().max()) < 1e-4:
                break
            line = line - step / change.clamp(min=1)
        return cls((usual + line[0]).float(), line[1].float())

    def chance(self, totals: ClassTotals) -> Tensor:
        return (self.offsets + self.slope * totals.peak_log_odds).sigmoid()


def expected_dice(totals: ClassTotals, foreground: Tensor, presence: Presence | None) -> Tensor:
    """One for each image. Without `presence`, a class that is not predicted is as likely as its likeliest pixel."""
    found = (totals.predicted > 0) & foreground
    dice = 2 * totals.overlap / (totals.mass + totals.predicted).clamp(min=1) * found
    missed = (totals.peak if presence is None else presence.chance(totals)) * (foreground & ~found)
    nothing_missed = (1 - missed).clamp(min=1e-12).log().sum(1).exp()
    return torch.where(found.any(1), dice.sum(1) / (found + missed).sum(1).clamp(min=1), nothing_missed)


def cross_fitted_expected_dice(totals: ClassTotals, present: Tensor, foreground: Tensor, blocks: Tensor) -> Tensor:
    """`expected_dice` of labelled images, each with a `Presence` that was fitted without its block."""
    expected = torch.empty(len(blocks), dtype=totals.mass.dtype)
    for fold in (blocks % _FOLDS).unique():
        own = blocks % _FOLDS == fold
        presence = Presence.fit(totals.select(~own), present[~own], foreground)
        expected[own] = expected_dice(totals.select(own), foreground, presence)
    return expected


def dice_by_class(hits: Tensor, true: Tensor, predicted: Tensor, foreground: Tensor) -> Tensor:
    """The real Dice, from counts of pixels. It is NaN for the background, and for a class that is in neither mask."""
    return (2 * hits / (true + predicted)).masked_fill(~foreground, torch.nan)
