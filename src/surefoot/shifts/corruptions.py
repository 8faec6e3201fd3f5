"""The built-in shifts: noise, blur, changes of light, geometric moves, and the losses of storing an image.

Each takes (N, channels, height, width) floats in [0, 1], a strength, and (N,) seeds. It returns the new images, not yet
clipped, and a Warp if it moved their pixels, so that a task can move its targets alike. Lengths are relative to the
image's size, so that a strength means the same at any resolution.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import constant
from surefoot.core.seeds import normal, uniform
from surefoot.core.shift import Warp

LENGTH_UNIT = "32nds of the shorter side"

_LEVELS, _QUANTILES = 256, 1024

_CLOUD_SIDE = 32

# The quantisation tables of ITU-T T.81, Annex K.
_LUMA_STEPS = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
_CHROMA_STEPS = (
    (17, 18, 24, 47, 99, 99, 99, 99),
    (18, 21, 26, 66, 99, 99, 99, 99),
    (24, 26, 56, 99, 99, 99, 99, 99),
    (47, 66, 99, 99, 99, 99, 99, 99),
    *[(99,) * 8] * 4,
)
_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_CHROMA_TO_RGB = ((0, 1.402), (-0.344136, -0.714136), (1.772, 0))


def in_pixels(length: float, images: Tensor) -> float:
    """Convert a length in 32nds of the images' shorter side to pixels."""
    return length * min(images.shape[-2:]) / 32


def intensity_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's black and white: 0 and 1, unless its own values reach further, as a volume's may."""
    axes = tuple(range(1, images.dim()))
    return images.amin(axes, keepdim=True).clamp(max=0), images.amax(axes, keepdim=True).clamp(min=1)


def gaussian_noise(images: Tensor, std: float, seeds: Tensor) -> tuple[Tensor, None]:
    return normal(seeds, images.shape[1:]).mul_(std).add_(images), None


def impulse_noise(images: Tensor, share: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Add salt-and-pepper noise: this share of the values turns black or white."""
    # This is 0 for a value that is spared. Otherwise it is a whole number, so that the sum is clipped to 0 or 1.
    kicks = uniform(seeds, images.shape[1:]).sub_(0.5).div_(max(1 - share, 1e-9) / 2, rounding_mode="trunc")
    return kicks.add_(images), None


def shot_noise(images: Tensor, std: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Add Poisson noise, as in counting photons. Its standard deviation is `std` at white, and less in the dark."""
    levels = (images.clamp(0, 1) * (_LEVELS - 1)).round_()
    cells = uniform(seeds, images.shape[1:]).mul_(_QUANTILES).floor_().add_(levels, alpha=_QUANTILES)
    errors = _poisson_errors(std, images.device).index_select(0, cells.int().flatten())
    return errors.view(images.shape).add_(images), None


@lru_cache(maxsize=16)
def _poisson_errors(std: float, device: torch.device) -> Tensor:
    """Tabulate the quantiles of (count − mean) / photons at each grey level, as a flat lookup table."""
    photons = max(std, 1e-5) ** -2
    means = torch.linspace(0, photons, _LEVELS, dtype=torch.float64)[:, None]
    counts = (means + torch.linspace(-4, 4, 512) * (means.sqrt() + 1)).floor().clamp_min(0)
    at_most = torch.special.gammaincc(counts + 1, means).cummax(1).values
    quantiles = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5).repeat(_LEVELS, 1) / _QUANTILES
    drawn = counts.gather(1, torch.searchsorted(at_most, quantiles))
    return ((drawn - means) / photons).float().flatten().to(device)


def gaussian_blur(images: Tensor, sigma: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Blur with a Gaussian. At 32 pixels its kernel is 5 wide, as in Vlasák (2022), and wider past sigma 1.4."""
    y, x = _offsets(in_pixels(2.5 * max(1, sigma / 1.4), images), images)
    return _convolve(images, torch.exp(-0.5 * (y.hypot(x) / max(in_pixels(sigma, images), 1e-3)) ** 2)), None


def defocus(images: Tensor, radius: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Spread each point over a disc, as a lens out of focus does."""
    edge = in_pixels(radius, images) + 0.5
    y, x = _offsets(edge, images)
    return _convolve(images, (edge - y.hypot(x)).clamp(0, 1)), None


def motion_blur(images: Tensor, length: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Spread each point along a line, as a moving camera does. Each image has its own random direction."""
    end = in_pixels(length, images) / 2 + 0.5
    y, x = _offsets(end + 1, images)
    angles = uniform(seeds, (1, 1, 1)) * math.pi
    along, across = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    return _convolve(images, (end - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp(0, 1)), None


def _offsets(reach: float, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and column offsets of a kernel from its centre."""
    radius = max(1, int(reach))
    steps = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    return steps[:, None], steps[None, :]


def _convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """Convolve by FFT with mirrored edges, so that the cost does not grow with the kernel.

    The kernel is square, with an odd side: one for all images, or (N, 1, side, side). It is normalised here.
    """
    height, width = images.shape[-2:]
    radius = kernel.shape[-1] // 2
    padded = functional.pad(images, (radius,) * 4, "reflect" if radius < min(height, width) else "replicate")
    size = [_quick_length(side) for side in padded.shape[-2:]]
    response = torch.fft.rfft2(kernel / kernel.sum((-2, -1), keepdim=True), size)
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded, size).mul_(response), size)
    return blurred[..., 2 * radius :, 2 * radius :][..., :height, :width].contiguous()


def _quick_length(least: int) -> int:
    """Return the next length that is a power of two times a small number, for which an FFT is quickest."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))


def jitter(images: Tensor, spread: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Scale brightness, contrast and saturation by random factors within 1 ± `spread`, or half that for brightness."""
    light, contrast, saturation = ((uniform(seeds, (3, 1, 1, 1)) * 2 - 1) * spread).unbind(1)
    images = (images * (1 + light / 2)).clamp_(0, 1)
    images = images.lerp_(_grey(images).mean((2, 3), keepdim=True), -contrast).clamp_(0, 1)
    return images.lerp_(_grey(images), -saturation), None


def brightness(images: Tensor, added: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Raise HSV's value, and keep the hue and the saturation."""
    lifted = images + 1e-9  # so that black, which has no hue, turns grey
    value = lifted.amax(1, keepdim=True)
    return lifted.mul_((value + added).clamp_max_(1).div_(value)), None


def contrast(images: Tensor, removed: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Fade each channel towards its mean."""
    return torch.add(images.mean((2, 3), keepdim=True) * removed, images, alpha=1 - removed), None


def fog(images: Tensor, density: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Mix `density` parts of a fractal cloud with one part of the image."""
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


def rotation(images: Tensor, degrees: float, seeds: Tensor) -> tuple[Tensor, Warp]:
    """Rotate anticlockwise about the centre. The corners turn black."""
    count, _, height, width = images.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # A warp's coordinates span each side with -1 to 1, so without the aspect ratio this would shear.
    affine = constant([[cos, -sin * height / width, 0], [sin * width / height, cos, 0]], images)
    warp = Warp(affine.expand(count, 2, 3), (height, width))
    return warp.sample(images), warp


def elastic(images: Tensor, distance: float, seeds: Tensor) -> tuple[Tensor, Warp]:
    """Move about 10×10 knots at random, with this standard deviation. The pixels between them follow smoothly."""
    count, _, height, width = images.shape
    knots = normal(seeds, (2, *(round(side / in_pixels(3, images)) - 1 for side in (height, width))))
    knots *= in_pixels(distance, images) * constant([2 / width, 2 / height], images).view(2, 1, 1)
    pinned = functional.pad(knots, (1, 1, 1, 1))  # the frame stays put, so that no black is drawn in
    field = functional.interpolate(pinned, (height, width), mode="bicubic", align_corners=True)
    warp = Warp(torch.eye(2, 3, device=images.device).expand(count, 2, 3), (height, width), field.permute(0, 2, 3, 1))
    return warp.sample(images), warp


def pixelate(images: Tensor, growth: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Grow each pixel into a block that is wider by this length, and that holds the mean of what it covers."""
    block = 1 + in_pixels(growth, images)
    (rows, row_means), (columns, column_means) = (_blocks(side, block, images.device) for side in images.shape[2:])
    coarse = row_means @ (images @ column_means.T)
    return coarse.gather(3, columns.expand(*coarse.shape[:3], -1)).index_select(2, rows), None


@lru_cache(maxsize=16)
def _blocks(side: int, block: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the block of each pixel along a side, and the matrix that takes the blocks' means."""
    count = max(1, round(side / block))
    blocks = (2 * torch.arange(side, device=device) + 1) * count // (2 * side)
    members = functional.one_hot(blocks).T.float()
    return blocks, members / members.sum(1, keepdim=True)


def jpeg(images: Tensor, loss: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Code and decode as baseline JPEG at quality 100 − `loss`.

    RGB has its chroma halved (4:2:0). With any other number of channels, each is coded as grey.
    """
    height, width = images.shape[2:]
    if height % 16 or width % 16:
        images = functional.pad(images, (0, -width % 16, 0, -height % 16), "replicate")
    pixels = (images * 255).round_().contiguous()
    decoded = _code_colour(pixels, 100 - loss) if images.shape[1] == 3 else _code(pixels, _LUMA_STEPS, 100 - loss, 128)
    return decoded.round_().div_(255)[..., :height, :width].contiguous(), None


def _code_colour(pixels: Tensor, quality: float) -> Tensor:
    count, _, height, width = pixels.shape
    to_ycbcr = _coarsen(constant(_TO_YCBCR, pixels)).expand(count, 3, 3)
    luma = (to_ycbcr[:, :1] @ pixels.flatten(2)).view(count, 1, height, width).round_()
    pairs = pixels[:, :, ::2] + pixels[:, :, 1::2]
    fours = pairs[..., ::2] + pairs[..., 1::2]
    chroma = (to_ycbcr[:, 1:] / 4 @ fours.flatten(2)).view(count, 2, height // 2, width // 2).round_()
    chroma = functional.interpolate(_code(chroma, _CHROMA_STEPS, quality, 0), (height, width), mode="bilinear")
    luma = _code(luma, _LUMA_STEPS, quality, 128)
    to_rgb = _coarsen(constant(_CHROMA_TO_RGB, pixels), 8).expand(count, 3, 2)
    return (to_rgb @ chroma.flatten(2)).view_as(pixels).add_(luma)


def _code(planes: Tensor, table: tuple[tuple[int, ...], ...], quality: float, middle: int) -> Tensor:
    """Quantise the cosine transform of each 8×8 block of 8-bit values centred on `middle`, and transform back."""
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality  # libjpeg's meaning of quality
    steps = ((constant(table, planes).flatten() * percent + 50) // 100).clamp_(1, 255)
    basis = _cosine_basis(planes.device)
    blocks = planes.view(-1, 8, planes.shape[-1] // 8, 8).transpose(1, 2)
    coefficients = blocks.reshape(-1, 64).sub_(middle) @ basis.T
    restored = (coefficients.div_(steps).round_() @ (steps[:, None] * basis)).round_().clamp_(-128, 127).add_(middle)
    return restored.view(blocks.shape).transpose(1, 2).reshape(planes.shape)


@lru_cache(maxsize=4)
def _cosine_basis(device: torch.device) -> Tensor:
    cosines = torch.cos(torch.arange(8)[:, None] * (torch.arange(8) + 0.5) * math.pi / 8)
    cosines = functional.normalize(cosines, dim=1)
    return _coarsen(torch.kron(cosines, cosines)).to(device)


def _coarsen(weights: Tensor, bits: int = 13) -> Tensor:
    """Round weights so that weighted sums of pixels are exact in any order, and batch size cannot change a rounding."""
    return (weights * 2**bits).round() / 2**bits
