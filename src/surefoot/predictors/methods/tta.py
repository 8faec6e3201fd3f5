"""Test-time augmentation: the mean of a network's answers for an image and for its mirror images.

Maps and boxes are mirrored back before they are merged. Nothing inside the model is touched, so it also serves ONNX
files and plain functions.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from torch import Tensor

from surefoot.core.options import Options
from surefoot.core.pipeline import Raw
from surefoot.predictors.method import PLAIN, BaseMethod, Costs, Resources
from surefoot.predictors.network import DerivedPredictor, Forward, NetworkPredictor
from surefoot.predictors.options import split_at_commas

_AXES = {"horizontal": -1, "vertical": -2, "depth": -3}


class AugmentationOptions(Options):
    """The [tta] table of a study file. Every combination of the flips is a view, so three flips make eight passes."""

    flips: Annotated[tuple[Literal["horizontal", "vertical", "depth"], ...], BeforeValidator(split_at_commas)] = Field(
        ("horizontal",), min_length=1
    )

    @property
    def views(self) -> list[list[int]]:
        """The axes that each view mirrors. The first view is the image as it is."""
        axes = [axis for name, axis in _AXES.items() if name in self.flips]
        return [list(view) for count in range(len(axes) + 1) for view in combinations(axes, count)]


class MirroredPredictor(DerivedPredictor):
    """Runs its network once for each of `settings["views"]`."""

    name = "tta"

    def outputs(self, forward: Forward, images: Tensor) -> Iterable[Raw]:
        for axes in map(tuple, self.settings["views"]):
            yield self.task.flipped_back(forward(images.flip(axes) if axes else images), axes)


class Augmentation(BaseMethod):
    name = "tta"
    description = "the mean over an image and its mirror images"
    tables = MappingProxyType({"tta": AugmentationOptions})
    ensemble = True
    stored = (MirroredPredictor,)

    def why_unavailable(self, run: Resources) -> str:
        if "depth" in run.options(AugmentationOptions).flips and run.example.dim() < 5:
            return "these images are flat, and have no depth to flip. Take it out of tta.flips"
        return ""

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        plain, views = run.predictor(run.network(PLAIN)), run.options(AugmentationOptions).views
        return [MirroredPredictor.around(plain, run.task, {"views": views}, passes=len(views))]

    def summary(self, predictors: Sequence[Any]) -> str:
        mirrored = predictors[0].settings["views"][-1]
        return "flips: " + ", ".join(name for name, axis in _AXES.items() if axis in mirrored)

    def costs(self, run: Resources, images: int) -> Costs:
        seconds = (len(run.options(AugmentationOptions).views) - 1) * images * run.seconds_per_image()
        return super().costs(run, images) | {self.name: (seconds, seconds)}


METHODS = (Augmentation(),)
