"""`Model`: a user's model after it has been loaded and tried on a few of their images."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from surefoot.core.images import Preprocess

COSTLY = 2e13  # weights × an image's values. ViT-B/16 at 224 pixels has 1.3e13, and DETR on COCO's images 3.8e13.


@dataclass(frozen=True)
class Model:
    """A model's bare networks, with all that is needed to run them.

    The networks are kept unwrapped, so that dropout can be inserted at the module names that the user knows.
    """

    name: str
    trained: tuple[nn.Module, ...]  # private copies in eval mode; several make an ensemble; none if only `fresh` exists
    fresh: Callable[[], nn.Module] | None  # makes a network to train, from torch's current seed
    wrap: Callable[[nn.Module], nn.Module]  # wraps a bare network to take [0, 1] images and give the task's output
    preprocess: Preprocess
    preprocess_origin: str  # for the verdict: "from timm's configuration of resnet18", "as you stated"
    classes: tuple[str, ...]  # "0", "1", ... where nothing names them
    aliases: tuple[tuple[str, ...], ...] = ()  # other names of each class, such as its WordNet id
    assumed: bool = False  # the preprocessing is the base model's, which the user's weights may not share
    opaque: str = ""  # why dropout cannot be inserted and nothing can be trained, if so
    source_digest: str = ""  # a hash of what decides the outputs besides the tensors, such as code or an ONNX file
    feature_layer: str = ""  # the name of the layer whose input is an image's features, if there is one
    early_layers: tuple[str, ...] = ()  # the names of the layers whose inputs' channel stds are recorded
    arguments: Mapping[str, Any] = field(default_factory=dict)  # constructor arguments that surefoot inferred
    frozen: bool = False  # its head is a probe or was made from class names, so by default nothing finetunes it
    needs_probe: bool = False  # its last layer is blank, and is yet to be fitted on the training images
    notes: tuple[str, ...] = ()  # what was decided about it, for the report
    warnings: tuple[str, ...] = ()  # those decisions that are important enough for the verdict

    def is_costly(self, image_shape: Sequence[int]) -> bool:
        """Whether the model is so large, on images of this shape, that an audit does less by default.

        It goes by sizes and not by timing, so that no result depends on the machine.
        """
        weights = sum(each.numel() for module in self.trained[:1] for each in module.parameters())
        return weights * math.prod(image_shape) >= COSTLY
