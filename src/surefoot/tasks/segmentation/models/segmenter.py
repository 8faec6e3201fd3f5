"""From whatever a segmenter takes and returns to images or volumes in, and (N, classes, *spatial) logits out."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.core.images import Preprocess
from surefoot.models.logits import ScoreFormat, unwrap
from surefoot.models.preprocess import normaliser
from surefoot.tasks.segmentation.pixels import resized

# By the network's dimensions: the most pixels that go through it whole, and the side of a tile for more.
_LARGEST_WHOLE, _USUAL_TILE = {2: 1 << 22, 3: 1 << 23}, {2: 1024, 3: 128}
_SLICE_PIXELS = 1 << 20  # of a volume, go through a flat network at a time


@dataclass(frozen=True)
class Presentation:
    """How the network wants its input."""

    channels: int
    axes: str = ""  # those of a volume that it takes, in its order; empty for flat images
    slice_size: tuple[int, int] | None = None  # flat images are resized as they are decoded
    standardise: bool = False
    multiple: int = 1  # each side is padded to a multiple of this
    tile: tuple[int, ...] | None = None
    overlap: float = 0.25


class Segmenter(nn.Module):
    """Around a bare module that it shares. The logits may be smaller than the images."""

    def __init__(
        self, bare: nn.Module, preprocess: Preprocess, scores: ScoreFormat, presentation: Presentation
    ) -> None:
        super().__init__()
        self.normalise = normaliser(preprocess)
        self.bare = bare
        self.scores, self.presentation = scores, presentation
        self.training = bare.training

    def forward(self, images: Tensor) -> Tensor:
        wanted = self.presentation
        if wanted.standardise:
            std, mean = torch.std_mean(images, tuple(range(2, images.dim())), correction=0, keepdim=True)
            images = (images - mean) / std.clamp(min=1e-8)
        if not wanted.axes:
            return self._tiled(self.normalise(images))
        order = [0, 1, *(2 + "zyx".index(axis) for axis in [*set("xyz") - set(wanted.axes), *wanted.axes])]
        volumes = images.permute(order).expand(-1, wanted.channels, -1, -1, -1)
        slices = self.normalise(volumes.transpose(1, 2))
        logits = self._tiled(slices.transpose(1, 2).contiguous()) if len(wanted.axes) == 3 else self._sliced(slices)
        return logits.permute([order.index(axis) for axis in range(5)])

    def _sliced(self, slices: Tensor) -> Tensor:
        """From (N, depth, channels, height, width)."""
        size = self.presentation.slice_size or slices.shape[3:]
        parts = [
            self._tiled(resized(part.flatten(0, 1), size).contiguous()).unflatten(0, part.shape[:2])
            for part in slices.split(max(1, _SLICE_PIXELS // math.prod(size)), dim=1)
        ]
        return torch.cat(parts, dim=1).transpose(1, 2)

    def _tiled(self, images: Tensor) -> Tensor:
        """Overlapping tiles are blended, each counting less towards its edges, where it lacks context."""
        size, tile = images.shape[2:], self.presentation.tile
        if tile is None and size.numel() > _LARGEST_WHOLE[len(size)]:
            tile = tuple(min(side, _USUAL_TILE[len(size)]) for side in size)
        if tile is None:
            return self._padded(images, (self.presentation.multiple,) * len(size))
        window = [min(pair) for pair in zip(size, tile, strict=True)]
        ramps = [torch.arange(1.0, side + 1, device=images.device) for side in window]
        weight = reduce(lambda grid, ramp: grid[..., None] * ramp, (ramp.minimum(ramp.flip(0)) for ramp in ramps))
        total, weights = None, weight.new_zeros(size)
        for place in product([slice(None)], [slice(None)], *map(self._spans, size, window)):
            logits = resized(self._padded(images[place].contiguous(), tile), window) * weight
            total = logits.new_zeros(*logits.shape[:2], *size) if total is None else total
            total[place] += logits
            weights[place[2:]] += weight
        assert total is not None
        return total / weights

    def _spans(self, side: int, window: int) -> list[slice]:
        steps = min(side - window, math.ceil((side - window) / (window * (1 - self.presentation.overlap))))
        starts = [(side - window) * step // max(steps, 1) for step in range(steps + 1)]
        return [slice(start, start + window) for start in starts]

    def _padded(self, images: Tensor, multiples: tuple[int, ...]) -> Tensor:
        size = images.shape[2:]
        margins = [-side % multiple for side, multiple in zip(size, multiples, strict=True)]
        if not any(margins):
            return self._logits(images)
        padded = functional.pad(images, [each for margin in reversed(margins) for each in (0, margin)])
        return resized(self._logits(padded), padded.shape[2:])[tuple(map(slice, (None, None, *size)))]

    def _logits(self, images: Tensor) -> Tensor:
        return self.scores.to_logits(classes_first(unwrap(self.bare(images)), images.shape[2:]))


def classes_first(values: Tensor, size: torch.Size) -> Tensor:
    """Scores for images of this size may have no axis of classes, or have it last, as TensorFlow's do."""
    if values.shape[1:] == size:
        return values[:, None]
    return values.movedim(-1, 1) if values.shape[1:-1] == size != values.shape[2:] else values
