"""Finding a network's layers by running it, and making small changes: a new head, or fewer early strides."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.models.logits import output_tensors, unwrap

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)


def resize_layer(layer: Any, width: int) -> None:
    """Give a linear or convolutional layer `width` outputs, in place, with new weights from torch's current seed."""
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", width)
    layer.weight = nn.Parameter(torch.empty(width, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.empty(width))
    layer.reset_parameters()


@dataclass(frozen=True)
class NewHead:
    """A picklable function that calls `start`, and gives the layers named in `head` new weights for `width` classes."""

    start: Callable[[], nn.Module]
    head: tuple[str, ...]
    width: int

    def __call__(self) -> nn.Module:
        module = self.start()
        for name in self.head:
            resize_layer(module.get_submodule(name), self.width)
        return module


def head_names(module: nn.Module, images: Tensor, select: Callable[[Any], Tensor] = unwrap) -> tuple[str, ...]:
    """Return the names of the head's layers: the last to run, and any parallel one, as in a distilled transformer.

    `select` picks the class scores from what the module returns.
    """
    layers = [(name, layer.weight.shape) for name, layer, _ in reversed(calls_behind(module, images, select))]
    if not layers:
        raise InputError(f"{type(module).__name__} has no linear or convolutional layer to serve as its head.")
    last, shape = layers[0]
    if shape[0] == shape[1]:  # square layers may run in sequence; other layers of one shape must be parallel
        return (last,)
    return tuple(name for name, _ in takewhile(lambda layer: layer[1] == shape, layers))


def suit_small_images(module: nn.Module) -> nn.Module:
    """Remove, in place, the first two halvings of the image, so that 32 pixels end as 4×4 and not as 1×1."""
    channels, side = stem_channels(module), 64
    if channels is None:
        raise InputError(f"small_images is for convolutional networks, and {type(module).__name__} is none.")
    for name, layer, shape in layer_calls(module, (nn.Conv2d, *_POOLS), torch.zeros(2, channels, side, side)):
        if shape[-1] > side // 4 + 1 and layer.stride not in (1, (1, 1)):
            if isinstance(layer, _POOLS):
                module.set_submodule(name, nn.Identity())
            else:
                layer.stride = (1, 1)
    return module


def stem_channels(module: nn.Module) -> int | None:
    """Return the input channels of the module's first 2D convolution, or None if it has none."""
    return next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)


@torch.no_grad()
def calls_behind(
    module: nn.Module, images: Tensor, select: Callable[[Any], Tensor]
) -> list[tuple[str, Any, torch.Size]]:
    """Return the `layer_calls` of linear and convolutional layers, up to the last one that the scores depend on."""
    ran = layer_calls(module, LAYERS, images)
    if len(list(output_tensors(module(images)))) < 2:
        return ran
    while ran:  # the scores depend on a layer if they turn NaN when its result is replaced by NaN
        with ran[-1][1].register_forward_hook(lambda layer, given, result: torch.full_like(result, torch.nan)):
            if select(module(images)).isnan().any():
                break
        ran.pop()
    return ran


def layer_calls(
    module: nn.Module, kinds: tuple[type[nn.Module], ...], images: Tensor
) -> list[tuple[str, Any, torch.Size]]:
    """Run the module, and return (name, layer, input shape) for each call to a layer of these kinds, in order."""
    seen: list[tuple[str, Any, torch.Size]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append((name, layer, inputs[0].shape))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in module.named_modules():
            if isinstance(layer, kinds):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        module.eval()(images)
    return seen
