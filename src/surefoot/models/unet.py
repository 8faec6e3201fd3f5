"""U-Net (Ronneberger et al. 2015) with BatchNorm, for images or volumes of any size."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_LAYERS = {2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d), 3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d)}


class DoubleConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, dimensions: int) -> None:
        super().__init__()
        conv, norm, _ = _LAYERS[dimensions]
        self.conv1 = conv(inputs, outputs, 3, padding=1, bias=False)
        self.norm1 = norm(outputs)
        self.relu1 = nn.ReLU(inplace=True)
        self.conv2 = conv(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = norm(outputs)
        self.relu2 = nn.ReLU(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        features = self.relu1(self.norm1(self.conv1(features)))
        return self.relu2(self.norm2(self.conv2(features)))


class UNet(nn.Module):
    """The first of its `levels` has `width` channels. Each further one has twice as many, at half the resolution."""

    def __init__(
        self, num_classes: int = 2, channels: int = 3, width: int = 32, levels: int = 4, dimensions: int = 2
    ) -> None:
        super().__init__()
        conv, _, pool = _LAYERS[dimensions]
        widths = [width << level for level in range(levels)]
        self.down = nn.ModuleList(DoubleConv(*pair, dimensions) for pair in pairwise([channels, *widths]))
        self.pool = pool(2)
        self.narrow = nn.ModuleList(conv(2 * each, each, 1) for each in widths[-2::-1])
        self.up = nn.ModuleList(DoubleConv(2 * each, each, dimensions) for each in widths[-2::-1])
        self.head = conv(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        size, multiple = images.shape[2:], 1 << len(self.up)
        features = functional.pad(images, [margin for side in reversed(size) for margin in (0, -side % multiple)])
        skips = []
        for level, block in enumerate(self.down):
            skips.append(features := block(self.pool(features) if level else features))
        for narrow, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            features = block(torch.cat([skip, functional.interpolate(narrow(features), scale_factor=2)], dim=1))
        return self.head(features)[(..., *map(slice, size))]
