"""Accepting or referring a whole image by its expected quality. The promise, the report and `predict` all use this."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.core.estimator import Estimator
from surefoot.core.image_quality import ImageQuality
from surefoot.core.predictions import PerImage

_OTHER_THRESHOLDS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9)  # the report shows what each of these would accept


class ImageDecision(NamedTuple):
    """The decision on N images. Each field has the shape (N,)."""

    expected: Tensor
    accepted: Tensor
    unfamiliar: Tensor

    def as_fields(self, expected_name: str) -> dict[str, Tensor]:
        """Name the three as a guard's answers and its exported graph do."""
        return {expected_name: self.expected, "image_accepted": self.accepted, "image_unfamiliar": self.unfamiliar}


def judges_images(decider: Estimator) -> bool:
    """Say whether a guard's last stage decides on whole images. That of a guard of version 0.2.0 does not."""
    return "min_quality" in decider.tensors


def least_accepted(decider: Estimator) -> Tensor:
    """Return the least expected quality that is accepted: the user's, or the one that a promise on images needs."""
    tensors = decider.tensors
    return torch.maximum(tensors["min_quality"], tensors["score"]) if "by_image" in tensors else tensors["min_quality"]


def decide_images(quality: ImageQuality, decider: Estimator, images: PerImage) -> ImageDecision:
    """Accept the images whose expected quality is high enough, unless they are unfamiliar. It is plain torch."""
    assert images.summary is not None
    decider = decider.on(images.summary.device)
    expected = quality.expected(images.summary, decider.tensors)
    unfamiliar = torch.zeros_like(expected, dtype=torch.bool)
    if images.novelty is not None:
        unfamiliar = images.novelty > decider.tensors["image_novelty"]
    return ImageDecision(expected, (expected >= least_accepted(decider)) & ~unfamiliar, unfamiliar)


def image_ratios(quality: ImageQuality, decider: Estimator, images: PerImage) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the guard's metrics on whole images, each as (N,) numerators and denominators that are to be summed."""
    decision = decide_images(quality, decider, images)
    every, ratios = torch.ones_like(decision.expected), {}
    if images.novelty is not None:
        ratios["images_unfamiliar"] = decision.unfamiliar.float(), every
    others = {f":{least:g}": (decision.expected >= least) & ~decision.unfamiliar for least in _OTHER_THRESHOLDS}
    accepted = {suffix: each.float() for suffix, each in {"": decision.accepted, **others}.items()}
    ratios |= {f"images_answered{suffix}": (each, every) for suffix, each in accepted.items()}
    if images.truth is None:
        return ratios
    real, wrong = quality.real(images.truth, decider.tensors)

    def mean(values: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        return values.float().nan_to_num() * among, among * ~real.isnan()

    ratios["images_wrong"] = mean(wrong, every)
    ratios |= {f"image_error{suffix}": mean(wrong, each) for suffix, each in accepted.items()}
    if quality.metric:
        ratios |= {f"answered_{quality.metric}{suffix}": mean(real, each) for suffix, each in accepted.items()}
        ratios[f"referred_{quality.metric}"] = mean(real, 1 - accepted[""])
    return ratios
