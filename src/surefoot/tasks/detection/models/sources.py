"""Where detectors come from: torchvision, Hugging Face, a factory, a module or a plain callable."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from torch import nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Preprocess
from surefoot.core.user_code import FUNCTION_ADDRESS, UserFunction, code_digest
from surefoot.models.options import ModelOptions
from surefoot.models.sources.huggingface import huggingface_card, open_huggingface
from surefoot.models.sources.source import Card, Source
from surefoot.models.sources.torchvision_zoo import find_weights
from surefoot.tasks.detection.models.adapters import Function
from surefoot.tasks.detection.models.framing import framing_of

_AS_THEY_ARE = Card("RGB in [0, 1], as a detector that prepares its own input takes it", Preprocess(channels=3), True)
_WITHOUT_EPSILON = {f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")}


def open_detector_source(name: str, options: ModelOptions, model: Any = None) -> Source:
    kind, _, rest = name.partition(":")
    with as_input_error(f"Cannot open {name}"):
        if model is not None:
            return _own(model, options)
        if kind.lower() == "torchvision":
            return _torchvision(rest, options)
        if kind.lower() == "hf":
            return _huggingface(rest, options)
        if re.fullmatch(FUNCTION_ADDRESS, name, re.IGNORECASE):
            factory = UserFunction.named(name)
            build = partial(factory, **options.arguments)
            source = _own(build(), options)
            key = digest(source.digest, code_digest(factory), options.arguments)
            return replace(source, build=build, builds_anew=True, digest=key)
    raise InputError(f"'{name}' does not name a detector. Write torchvision:NAME, hf:NAME or file.py:factory.")


def is_torchvision(module: Any) -> bool:
    return hasattr(getattr(module, "transform", None), "image_mean")


def is_huggingface(module: Any) -> bool:
    return any(kind.__name__.endswith("ForObjectDetection") for kind in type(module).__mro__)


def _own(model: Any, options: ModelOptions) -> Source:
    if not callable(model):
        raise InputError(f"A detector is a name, a torch.nn.Module or a function, not a {type(model).__name__}.")
    names = getattr(model, "classes", ())
    classes = tuple(map(str, [names[key] for key in sorted(names)] if isinstance(names, Mapping) else names))
    if not isinstance(model, nn.Module):
        opaque = "a plain callable is a black box, so it takes no dropout, training or other weights"
        # Its weights cannot be seen, so no earlier run's results can be trusted to be its own.
        return Source(Function(model), replace(_AS_THEY_ARE, classes=classes), True, opaque=opaque, digest=uuid4().hex)
    module = copy_module(model).cpu().float()
    card = _card(module)
    return Source(module, replace(card, classes=classes or card.classes), options.pretrained)


def _card(module: Any) -> Card:
    if is_huggingface(module):
        return _huggingface_card(module.config)
    if not is_torchvision(module):
        return _AS_THEY_ARE
    from torchvision.models.detection import SSD300_VGG16_Weights

    mean, std = tuple(module.transform.image_mean), tuple(module.transform.image_std)
    preprocess = Preprocess(channels=3, mean=mean, std=std)
    coco = tuple(SSD300_VGG16_Weights.COCO_V1.meta["categories"])
    return Card("from the detector's own transform, which also resizes", preprocess, True, coco)


def _torchvision(name: str, options: ModelOptions) -> Source:
    """`arguments.backbone = "timm:NAME"` starts SSD300 from timm's VGG-16, in place of torchvision's weights."""
    from torchvision import models

    architecture, weights = find_weights(name, models.detection, "detector")
    arguments = dict(options.arguments)
    backbone = arguments.pop("backbone", "")
    build = partial(_build, architecture, backbone, **arguments)
    if architecture in _WITHOUT_EPSILON and weights.name == "COCO_V1":
        build = partial(_without_epsilon, build)
    whole = options.wants_own_weights and not backbone
    module = build(weights=weights) if whole else build()
    return Source(module, replace(_card(module), classes=tuple(weights.meta["categories"])), whole, build)


def _without_epsilon(build: Callable[..., nn.Module], **arguments: Any) -> nn.Module:
    """torchvision does this only as it downloads those weights, but whatever came from them needs it too."""
    module = build(**arguments)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = 1e-30  # torch refuses 0 in training mode
    return module


def _build(architecture: str, backbone: str, **arguments: Any) -> nn.Module:
    from torchvision import models

    if not backbone:
        return models.get_model(architecture, **{"weights_backbone": None} | arguments)
    import timm

    if architecture != "ssd300_vgg16" or not backbone.startswith("timm:vgg16."):
        raise InputError("model.arguments.backbone is for torchvision:ssd300_vgg16, and names one of timm:vgg16.*.")
    vgg: Any = timm.create_model(backbone.removeprefix("timm:"), pretrained=True, features_only=True)
    normalisation = {"image_mean": vgg.pretrained_cfg["mean"], "image_std": vgg.pretrained_cfg["std"]}
    module: Any = models.get_model(architecture, weights_backbone=None, **normalisation | arguments)
    # SSD keeps VGG's thirteen convolutions in order, but conv5 under other names.
    theirs, ours = ([part for part in net.modules() if isinstance(part, nn.Conv2d)] for net in (vgg, module.backbone))
    for source, target in zip(theirs[:13], ours, strict=False):
        target.load_state_dict(source.state_dict())
    return module


def _huggingface(name: str, options: ModelOptions) -> Source:
    source = open_huggingface(name, options, "AutoModelForObjectDetection")
    return replace(source, card=_card(source.module))


def _huggingface_card(config: Any) -> Card:
    card, framing = huggingface_card(config), framing_of(config)
    if card.preprocess is None or framing is None:
        return card
    origin = f"{card.origin}, then {framing.describe()}"
    return replace(card, origin=origin, preprocess=replace(card.preprocess, resize=None, crop=None))
