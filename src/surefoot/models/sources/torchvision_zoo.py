"""torchvision:NAME, or torchvision:NAME.WEIGHTS for other weights than the default ones."""

from functools import partial
from types import ModuleType
from typing import Any

from surefoot.core.errors import unknown_name
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source

# What torchvision sets only as it downloads the weights, but any that were finetuned from them need too.
_RESCALING = {"transform_input": True, "init_weights": False}
_AS_PRETRAINED = {"googlenet": _RESCALING | {"aux_logits": False}, "inception_v3": _RESCALING}


def find_weights(name: str, family: ModuleType, kind: str) -> tuple[str, Any]:
    """The architecture and weights that NAME or NAME.WEIGHTS stands for, within one of torchvision's families."""
    from torchvision import models

    architecture, _, tag = name.lower().partition(".")
    if architecture not in (known := models.list_models(family)):
        raise unknown_name(f"torchvision {kind}", architecture, known)
    choices = models.get_model_weights(architecture).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise unknown_name(f"{architecture} weights", tag.upper(), choices)
    return architecture, weights


def open_torchvision(name: str, options: ModelOptions) -> Source:
    from torchvision import models

    architecture, weights = find_weights(name, models, "classifier")
    transform = weights.transforms()
    arguments = {"image_size": transform.crop_size[0]} if architecture.startswith("vit_") else {}
    build = partial(
        models.get_model, architecture, **arguments | _AS_PRETRAINED.get(architecture, {}) | options.arguments
    )

    preprocess = Preprocess(
        resize=transform.resize_size[0],
        crop=(transform.crop_size[0], transform.crop_size[-1]),
        interpolation=transform.interpolation.value,
        channels=3,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    origin = f"from torchvision's {weights.name} weights of {architecture}"
    card = Card(origin, preprocess, knows_normalisation=True, classes=tuple(weights.meta["categories"]))
    module = build(weights=weights if options.wants_own_weights else None)
    return Source(module, card, options.wants_own_weights, build)
