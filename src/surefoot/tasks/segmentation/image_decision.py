"""Accepting or referring a whole image by its expected Dice. The report and `predict` both use `decide_images`."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.estimator import Estimator
from surefoot.core.predictions import Predictions
from surefoot.tasks.segmentation.metrics.expected_dice import ClassTotals, DiceCalibration, expected_dice

THRESHOLD = "least_expected_dice"  # the name of the decider's tensor
_OTHER_THRESHOLDS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9)  # the report shows what each of these would accept


class ImageDecision(NamedTuple):
    """The decision on a batch of images. Each field has the shape (N,)."""

    expected_dice: Tensor
    image_accepted: Tensor
    image_unfamiliar: Tensor


def unfamiliar_share(output: Predictions, decider: Estimator) -> Tensor:
    """The share of each image's pixels that are more novel than the decider accepts."""
    if output.novelty is None:
        return torch.zeros_like(output.logits.flatten(1)[:, 0])
    too_novel = (output.novelty > decider.on(output.logits.device).tensors["novelty"]).float()
    return too_novel.flatten(1).mean(1) if too_novel.dim() > 1 else too_novel


def decide_images(totals: ClassTotals, unfamiliar: Tensor, foreground: Tensor, decider: Estimator) -> ImageDecision:
    """Accept the images whose expected Dice reaches the threshold, unless most of their pixels are unfamiliar."""
    tensors = decider.on(unfamiliar.device).tensors
    stored = {name: tensors[name] for name in DiceCalibration._fields if name in tensors}
    calibration = DiceCalibration(**stored) if stored else None
    expected = expected_dice(totals, to_device(foreground, unfamiliar.device), calibration)
    is_unfamiliar = unfamiliar > 0.5
    return ImageDecision(expected, (expected >= tensors.get(THRESHOLD, 0)) & ~is_unfamiliar, is_unfamiliar)


def image_ratios(decision: ImageDecision, dice: Tensor | None, decider: Estimator) -> dict[str, tuple[Tensor, Tensor]]:
    """Return a numerator and a denominator for each image and metric, as `Task.image_metrics` describes.

    `dice` is each image's real Dice, or NaN if its mask is all void. It is None for unlabelled images.
    """
    accepted = decision.image_accepted.float()
    every = torch.ones_like(accepted)
    ratios = {"images_answered": (accepted, every), "min_expected_dice": (every * decider.tensors[THRESHOLD], every)}
    if dice is None:
        return ratios
    labelled, known_dice = ~dice.isnan(), dice.nan_to_num()

    def mean_dice(among: Tensor) -> tuple[Tensor, Tensor]:
        return known_dice * among, among * labelled

    ratios |= {"answered_dice": mean_dice(accepted), "referred_dice": mean_dice(1 - accepted)}
    for least in _OTHER_THRESHOLDS:
        passes = ((decision.expected_dice >= least) & ~decision.image_unfamiliar).float()
        ratios |= {f"images_answered:{least:g}": (passes, every), f"answered_dice:{least:g}": mean_dice(passes)}
    return ratios
