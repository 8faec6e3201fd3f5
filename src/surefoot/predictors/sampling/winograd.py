"""3 x 3 convolutions with a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray (2016).

Accelerators choose such algorithms themselves, while oneDNN does not. Results differ by about 1e-5 of their size.
The transformed weights take four times the memory, so this serves only the layers that run once for every pass.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.predictors.sampling.kernels import convolution

# A row evaluates a polynomial at 0, 1, -1, 2, -2 or infinity.
_POINTS = torch.tensor([0.0, 1, -1, 2, -2])
_TO_KERNEL = torch.cat([torch.vander(_POINTS, 3, True) / torch.tensor([[4], [-6], [-6], [24], [24]]), torch.eye(3)[2:]])
_TO_OUTPUT = torch.cat([torch.vander(_POINTS, 4, True), torch.eye(4)[3:]]).T.contiguous()
_TO_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_GROUPED = ((0, 0), (1, 1), (1, 1), 36)  # padding, stride, dilation and groups: one product for each place in a tile
_USUAL_OPTIONS: list[Any] = [(1,), (0,), (1,), 1]
_TILES = 64  # in every product: oneDNN lays a kernel out for one size, and is very slow to lay it out for another
_LARGEST_WEIGHT = 512 * 512 * 9
_kernels = WeakIdKeyDictionary()


def tiled_convolution(maps: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
    """Equal to `convolution`, which it calls where tiles would not pay."""
    count, channels, height, width = maps.shape
    stride, padding, dilation, groups = [*options, *_USUAL_OPTIONS[len(options) :]]
    gap = dilation[0]  # a dilated convolution is a plain one on each of gap² interleaved grids
    rows, columns = math.ceil(height / gap / 4), math.ceil(width / gap / 4)
    each = gap * gap * rows * columns
    usual = weight.shape[2:] == (3, 3) and {*stride, groups} == {1} and {*padding, *dilation} == {gap}
    pays = min(weight.shape[:2]) >= 128 and count * each > _TILES / 2 and height * width >= 10 * each
    if not (usual and pays and weight.numel() <= _LARGEST_WEIGHT):
        return convolution(maps, weight, bias, *options)
    margins = (0, 0, gap, (4 * columns + 1) * gap - width, gap, (4 * rows + 1) * gap - height)
    pixels = nn.functional.pad(maps.movedim(1, -1), margins).reshape(-1, channels)
    kernel = _kernel(weight)
    grids = torch.arange(len(pixels)).view(count, 4 * rows + 2, gap, 4 * columns + 2, gap).permute(0, 2, 4, 1, 3)
    places = grids.unfold(3, 6, 4).unfold(4, 6, 4).flatten()
    runs = (pixels.index_select(0, run).view(-1, 6, 6, channels) for run in places.split(36 * _TILES))
    tiles = torch.cat([_convolve_tiles(run, kernel) for run in runs]).view(count, gap, gap, rows, columns, 4, 4, -1)
    whole = tiles.permute(0, 3, 5, 1, 4, 6, 2, 7).reshape(count, 4 * rows * gap, 4 * columns * gap, -1)
    return (whole[:, :height, :width] + (0 if bias is None else bias)).movedim(-1, 1)


def _convolve_tiles(tiles: Tensor, kernel: Tensor) -> Tensor:
    spread = _transform(_TO_INPUT, tiles).flatten(1)
    if len(tiles) < _TILES:
        spread = nn.functional.pad(spread, (0, 0, 0, _TILES - len(tiles)))
    stacked = spread.view(1, 1, _TILES, -1).movedim(-1, 1)
    products = torch.ops.mkldnn._convolution_pointwise(stacked, kernel, None, *_GROUPED, "none", [], "")
    return _transform(_TO_OUTPUT, products.movedim(1, -1).reshape(_TILES, 6, 6, -1)[: len(tiles)])


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """matrix @ tile @ matrix.T, for tiles of (count, side, side, channels)."""
    count, side, _, channels = tiles.shape
    half = torch.bmm(matrix.expand(count, -1, -1), tiles.flatten(2)).view(-1, side, channels)
    return torch.bmm(matrix.expand(len(half), -1, -1), half).view(count, len(matrix), len(matrix), channels)


def _kernel(weight: Tensor) -> Tensor:
    if weight not in _kernels:
        spread = torch.kron(_TO_KERNEL, _TO_KERNEL) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        channels = weight.shape[1]
        _kernels[weight] = torch.ops.mkldnn._reorder_convolution_weight(
            spread.view(-1, channels, 1, 1), *_GROUPED, [1, 36 * channels, 1, _TILES]
        )
    return _kernels[weight]
