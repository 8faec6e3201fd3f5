"""What a shift is, and the record of how it moved the pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Warp:
    """Where each output pixel comes from, in `grid_sample`'s coordinates: (x, y), -1 and 1 at the image's edges."""

    affine: Tensor  # (N, 2, 3), from output to source
    size: tuple[int, int]  # of the output
    displacement: Tensor | None = None  # (N, height, width, 2), added to the source coordinates

    def sample(self, planes: Tensor, mode: Literal["bilinear", "nearest"] = "bilinear") -> Tensor:
        """Move (N, channels, height, width) floats. What comes from outside the source is 0."""
        rows, columns = ((torch.arange(side, device=planes.device) * 2 + 1) / side - 1 for side in self.size)
        points = torch.stack([*torch.meshgrid(columns, rows, indexing="xy"), rows.new_ones(self.size)])
        grid = (self.affine @ points.flatten(1)).unflatten(2, self.size).permute(0, 2, 3, 1)
        if self.displacement is not None:
            grid = grid + self.displacement
        return functional.grid_sample(planes, grid, mode=mode, align_corners=False)


@dataclass(frozen=True)
class Shift:
    """A way in which images drift from those that a model learned on."""

    name: str
    family: str  # noise, blur, photometric, geometric, digital or custom
    unit: str  # what a strength means, for an axis label
    strengths: tuple[float, ...]  # mild to harsh: the defaults. Strength 0 is always the clean image.
    # (N, channels, height, width) images in [0, 1], a strength, a seed an image -> new images, and the warp if any
    apply: Callable[[Tensor, float, Tensor], tuple[Tensor, Warp | None]]
    strongest: float = float("inf")
