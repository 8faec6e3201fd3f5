"""What a head is, and how its output joins a network's."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.core.estimator import Inapplicable
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.models.features import with_input
from surefoot.models.logits import ScoreFormat
from surefoot.models.surgery import LAYERS, layer_calls


class Head(nn.Module, ABC):
    """A linear function of what the network's last layer is given. The network itself keeps its shape and its names."""

    name: ClassVar[str]
    Settings: ClassVar[type[Options]]

    def __init__(self, options: Any, layer: str, width: int) -> None:
        super().__init__()
        self.options, self.layer = options, layer
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.bias = nn.Parameter(torch.zeros(1))

    @abstractmethod
    def answer(self, logits: Tensor, own: Tensor) -> dict[str, Tensor]:
        """`logits` and a `score` in log-odds, from the network's logits and the head's own (N, *spatial) output."""

    @abstractmethod
    def loss(self, logits: Tensor, score: Tensor, labels: Tensor, done: Tensor | float) -> Tensor:
        """Of an answer, once this share of the training is done. In evaluation mode it chooses the checkpoint."""

    @property
    def description(self) -> dict[str, Any]:
        """All but the weights, as JSON."""
        options = self.options.model_dump()
        return {"name": self.name, "options": options, "layer": self.layer, "width": self.weight.shape[1]}

    def wrap(self, model: Model, module: nn.Module) -> nn.Module:
        """From images in [0, 1] to the answer. It shares the module and the head."""
        plain: Any = model.wrap(module)
        return _Answering(model.wrap(_Widened(module, self, plain.scores)), self)


def labelled_mean(values: Tensor, labels: Tensor) -> Tensor:
    """Negative labels are void. They are weighed out, since picking the others would make an accelerator wait."""
    counted = labels >= 0
    return (values * counted).sum() / counted.sum().clamp(min=1)


def of_label(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels.clamp(min=0)[:, None])[:, 0]


def head_site(model: Model, module: nn.Module, images: Tensor) -> tuple[str, int]:
    """The name of the last layer to run, and the width of its input."""
    wrapped = model.wrap(module)
    ran = layer_calls(wrapped, LAYERS, images)
    if not ran:
        raise Inapplicable("the model has no linear or convolutional layer for a head to stand beside")
    _, layer, given = ran[-1]
    with torch.no_grad():
        if len(given) < 4 <= wrapped(images).dim():
            raise Inapplicable("the model's last layer is not given a map of features, which a head for pixels needs")
    name = next(name for name, each in module.named_modules() if each is layer)
    return name, given[-1 if isinstance(layer, nn.Linear) else 1]


class _Widened(nn.Module):
    """The head's output as one more channel, so that it is tiled, sliced and resized with the class scores."""

    def __init__(self, bare: nn.Module, head: Head, scores: ScoreFormat) -> None:
        super().__init__()
        self.bare, self.head, self.scores = bare, head, scores
        self.training = bare.training

    def forward(self, images: Tensor) -> Tensor:
        layer = self.bare.get_submodule(self.head.layer)
        raw, given = with_input(self.bare, layer, images)
        features = given if isinstance(layer, nn.Linear) else given.movedim(1, -1)
        own = functional.linear(features, self.head.weight, self.head.bias).movedim(-1, 1)
        values = self.scores.select(raw)
        if values.dim() < 3 or sum(side > 1 for side in values.shape[1:]) < 2:  # a classifier's
            values = values.reshape(images.shape[0], -1)
            return torch.cat([values, own.reshape(images.shape[0], -1).mean(1, keepdim=True)], 1)
        values = values if values.dim() == images.dim() else values[:, None]
        return torch.cat([values, _on_grid(own, values.shape[2:])], 1)


def _on_grid(maps: Tensor, size: torch.Size) -> Tensor:
    """After its last layer, a segmenter cuts its padding off, or scales up."""
    maps = maps[tuple(map(slice, (None, None, *size)))]
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear" if len(size) == 2 else "trilinear")


class _Answering(nn.Module):
    def __init__(self, network: nn.Module, head: Head) -> None:
        super().__init__()
        self.network, self.head = network, head
        self.training = network.training

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        values = self.network(images).float()
        return self.head.answer(values[:, :-1], values[:, -1])
