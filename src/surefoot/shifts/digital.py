"""What storing an image costs it: resolution, and JPEG's losses."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.devices import constant
from surefoot.shifts.scales import in_pixels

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


def pixelate(images: Tensor, growth: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Each pixel grows into a block that is wider by this length and holds the mean of what it covers."""
    block = 1 + in_pixels(growth, images)
    (rows, row_means), (columns, column_means) = (_blocks(side, block, images.device) for side in images.shape[2:])
    coarse = row_means @ (images @ column_means.T)
    return coarse.gather(3, columns.expand(*coarse.shape[:3], -1)).index_select(2, rows), None


@lru_cache(maxsize=16)
def _blocks(side: int, block: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The block of each pixel along a side, and the matrix that takes the blocks' means."""
    count = max(1, round(side / block))
    blocks = (2 * torch.arange(side, device=device) + 1) * count // (2 * side)
    members = functional.one_hot(blocks).T.float()
    return blocks, members / members.sum(1, keepdim=True)


def jpeg(images: Tensor, loss: float, seeds: Tensor) -> tuple[Tensor, None]:
    """Baseline JPEG at quality 100 − loss. RGB has its chroma halved (4:2:0); other channels are each coded as grey."""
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
    """With few enough bits, weighted sums of pixels are exact in any order, so batch size cannot tip a rounding."""
    return (weights * 2**bits).round() / 2**bits
