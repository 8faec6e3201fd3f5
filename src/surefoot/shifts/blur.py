"""Blurs: each is a kernel, and all share one convolution whose cost does not grow with the kernel."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.seeds import uniform
from surefoot.shifts.scales import in_pixels


def gaussian_blur(images: Tensor, sigma: float, seeds: Tensor) -> tuple[Tensor, None]:
    """The kernel is 5 pixels wide at 32 pixels, as in Vlasák (2022), and widens past the last sigma there, 1.4."""
    y, x = _offsets(in_pixels(2.5 * max(1, sigma / 1.4), images), images)
    return _convolve(images, torch.exp(-0.5 * (y.hypot(x) / max(in_pixels(sigma, images), 1e-3)) ** 2)), None


def defocus(images: Tensor, radius: float, seeds: Tensor) -> tuple[Tensor, None]:
    """A lens out of focus spreads each point over a disc."""
    edge = in_pixels(radius, images) + 0.5
    y, x = _offsets(edge, images)
    return _convolve(images, (edge - y.hypot(x)).clamp(0, 1)), None


def motion_blur(images: Tensor, length: float, seeds: Tensor) -> tuple[Tensor, None]:
    """A moving camera spreads each point along a line, in a direction of the image's own."""
    end = in_pixels(length, images) / 2 + 0.5
    y, x = _offsets(end + 1, images)
    angles = uniform(seeds, (1, 1, 1)) * math.pi
    along, across = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    return _convolve(images, (end - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp(0, 1)), None


def _offsets(reach: float, images: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of a kernel, from its centre."""
    radius = max(1, int(reach))
    steps = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    return steps[:, None], steps[None, :]


def _convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """By FFT, with mirrored edges. The kernel is square and odd, one for all or (N, 1, side, side), of any sum."""
    height, width = images.shape[-2:]
    radius = kernel.shape[-1] // 2
    padded = functional.pad(images, (radius,) * 4, "reflect" if radius < min(height, width) else "replicate")
    size = [_quick_length(side) for side in padded.shape[-2:]]
    response = torch.fft.rfft2(kernel / kernel.sum((-2, -1), keepdim=True), size)
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded, size).mul_(response), size)
    return blurred[..., 2 * radius :, 2 * radius :][..., :height, :width].contiguous()


def _quick_length(least: int) -> int:
    """The next length that is a power of two times a small number, for which an FFT is quickest."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
