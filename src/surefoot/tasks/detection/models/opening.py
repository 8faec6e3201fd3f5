"""Open a detector: its networks, its preprocessing, and which of its classes the data can judge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.data.classes import numbered
from surefoot.models.networks import Networks, open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import choose_preprocess
from surefoot.models.surgery import resize_layer
from surefoot.tasks.detection.data.classes import BACKGROUND, classes_of, shared_classes
from surefoot.tasks.detection.models.adapters import BlackBoxAdapter, SsdAdapter, TransformerAdapter, undo_cut_off
from surefoot.tasks.detection.models.framing import framing_of
from surefoot.tasks.detection.models.sources import is_huggingface, is_torchvision, open_detector_source
from surefoot.tasks.detection.options import DetectionOptions


@dataclass(frozen=True)
class Detector:
    model: Model
    numbers: tuple[int, ...]  # the class of each of the network's labels; -1 for one that the data does not annotate
    nms: float


@torch.random.fork_rng(devices=[])
def open_detector(
    options: ModelOptions, given: Any, task: DetectionOptions, data: ImageSet, to_train: bool
) -> Detector:
    networks = open_networks(options, given, to_train=to_train, opener=open_detector_source)
    name, first = networks.name, networks.members[0]
    if options.resize:
        raise InputError("A detector's images are never cropped. Give --size in place of --resize.")
    if to_train and not _is_ssd(first):
        raise InputError(f"{name} cannot be trained here: only torchvision's SSDs can. Set training.epochs = 0.")
    preprocess, origin = choose_preprocess(name, options, networks.card, None, trained=networks.learned)
    if task.nms and not is_torchvision(first):
        raise InputError(f"{name} gives finished boxes, so task.nms cannot reach its suppression. Set it in the model.")
    nms = task.nms or getattr(first, "nms_thresh", 0.5)
    wrap = _adapter(first, preprocess, task)
    for member in networks.members:
        _recount(member)
        undo_cut_off(member, task.floor, task.most_boxes, task.nms)
    stated = options.class_names()
    if to_train:
        classes = tuple(label for label in stated or classes_of(data) if label != BACKGROUND)
        numbers = (-1, *range(len(classes)))
    else:
        height, width = (preprocess.resize if isinstance(preprocess.resize, tuple) else None) or (256, 256)
        with (
            as_input_error(f"{name} fails on an RGB image of {height}×{width}. State its input with --size"),
            torch.no_grad(),
        ):
            wrap(first)(torch.rand(1, 3, height, width))
        classes, numbers = shared_classes(_labels(networks, stated, data), data)
    model = Model(
        name=name,
        trained=() if to_train else networks.members,
        fresh=partial(_fresh_ssd, networks.start, len(numbers)) if to_train else None,
        wrap=wrap,
        preprocess=preprocess,
        preprocess_origin=origin,
        classes=classes,
        assumed=bool(options.weights and preprocess.normalises) and not (options.mean and options.std),
        opaque=networks.opaque,
        source_digest=digest(networks.digest),
    )
    return Detector(model, numbers, nms)


def _is_ssd(module: nn.Module) -> bool:
    return any(kind.__name__ == "SSD" for kind in type(module).__mro__) and is_torchvision(module)


def _adapter(module: Any, preprocess: Preprocess, task: DetectionOptions) -> Callable[[nn.Module], nn.Module]:
    if _is_ssd(module):
        return partial(SsdAdapter, preprocess=preprocess)
    if is_huggingface(module):
        framing = None if preprocess.resize else framing_of(module.config)
        return partial(TransformerAdapter, preprocess=preprocess, framing=framing)
    return partial(BlackBoxAdapter, preprocess=preprocess, most=task.most_boxes)


def _fresh_ssd(start: Callable[[], nn.Module], labels: int) -> nn.Module:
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


def _labels(networks: Networks, stated: tuple[str, ...] | None, data: ImageSet) -> tuple[str, ...]:
    """The name of each of the network's labels. One with no names must have just the data's classes, in order."""
    counts = {_label_count(member) for member in networks.members}
    if len(counts) > 1:
        raise InputError(f"An ensemble's members must share their classes, but their counts differ: {some(counts)}.")
    (count,), own = counts, networks.card.classes
    names = stated or (own if count in (None, len(own)) else ())
    if not names and data.classes is None:
        if count is not None and is_torchvision(networks.members[0]):
            return BACKGROUND, *numbered(count)[1:]
        return numbered(count or len(classes_of(data)))
    if count is not None:
        names = names or classes_of(data)
        names = (BACKGROUND, *names) if is_torchvision(networks.members[0]) and len(names) == count - 1 else names
    if not names or count not in (None, len(names)):
        raise InputError(
            f"{networks.name} needs a name for each of its {f'{count} ' if count else ''}labels, from label 0 on. "
            "Pass --classes with a file of them, one a line (in Python: classes=)."
        )
    return names


def _label_count(module: Any) -> int | None:
    if is_huggingface(module):
        return module.config.num_labels
    if not is_torchvision(module):
        return None
    if hasattr(module, "roi_heads"):
        return module.roi_heads.box_predictor.cls_score.out_features
    head = module.head.classification_head
    return head.num_columns if _is_ssd(module) else head.num_classes


def _recount(module: Any) -> None:
    """A one-stage head keeps its class count beside its layers, which weights for other classes have resized."""
    head = getattr(getattr(module, "head", None), "classification_head", None)
    if head is not None and _is_ssd(module):
        anchors = module.anchor_generator.num_anchors_per_location()[-1]
        head.num_columns = _last_convolution(head).out_channels // anchors
    elif head is not None and is_torchvision(module):
        head.num_classes = head.cls_logits.out_channels // head.num_anchors


def _last_convolution(module: nn.Module) -> Any:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)][-1]
