"""torchvision:NAME, or torchvision:NAME.WEIGHTS for other weights than the default ones."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from surefoot.core.errors import InputError, unknown_name
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source

# What torchvision sets only as it downloads the weights. For a user's own, `choose_input_transform` decides.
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
    crop = transform.crop_size[0], transform.crop_size[-1]
    card = _card(architecture, weights, Preprocess(transform.resize_size[0], crop, transform.interpolation.value))
    module = build(weights=weights if options.wants_own_weights else None)
    return Source(module, card, options.wants_own_weights, build)


def open_torchvision_segmenter(name: str, options: ModelOptions) -> Source:
    """The argument `backbone` names timm weights to start a ResNet from."""
    from torchvision import models

    architecture, weights = find_weights(name, models.segmentation, "segmenter")
    arguments = dict(options.arguments)
    backbone = arguments.pop("backbone", "")
    build = partial(_create_segmenter, architecture, _timm_state(backbone) if backbone else {}, **arguments)
    pretrained = options.wants_own_weights and not backbone
    # The user's own weights were not trained at torchvision's size, so their images are left as they are.
    card = _card(architecture, weights, Preprocess(weights.transforms().resize_size[0] if pretrained else None))
    return Source(build(weights=weights if pretrained else None), card, pretrained, build, digest=backbone)


def _create_segmenter(architecture: str, backbone: dict[str, Tensor], **arguments: Any) -> nn.Module:
    from torchvision import models

    module: Any = models.get_model(architecture, weights_backbone=None, **arguments)
    module.aux_classifier = None  # it only helps a backbone to train
    if backbone:
        if missing := module.backbone.state_dict().keys() - backbone.keys():
            raise InputError(f"That backbone lacks {min(missing)} of {architecture}. Name a ResNet of its depth.")
        module.backbone.load_state_dict(backbone, strict=False)
    return module


def _timm_state(name: str) -> dict[str, Tensor]:
    import timm

    return timm.create_model(name.removeprefix("timm:"), pretrained=True).state_dict()


def _card(architecture: str, weights: Any, preprocess: Preprocess) -> Card:
    transform = weights.transforms()
    preprocess = replace(preprocess, channels=3, mean=tuple(transform.mean), std=tuple(transform.std))
    origin = f"from torchvision's {weights.name} weights of {architecture}"
    return Card(origin, preprocess, knows_normalisation=True, classes=tuple(weights.meta["categories"]))
