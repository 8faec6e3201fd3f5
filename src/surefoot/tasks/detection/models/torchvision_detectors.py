"""torchvision's detectors: building them, and the settings that they keep beside their layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source
from surefoot.models.sources.torchvision_zoo import find_weights
from surefoot.models.surgery import resize_layer

_WITHOUT_EPSILON = {f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")}


def is_torchvision(module: Any) -> bool:
    return hasattr(getattr(module, "transform", None), "image_mean")


def is_ssd(module: nn.Module) -> bool:
    return any(kind.__name__ == "SSD" for kind in type(module).__mro__) and is_torchvision(module)


def torchvision_card(module: Any) -> Card:
    from torchvision.models.detection import SSD300_VGG16_Weights

    preprocess = Preprocess(channels=3, mean=tuple(module.transform.image_mean), std=tuple(module.transform.image_std))
    coco = tuple(SSD300_VGG16_Weights.COCO_V1.meta["categories"])
    return Card("from the detector's own transform, which also resizes", preprocess, True, coco)


def open_torchvision_detector(name: str, options: ModelOptions) -> Source:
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
    return Source(module, replace(torchvision_card(module), classes=tuple(weights.meta["categories"])), whole, build)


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


def fresh_ssd(start: Callable[[], nn.Module], labels: int) -> nn.Module:
    module: Any = start()
    head = module.head.classification_head
    if head.num_columns != labels:
        for part in head.module_list:
            layer = _last_convolution(part)
            resize_layer(layer, layer.out_channels // head.num_columns * labels)
            # Nearly every anchor is background; starting from that spares the first steps.
            layer.bias.data.view(-1, labels)[:, 0] = 4
        head.num_columns = labels
    return module


def label_count(module: Any) -> int:
    if hasattr(module, "roi_heads"):
        return module.roi_heads.box_predictor.cls_score.out_features
    head = module.head.classification_head
    return head.num_columns if is_ssd(module) else head.num_classes


def update_label_count(module: Any) -> None:
    """A one-stage head keeps its class count beside its layers, which weights for other classes have resized."""
    head = getattr(getattr(module, "head", None), "classification_head", None)
    if head is not None and is_ssd(module):
        anchors = module.anchor_generator.num_anchors_per_location()[-1]
        head.num_columns = _last_convolution(head).out_channels // anchors
    elif head is not None and is_torchvision(module):
        head.num_classes = head.cls_logits.out_channels // head.num_anchors


def undo_cut_off(module: nn.Module, floor: float, most: int, nms: float | None) -> None:
    """Make a torchvision detector list its weak boxes too, and leave normalising to the adapter."""
    settings = {"score_thresh": floor, "detections_per_img": most} | ({"nms_thresh": nms} if nms else {})
    for name, part in module.named_modules():
        if hasattr(part, "detections_per_img"):
            vars(part).update(settings)
        if name == "transform" and hasattr(part, "image_mean"):
            vars(part).update(image_mean=[0.0], image_std=[1.0])


def _last_convolution(module: nn.Module) -> Any:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)][-1]
