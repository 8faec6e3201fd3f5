"""torchvision's DeepLabV3, FCN and LR-ASPP. The argument `backbone` names timm weights to start a ResNet from."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source
from surefoot.models.sources.torchvision_zoo import find_weights

PATTERN = r"torchvision:((?:deeplab|fcn|lraspp).*)"


def open_torchvision_segmenter(name: str, options: ModelOptions) -> Source:
    from torchvision import models

    architecture, weights = find_weights(name, models.segmentation, "segmenter")
    arguments = dict(options.arguments)
    backbone = arguments.pop("backbone", "")
    build = partial(_create, architecture, _timm_state(backbone) if backbone else {}, **arguments)

    transform, pretrained = weights.transforms(), options.wants_own_weights and not backbone
    # The user's own weights were not trained at torchvision's size, so their images are left as they are.
    resize = transform.resize_size[0] if pretrained else None
    preprocess = Preprocess(resize, channels=3, mean=tuple(transform.mean), std=tuple(transform.std))
    origin = f"from torchvision's {weights.name} weights of {architecture}"
    card = Card(origin, preprocess, knows_normalisation=True, classes=tuple(weights.meta["categories"]))
    return Source(build(weights=weights if pretrained else None), card, pretrained, build, digest=backbone)


def _create(architecture: str, backbone: dict[str, Tensor], **arguments: Any) -> nn.Module:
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
