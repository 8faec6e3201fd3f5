"""What makes a strength mean the same at any resolution, and in any range of intensities."""

from torch import Tensor

LENGTH_UNIT = "32nds of the shorter side"


def in_pixels(length: float, images: Tensor) -> float:
    return length * min(images.shape[-2:]) / 32


def intensity_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's black and white: 0 and 1, unless its own values reach further, as a volume's may."""
    axes = tuple(range(1, images.dim()))
    return images.amin(axes, keepdim=True).clamp(max=0), images.amax(axes, keepdim=True).clamp(min=1)
