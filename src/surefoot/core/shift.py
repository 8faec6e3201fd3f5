"""What a shift is, and the record of how it moved the pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Warp:
    """Where each output pixel comes from. The coordinates are `grid_sample`'s: (x, y), with -1 and 1 at the edges."""

    affine: Tensor  # (N, 2, 3), from output to source
    size: tuple[int, int]  # of the output
    displacement: Tensor | None = None  # (N, height, width, 2), added to the source coordinates

    def sample(self, planes: Tensor, mode: Literal["bilinear", "nearest"] = "bilinear") -> Tensor:
        """Resample (N, channels, height, width) floats. Pixels that come from outside the source are 0."""
        rows, columns = ((torch.arange(side, device=planes.device) * 2 + 1) / side - 1 for side in self.size)
        points = torch.stack([*torch.meshgrid(columns, rows, indexing="xy"), rows.new_ones(self.size)])
        grid = (self.affine @ points.flatten(1)).unflatten(2, self.size).permute(0, 2, 3, 1)
        if self.displacement is not None:
            grid = grid + self.displacement
        return functional.grid_sample(planes, grid, mode=mode, align_corners=False)


@dataclass(frozen=True)
class Shift:
    """A way in which images can drift from those that a model was trained on, such as noise or blur."""

    name: str
    family: str  # noise, blur, photometric, geometric, digital or custom
    unit: str  # what a strength means, for an axis label
    strengths: tuple[float, ...]  # the defaults, from mild to harsh. Strength 0 is always the clean image.
    # Takes (N, channels, height, width) images in [0, 1], a strength and (N,) seeds.
    # Returns the new images, and the warp if their pixels moved.
    apply: Callable[[Tensor, float, Tensor], tuple[Tensor, Warp | None]]
    strongest: float = float("inf")
