"""A user's model, opened."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from surefoot.core.images import Preprocess

COSTLY = 2e13  # weights × an image's values. ViT-B/16 at 224 pixels has 1.3e13, and DETR on COCO's images 3.8e13.


@dataclass(frozen=True)
class Model:
    """Bare modules, into which dropout can be inserted by the user's own module names, and all that goes with them."""

    name: str
    trained: tuple[nn.Module, ...]  # private copies in eval mode; several make an ensemble; none if only `fresh` exists
    fresh: Callable[[], nn.Module] | None  # a network to train, drawn from torch's current seed
    wrap: Callable[[nn.Module], nn.Module]  # bare module -> one from unnormalised images to the task's raw output
    preprocess: Preprocess
    preprocess_origin: str  # for the verdict: "from timm's configuration of resnet18", "as you stated"
    classes: tuple[str, ...]  # "0", "1", ... where nothing names them
    aliases: tuple[tuple[str, ...], ...] = ()  # other names of each class, such as its WordNet id
    assumed: bool = False  # the preprocessing is the base model's, which the user's weights may not share
    opaque: str = ""  # why dropout cannot be inserted and nothing can be trained, if so
    source_digest: str = ""  # of whatever decides the outputs apart from the modules' tensors: code, an ONNX file
    feature_layer: str = ""  # the name of the layer whose input is an image's features, if there is one
    early_layers: tuple[str, ...] = ()  # the names of the layers whose inputs are watched for signs of shift
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of its constructor, that were decided by evidence
    notes: tuple[str, ...] = ()  # what was decided about it, for the report
    warnings: tuple[str, ...] = ()  # the same, where it belongs in the verdict

    def is_costly(self, image_shape: Sequence[int]) -> bool:
        """Whether an audit's defaults are thinned. It goes by sizes, since no result may depend on a clock."""
        weights = sum(each.numel() for module in self.trained[:1] for each in module.parameters())
        return weights * math.prod(image_shape) >= COSTLY
