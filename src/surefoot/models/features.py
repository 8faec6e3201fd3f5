"""Reading a classifier's inner values with hooks, so that nobody has to split a model into encoder and head.

The features are the input of the last layer. The channel stds say how much the channels of a few early layers vary
across an image, and show a shift long before the features do.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.logits import ScoreFormat
from surefoot.models.surgery import LAYERS, calls_behind, layer_calls

_CHANNELS = 32  # how many are read of each layer. Using narrower layers, such as LeNet's, made calibration worse.
_FEWEST_POSITIONS, _MOST_LAYERS = 4, 4


def feature_layer(module: nn.Module, images: Tensor, scores: ScoreFormat) -> str:
    """Return the name of the layer that turns an image's features into its class scores, or "" if there is none.

    That is the last layer to run, if it runs once and takes one vector an image. A 1×1 convolution may take a whole
    map. A model that is itself that layer is named ".".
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
    """Return a last layer's (classes, width) weights and (classes,) biases. A single logit becomes two classes."""
    weight = layer.weight.detach().flatten(1).float()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float()
    if len(weight) == 1:
        return torch.cat([torch.zeros_like(weight), weight]), torch.cat([torch.zeros_like(bias), bias])
    return weight, bias


def with_input(network: nn.Module, layer: nn.Module, images: Tensor) -> tuple[Any, Tensor]:
    """Run the network, and return its output and the last input of one of its layers."""
    given: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        return network(images), given[-1]


class WithFeatures(nn.Module):
    """Wraps a network to return a dict of `logits`, `features` and, if `early` layers are given, `channel_stds`.

    If the network returns a dict itself, its entries are kept.
    """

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


def early_layers(module: nn.Module, images: Tensor) -> tuple[str, ...]:
    """Return the names of up to four layers whose inputs' channel stds are worth recording.

    They are spread over the first half of the layers that run once, on maps or tokens with enough channels.
    """
    ran, wide = layer_calls(module, LAYERS, images), []
    runs = Counter(name for name, _, _ in ran)
    for name, layer, given in ran:
        if runs[name] == 1 and len(given) > 2 and given[0] == len(images):
            channels = given[_channel_axis(layer)]
            if channels >= _CHANNELS and given[1:].numel() >= _FEWEST_POSITIONS * channels:
                wide.append(name)
    places = (len(wide) * step // (2 * _MOST_LAYERS) for step in range(_MOST_LAYERS))
    return tuple(dict.fromkeys(wide[place] for place in places if wide))


@contextmanager
def recording_channel_stds(layers: Sequence[nn.Module], images: Tensor) -> Iterator[list[Tensor]]:
    """Yield a list that is filled with the (N, channels) stds of each layer's input as the network runs.

    The entry of a layer that does not run stays zero.
    """
    channel_stds = [images.new_zeros(images.shape[0], _CHANNELS, dtype=torch.float32) for _ in layers]

    def note(place: int, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        values = inputs[0].movedim(_channel_axis(layer), -1)[..., :_CHANNELS].float()
        positions = tuple(range(1, values.dim() - 1))
        # Written out, since torch's own std is several times slower on a CPU.
        channel_stds[place] = (values - values.mean(positions, keepdim=True)).square().mean(positions).sqrt()

    with ExitStack() as hooks:
        for place, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, place)))
        yield channel_stds


def _channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear) else 1
