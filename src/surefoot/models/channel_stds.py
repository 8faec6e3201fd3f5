"""How much the channels of a few early layers vary across an image. A shift shows there long before the last layer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.surgery import LAYERS, layer_calls

_CHANNELS = 32  # read of each layer. Narrower layers, such as LeNet's, made calibration worse
_FEWEST_POSITIONS, _MOST_LAYERS = 4, 4


def early_layers(module: nn.Module, images: Tensor) -> tuple[str, ...]:
    """A few from the first half of the layers that run once, on each image's wide maps or tokens."""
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
    """Each layer's (N, channels) standard deviations, filled in as it runs. One that a branch skips keeps zeros."""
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
