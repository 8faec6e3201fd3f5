"""A few real images with their labels, on which a model is tried out as it is opened."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError, is_out_of_memory
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Lazy
from surefoot.models.logits import ScoreFormat

_GRID = {1: 4096, 2: 64, 3: 16}  # by the number of spatial axes: how many points are kept along each


@dataclass(frozen=True)
class Examples:
    """Sample inputs and labels, which a task supplies so that the model's outputs can be understood without it.

    Attributes:
        batches: Inputs of shape (N, channels, *spatial), exactly as the bare network takes them. They are read in order
            and only as far as needed, so they may be `Lazy`.
        arrange: From an output and its batch, returns (N, width, *spatial) class scores, or None if that output has the
            wrong shape to be any.
        labels: From a model's number of classes, returns each image's label or mask in the model's numbering, with void
            pixels negative. It returns None if the data's classes do not match such a model.
        expected: What the output should hold, for an error message. It completes "It should hold ...".
        multi_label: Each output is to be a sigmoid of its own. Otherwise the classes exclude each other.
    """

    batches: Sequence[Tensor] | Lazy
    arrange: Callable[[Tensor, Tensor], Tensor | None]
    labels: Callable[[int], Sequence[Tensor] | None] = lambda classes: None
    expected: str = "a row of class scores for each image"
    multi_label: bool = False


def on_grid(values: Tensor, leading: int) -> Tensor:
    """Sample all axes after the first `leading` ones on a fixed grid, and flatten them into one axis of points.

    Outputs and masks of any size then line up, and take little memory. A value for a whole image gets one point.
    """
    sides = values.shape[leading:]
    for axis, side in enumerate(sides, leading):
        points = _GRID[len(sides)]
        values = values.index_select(axis, (torch.arange(points, device=values.device) * 2 + 1) * side // (2 * points))
    return values.reshape(*values.shape[:leading], -1)


@dataclass(frozen=True)
class Accuracy:
    """Balanced accuracy on the examples: the mean over the classes present, so that a rare class counts in full."""

    by_image: Tensor  # each image's contribution; they sum to the accuracy
    chance: float

    @classmethod
    def of(cls, predicted: Tensor, labels: Sequence[Tensor]) -> "Accuracy":
        """Compare (images, points) predicted classes, as `on_grid` gives them, with the labels of those images."""
        truth = torch.stack([on_grid(label, 0) for label in labels[: len(predicted)]]).long()
        counts = truth[truth >= 0].bincount(minlength=1)
        present = max(1, int((counts > 0).sum()))
        weights = 1 / (counts.clamp(min=1) * present)
        return cls(((predicted == truth) * weights[truth.clamp(min=0)]).sum(1), 1 / present)

    @property
    def value(self) -> float:
        return float(self.by_image.sum())

    @property
    def clear_of_chance(self) -> float:
        """The accuracy from which a model is evidently not guessing: a quarter of the way from chance to perfect."""
        return self.chance + (1 - self.chance) / 4

    def beats(self, other: "Accuracy", standard_errors: float) -> bool:
        """Whether this is higher than another accuracy on the same images, by so many standard errors."""
        gains = self.by_image - other.by_image
        standard_error = float(gains.std(correction=0)) * math.sqrt(len(gains))
        return float(gains.sum()) > standard_errors * standard_error + 1e-6


def run_batches(module: nn.Module, batches: Iterable[Tensor], name: str = "The model") -> Iterator[tuple[Tensor, Any]]:
    """Run a bare network, and yield each batch with its output. A batch that does not fit in memory is halved."""
    for images in batches:
        size = "×".join(map(str, images.shape[1:]))
        try:
            with as_input_error(f"{name} fails on images of {size}. If it takes one size only, state --size"):
                output = module(images.clone())
        except (InputError, torch.OutOfMemoryError) as error:
            if len(images) == 1 or not is_out_of_memory(error):
                raise
        else:
            yield images, output
            continue
        yield from run_batches(module, images.chunk(2), name)


@torch.no_grad()
def accuracy_of(
    module: nn.Module, scores: ScoreFormat, examples: Examples, inputs: Iterable[Tensor], labels: Sequence[Tensor]
) -> Accuracy:
    """Return a bare network's accuracy on `inputs`: the examples' first batches, perhaps normalised differently."""
    predicted = []
    for images, output in run_batches(module, inputs):
        values = examples.arrange(scores.select(output), images)
        assert values is not None
        predicted.append(scores.to_logits(on_grid(values, 2)).argmax(1))
    return Accuracy.of(torch.cat(predicted), labels)
