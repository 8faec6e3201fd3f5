"""A classifier's features are whatever its last layer is given, so nobody has to split a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.channel_stds import recording_channel_stds
from surefoot.models.logits import ScoreFormat
from surefoot.models.surgery import calls_behind


def feature_layer(module: nn.Module, images: Tensor, scores: ScoreFormat) -> str:
    """The name of the last layer to run, if it runs once and turns one vector an image into the scores.

    A 1×1 convolution may be given a whole map. A model that is itself that layer is named ".".
    """
    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
        return ""
    ran = calls_behind(module, images, scores.select)
    if not ran or [name for name, _, _ in ran].count(ran[-1][0]) > 1:
        return ""
    name, layer, given = ran[-1]
    values = given[1] if _reads_maps(layer) else given.numel() // len(images)
    return (name or ".") if layer.weight.flatten(1).shape == (scores.width, values) else ""


def _reads_maps(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)


def head_weights(layer: Any) -> tuple[Tensor, Tensor]:
    """(classes, width) weights and their biases. A single logit is the second of two classes."""
    weight = layer.weight.detach().flatten(1).float()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float()
    if len(weight) == 1:
        return torch.cat([torch.zeros_like(weight), weight]), torch.cat([torch.zeros_like(bias), bias])
    return weight, bias


def with_input(network: nn.Module, layer: nn.Module, images: Tensor) -> tuple[Any, Tensor]:
    """The network's output, and what one of its layers was last given on the way."""
    given: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        return network(images), given[-1]


class WithFeatures(nn.Module):
    """Gives a dict of `logits`, `features`, any early layers' `channel_stds`, and the network's own entries."""

    def __init__(self, network: nn.Module, head: nn.Module, early: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.network, self.head, self.early = network, head, tuple(early)
        self.training = network.training

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        with recording_channel_stds(self.early, images) as channel_stds:
            raw, given = with_input(self.network, self.head, images)
        features = given.mean((2, 3)) if _reads_maps(self.head) else given.flatten(1)
        parts = (raw if isinstance(raw, dict) else {"logits": raw}) | {"features": features}
        return parts | {"channel_stds": torch.stack(channel_stds, 1)} if channel_stds else parts
