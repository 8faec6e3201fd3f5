"""Changes of light and colour, which leave every edge where it is."""

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.seeds import normal, uniform

_CLOUD_SIDE = 32


def jitter(images: Tensor, spread: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Brightness, contrast and saturation in turn, each by a factor of 1 ± up to `spread` (half that for the first)."""
    light, contrast, saturation = ((uniform(seeds, (3, 1, 1, 1)) * 2 - 1) * spread).unbind(1)
    images = (images * (1 + light / 2)).clamp_(0, 1)
    images = images.lerp_(_grey(images).mean((2, 3), keepdim=True), -contrast).clamp_(0, 1)
    return images.lerp_(_grey(images), -saturation), None


def brightness(images: Tensor, added: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Raises HSV's value, keeping hue and saturation."""
    lifted = images + 1e-9  # so that black, which has no hue, turns grey
    value = lifted.amax(1, keepdim=True)
    return lifted.mul_((value + added).clamp_max_(1).div_(value)), None


def contrast(images: Tensor, removed: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Fades each channel towards its mean."""
    return torch.add(images.mean((2, 3), keepdim=True) * removed, images, alpha=1 - removed), None


def fog(images: Tensor, density: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Mixes `density` parts of a fractal cloud with one part of the image."""
    rows = torch.fft.fftfreq(_CLOUD_SIDE, device=images.device)
    frequency = rows[:, None].hypot(rows[: _CLOUD_SIDE // 2 + 1]).clamp_min(1 / _CLOUD_SIDE)
    spectrum = torch.view_as_complex(normal(seeds, (1, *frequency.shape, 2))) * frequency**-2
    cloud = torch.fft.irfft2(spectrum)
    cloud -= cloud.amin((2, 3), keepdim=True)
    cloud *= density / (1 + density) / cloud.amax((2, 3), keepdim=True)
    cloud = functional.interpolate(cloud, images.shape[2:], mode="bilinear")
    return torch.add(cloud, images, alpha=1 / (1 + density)), None


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)
