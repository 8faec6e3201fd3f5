"""3 × 3 convolutions with a quarter of the multiplications: Winograd's F(4 × 4, 3 × 3), from Lavin and Gray (2016).

A GPU's library chooses such algorithms itself, but the CPU's does not. Results differ by about 1e-5 of their size.
The transformed weights take four times the memory, so this is used only for the layers that a replay repeats.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# Each row of a transform evaluates a polynomial at 0, 1, -1, 2, -2 or infinity.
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
_FEWEST_TILES, _TILES_AT_ONCE = 32, 64
_FEWEST_CHANNELS, _LARGEST_WEIGHT = 128, 512 * 512 * 9
_transformed_weights = WeakIdKeyDictionary()


def winograd_conv2d(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Compute `torch.conv2d` of (N, channels, height, width) maps. Where tiles would be no faster, call it instead."""
    count, channels, height, width = maps.shape
    gap = dilation[0]  # a dilated convolution is a plain one on each of gap² interleaved grids
    rows, columns = math.ceil(height / gap / 4), math.ceil(width / gap / 4)
    tiles = gap * gap * rows * columns  # of one image
    applies = weight.shape[2:] == (3, 3) and {*stride, groups} == {1} and {*padding, *dilation} == {gap}
    is_wide = min(weight.shape[:2]) >= _FEWEST_CHANNELS and weight.numel() <= _LARGEST_WEIGHT
    fills_tiles = count * tiles > _FEWEST_TILES and height * width >= 10 * tiles
    if not (applies and is_wide and fills_tiles):
        return torch.conv2d(maps, weight, bias, stride, padding, dilation, groups)

    margins = (0, 0, gap, (4 * columns + 1) * gap - width, gap, (4 * rows + 1) * gap - height)
    pixels = nn.functional.pad(maps.movedim(1, -1), margins).reshape(-1, channels)
    grids = torch.arange(len(pixels)).view(count, 4 * rows + 2, gap, 4 * columns + 2, gap).permute(0, 2, 4, 1, 3)
    places = grids.unfold(3, 6, 4).unfold(4, 6, 4).reshape(-1, 36).T  # each of a tile's 6 × 6 inputs, in each tile
    kernel, outputs = _transformed(weight), maps.new_empty(count * tiles, 16, len(weight))
    for some, output in zip(places.split(_TILES_AT_ONCE, 1), outputs.split(_TILES_AT_ONCE), strict=True):
        inputs = _transform(_TO_INPUT, pixels.index_select(0, some.flatten())).view(36, -1, channels)
        output.copy_(_transform(_TO_OUTPUT, inputs @ kernel).view(16, -1, len(weight)).transpose(0, 1))
    whole = outputs.view(count, gap, gap, rows, columns, 4, 4, -1).permute(0, 3, 5, 1, 4, 6, 2, 7)
    whole = whole.reshape(count, 4 * rows * gap, 4 * columns * gap, -1)
    return (whole[:, :height, :width] + (0 if bias is None else bias)).movedim(-1, 1)


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Compute matrix @ tile @ matrix.T for each tile. In memory, the tiles' two axes come first."""
    half = (matrix @ tiles.view(6, -1)).view(len(matrix), 6, -1)
    return torch.bmm(matrix.expand(len(matrix), -1, -1), half)


def _transformed(weight: Tensor) -> Tensor:
    """Return the weight as (36, input channels, output channels). It is kept for as long as the weight lives."""
    if weight not in _transformed_weights:
        flat = torch.kron(_TO_KERNEL, _TO_KERNEL) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
        _transformed_weights[weight] = flat.view(36, weight.shape[1], len(weight))
    return _transformed_weights[weight]
