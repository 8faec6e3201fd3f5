"""The table from which a guard learns to judge whole images: a row for each labelled image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from surefoot.conformal.promises import ScoredAnswers
from surefoot.conformal.quantiles import FAR, conformal_threshold
from surefoot.core.columns import join_on_host
from surefoot.core.image_quality import ImageQuality
from surefoot.core.predictions import PerImage
from surefoot.data.loader import Loader
from surefoot.data.splits import has_stated_groups
from surefoot.tasks.deciders import Decider
from surefoot.tasks.image_decision import decide_images

_ROUNDING = 1e-3  # keeps the image that set a limit on the same side of it on every device


@dataclass(frozen=True)
class ImageTable:
    """Rows on the CPU, for a task whose images have many answers."""

    quality: ImageQuality
    images: PerImage
    positions: Tensor  # of each row's image
    loader: Loader
    groups: Tensor  # of each of the loader's images

    @classmethod
    def of(
        cls, quality: ImageQuality, batches: Sequence[Mapping[str, Tensor | None]], loader: Loader, groups: Tensor
    ) -> Self:
        """Join the batches, each of which has its `positions` and the fields of its `PerImage`."""
        columns = join_on_host(batches)
        positions = columns.pop("positions")
        return cls(quality, PerImage(**columns), positions, loader, groups)

    def among(self, images: Tensor) -> Self:
        """The rows of the loader's images that these booleans mark."""
        keep = images[self.positions]
        columns = (None if each is None else each[keep] for each in self.images)
        return replace(self, images=PerImage(*columns), positions=self.positions[keep])

    def without(self, fold: int) -> Self:
        """The rows of the images of the other folds."""
        return self.among(self.loader.folds != fold)

    def calibrated(self, decider: Decider) -> Decider:
        """The decider with its expected quality calibrated on these images."""
        assert self.images.summary is not None and self.images.truth is not None
        labelled = ~self.quality.real(self.images.truth, decider.tensors)[0].isnan()
        fitted = self.quality.fit(self.images.summary[labelled], self.images.truth[labelled], decider.tensors)
        return decider.with_tensors(fitted)

    def novelty_limit(self, share: float) -> float:
        """The novelty that only this share of familiar images exceeds. It is FAR if they are too few to tell."""
        if self.images.novelty is None or not share:
            return FAR
        return min(conformal_threshold(self.images.novelty, share) + _ROUNDING, FAR)

    def scores(self, decider: Decider) -> Tensor:
        """Each image's expected quality, on which a promise sets its threshold."""
        return decide_images(self.quality, decider, self.images).expected

    def share_accepted(self, decider: Decider) -> float:
        return float(decide_images(self.quality, decider, self.images).accepted.float().mean())

    def scored_answers(self, decider: Decider) -> ScoredAnswers:
        """The images that this decider accepts, each as one answer, for setting a threshold on their score."""
        decision = decide_images(self.quality, decider, self.images)
        labelled = wrong = torch.ones_like(decision.accepted)  # an image without labels is an unknown one
        if self.images.truth is not None:
            real, wrong = self.quality.real(self.images.truth, decider.tensors)
            labelled = ~real.isnan()
        scores, errors = (each[labelled].double().numpy() for each in (decision.expected, wrong))
        kept, positions = decision.accepted[labelled].numpy(), self.positions[labelled].numpy()
        columns = scores, errors, 1 - scores, np.ones(len(scores))
        return ScoredAnswers.of(
            columns, kept, positions, self.groups.numpy(), not has_stated_groups(self.loader.images)
        )
