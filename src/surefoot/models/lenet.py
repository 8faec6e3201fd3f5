"""LeNet-5 (LeCun et al. 1998) for 28×28 grey images, with tanh and max pooling."""

import torch
from torch import Tensor, nn


class _WholeConv2d(nn.Conv2d):
    """A convolution whose kernel covers its whole input is a linear layer, which is quicker."""

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features.flatten(1), self.weight.flatten(1), self.bias)[:, :, None, None]


class _HalvingPool(nn.MaxPool2d):
    """2 × 2 max pooling. At inference on a CPU it skips the indices that torch always computes, with equal results."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled() and features.is_cpu:
            rows = torch.maximum(features[..., :-1:2, :], features[..., 1::2, :])
            return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
        return nn.functional.max_pool2d(features, 2)

    def _get_name(self) -> str:
        return "MaxPool2d"  # a network's repr is part of the cache key of its trained weights


class _Tanh(nn.Tanh):
    """At inference on a CPU, the sigmoid is several times quicker than tanh. The results differ by about 1e-7."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled() and features.is_cpu and features.dtype == torch.float32:
            return (features + features).sigmoid_().mul_(2).sub_(1)
        return features.tanh()

    def _get_name(self) -> str:
        return "Tanh"


class LeNet5(nn.Module):
    def __init__(self, num_classes: int = 10, channels: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 6, 5, padding=2)
        self.tanh1 = _Tanh()
        self.pool1 = _HalvingPool(2)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.tanh2 = _Tanh()
        self.pool2 = _HalvingPool(2)
        self.conv3 = _WholeConv2d(16, 120, 5)
        self.tanh3 = _Tanh()
        self.flatten = nn.Flatten()
        self.fc1 = nn.Linear(120, 84)
        self.tanh4 = _Tanh()
        self.fc2 = nn.Linear(84, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv1(images).contiguous(memory_format=torch.channels_last)  # pools far quicker on a CPU
        # Max pooling commutes with tanh and with channel dropout; pooling first leaves them a quarter of the values.
        features = self.tanh1(self.pool1(features))
        features = self.tanh2(self.pool2(self.conv2(features)))
        features = self.flatten(self.tanh3(self.conv3(features)))
        return self.fc2(self.tanh4(self.fc1(features)))
