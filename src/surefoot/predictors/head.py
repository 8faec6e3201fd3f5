"""A head is one more output on a classifier or segmenter, with a loss that gives that output a meaning."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.core.estimator import Inapplicable
from surefoot.core.model import Model
from surefoot.core.options import Options
from surefoot.models.features import with_input
from surefoot.models.logits import ScoreFormat
from surefoot.models.surgery import LAYERS, layer_calls


class HeadSite(NamedTuple):
    """The layer beside which a head stands."""

    layer: str  # its name in the bare module
    width: int  # of its input


class Head(nn.Module, ABC):
    """A linear function of the input of a network's last layer. The network itself keeps its shape and its names.

    Args:
        options: An instance of the subclass's `Settings`.
        layer: The name of the last layer in the bare module.
        width: The number of features that this layer takes.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[Options]]

    def __init__(self, options: Any, layer: str, width: int) -> None:
        super().__init__()
        self.options, self.layer = options, layer
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.bias = nn.Parameter(torch.zeros(1))

    @abstractmethod
    def answer(self, logits: Tensor, own: Tensor) -> dict[str, Tensor]:
        """The method's `logits`, and the `score` in log-odds that ranks its answers.

        Args:
            logits: The network's, as (N, classes, *spatial).
            own: The head's output, as (N, *spatial).
        """

    @abstractmethod
    def loss(self, logits: Tensor, score: Tensor, labels: Tensor, done: Tensor | float) -> Tensor:
        """The mean loss. In evaluation mode it is the one by which the best epoch is chosen.

        Args:
            logits: From `answer`.
            score: From `answer`.
            labels: (N, *spatial) class numbers, and -1 for void pixels.
            done: The share of the training that is done.
        """

    @property
    def description(self) -> dict[str, Any]:
        """Everything about it but its weights, as JSON."""
        options = self.options.model_dump()
        return {"name": self.name, "options": options, "layer": self.layer, "width": self.weight.shape[1]}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        """A head that is ready for `load_state_dict`."""
        return cls(cls.Settings.parse(description["options"]), description["layer"], description["width"]).eval()

    def wrap(self, model: Model, module: nn.Module) -> nn.Module:
        """A module from images in [0, 1] to `answer`. It shares its weights with the bare module and the head."""
        plain: Any = model.wrap(module)
        return _Answering(model.wrap(_Widened(module, self, plain.scores)), self)


def labelled_mean(values: Tensor, labels: Tensor) -> Tensor:
    """The mean where labels are not void. It multiplies by a mask, since indexing by one would make a GPU wait."""
    counted = labels >= 0
    return (values * counted).sum() / counted.sum().clamp(min=1)


def of_label(values: Tensor, labels: Tensor) -> Tensor:
    """From (N, classes, *spatial) values, those of the true classes. A void label gets the first class's."""
    return values.gather(1, labels.clamp(min=0)[:, None])[:, 0]


def head_site(model: Model, module: nn.Module, images: Tensor) -> HeadSite:
    """Find the last layer that runs on these images. It raises Inapplicable if no head can stand beside it."""
    wrapped = model.wrap(module)
    ran = layer_calls(wrapped, LAYERS, images)
    if not ran:
        raise Inapplicable("the model has no linear or convolutional layer for a head to stand beside")
    _, layer, given = ran[-1]
    with torch.no_grad():
        if len(given) < 4 <= wrapped(images).dim():
            raise Inapplicable("the model's last layer is not given a map of features, which a head for pixels needs")
    name = next(name for name, each in module.named_modules() if each is layer)
    return HeadSite(name, given[-1 if isinstance(layer, nn.Linear) else 1])


class _Widened(nn.Module):
    """Adds the head's output as one more channel, so that it is tiled, sliced and resized with the class scores."""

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
    """Bring maps to the size of the class scores: after its last layer, a segmenter may crop or scale up."""
    maps = maps[tuple(map(slice, (None, None, *size)))]
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear" if len(size) == 2 else "trilinear")


class _Answering(nn.Module):
    """Splits the head's channel off again, and gives the head's answer."""

    def __init__(self, network: nn.Module, head: Head) -> None:
        super().__init__()
        self.network, self.head = network, head
        self.training = network.training

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        values = self.network(images).float()
        return self.head.answer(values[:, :-1], values[:, -1])
