"""Training that discourages overconfidence: label smoothing, mixup and the focal loss.

Each is a key of the [training] table, which changes every network that a run trains. Each is also a method, which
trains one network in that way to be compared with the others. With the target q and the probabilities p, the loss is

    - sum over the classes of q (1 - p)^gamma log p

Label smoothing (Szegedy et al. 2016) sets q to 1 - epsilon on the true class, plus epsilon / K on all K classes.
The focal loss (Lin et al. 2017; Mukhoti et al. 2020) has gamma above 0. Mixup (Zhang et al. 2018) blends pairs of
images, and their losses, in a ratio that is drawn from Beta(alpha, alpha) for each batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.distributions import Beta

from surefoot.core.errors import InputError
from surefoot.core.images import Batch
from surefoot.core.options import Options
from surefoot.core.pipeline import Raw
from surefoot.core.task import Criterion, Task
from surefoot.predictors.head import labelled_mean, of_label
from surefoot.predictors.method import BaseMethod, Resources, Training
from surefoot.predictors.training import TrainingOptions

_NO_PAIRS = "it blends the images of a batch, so training.batch_size must be 2 or more"


class LossOptions(TrainingOptions):
    """The [training] table, with the keys that change the loss. At 0, each is off."""

    label_smoothing: float = Field(0.0, ge=0, lt=1)  # epsilon
    mixup: float = Field(0.0, ge=0)  # alpha
    focal_gamma: float = Field(0.0, ge=0)

    def check(self, task: Task) -> None:
        for key in ("label_smoothing", "mixup", "focal_gamma"):
            if getattr(self, key) and not task.takes_heads:
                raise InputError(
                    f"training.{key} is for classifiers and segmenters, not for {task.profile.task}. Leave it out."
                )
        if self.mixup and self.batch_size < 2:
            raise InputError(f"training.mixup cannot be used: {_NO_PAIRS}.")

    def criterion(self) -> Criterion | None:
        if not (self.label_smoothing or self.focal_gamma):
            return None
        return partial(_smoothed_focal_loss, self.label_smoothing, self.focal_gamma)

    def step_loss(self, batch: Batch, forward: Callable[[Any], Raw], loss: Callable[[Raw, Batch], Tensor]) -> Tensor:
        if not self.mixup:
            return super().step_loss(batch, forward, loss)
        assert batch.images is not None
        # The ratio is drawn on the device, so that a CUDA graph draws it anew in each step.
        alpha = torch.full((), self.mixup, device=batch.images.device)
        share = Beta(alpha, alpha, validate_args=False).sample()
        # The batch is in random order already, so each image's neighbour is a random partner.
        targets = batch.targets
        partners = targets.roll(1, 0) if isinstance(targets, Tensor) else [targets[-1], *targets[:-1]]
        raw = forward(share * batch.images + (1 - share) * batch.images.roll(1, 0))
        return share * loss(raw, batch) + (1 - share) * loss(raw, replace(batch, targets=partners))


def _smoothed_focal_loss(epsilon: float, gamma: float, logits: Tensor, _: Tensor, labels: Tensor) -> Tensor:
    def terms(log_probs: Tensor) -> Tensor:
        # At p = 1, a gamma below 1 would give the power an infinite gradient.
        return -log_probs * (-log_probs.expm1()).clamp(min=1e-12).pow(gamma) if gamma else -log_probs

    log_probs = logits.float().log_softmax(1)
    losses = terms(of_label(log_probs, labels))
    return labelled_mean(losses.lerp(terms(log_probs).mean(1), epsilon) if epsilon else losses, labels)


class SmoothingOptions(Options):
    """The [label_smoothing] table of a study file, for the method."""

    epsilon: float = Field(0.1, gt=0, lt=1)


class MixupOptions(Options):
    """The [mixup] table of a study file, for the method."""

    alpha: float = Field(0.2, gt=0)


class FocalOptions(Options):
    """The [focal_loss] table of a study file, for the method."""

    gamma: float = Field(3.0, gt=0)


@dataclass(frozen=True, kw_only=True)
class _WithKey(Training):
    """The usual training, with one key of [training] set to the one value in the method's own table."""

    key: str
    table: type[Options]
    in_audits: bool = True

    def options(self, run: Resources) -> TrainingOptions:
        (value,) = run.options(self.table).model_dump().values()
        return super().options(run).model_copy(update={self.key: value})


class LabelSmoothing(BaseMethod):
    name = "label-smoothing"
    description = "trained on smoothed labels"
    tables = MappingProxyType({"training": LossOptions, "label_smoothing": SmoothingOptions})
    training = _WithKey(name, key="label_smoothing", table=SmoothingOptions)
    needs = ("model", "layers", "class scores")


class Mixup(BaseMethod):
    name = "mixup"
    description = "trained on blended pairs of images"
    tables = MappingProxyType({"training": LossOptions, "mixup": MixupOptions})
    training = _WithKey(name, key="mixup", table=MixupOptions)
    needs = ("model", "layers", "class scores")

    def why_unavailable(self, run: Resources) -> str:
        return _NO_PAIRS if run.options(TrainingOptions).batch_size < 2 else ""


class FocalLoss(BaseMethod):
    name = "focal-loss"
    description = "trained with the focal loss"
    tables = MappingProxyType({"training": LossOptions, "focal_loss": FocalOptions})
    training = _WithKey(name, key="focal_gamma", table=FocalOptions)
    needs = ("model", "layers", "class scores")


METHODS = LabelSmoothing(), Mixup(), FocalLoss()
