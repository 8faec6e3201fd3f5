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
from surefoot.tasks.detection.data.classes import BACKGROUND, classes_of, shared_classes
from surefoot.tasks.detection.models.adapters import BlackBoxAdapter, SsdAdapter, TransformerAdapter
from surefoot.tasks.detection.models.huggingface_detectors import (
    framing_of,
    is_huggingface,
)
from surefoot.tasks.detection.models.sources import open_detector_source
from surefoot.tasks.detection.models.torchvision_detectors import (
    fresh_ssd,
    is_ssd,
    is_torchvision,
    label_count,
    undo_cut_off,
    update_label_count,
)
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.unsupported import masks_error, returns_masks


@dataclass(frozen=True)
class Detector:
    model: Model
    numbers: tuple[int, ...]  # the class of each of the network's labels; -1 for one that the data does not annotate
    nms: float


@torch.random.fork_rng(devices=[])
def open_detector(
    options: ModelOptions, given: Any, task: DetectionOptions, data: ImageSet, to_train: bool
) -> Detector:
    if options.name.lower().startswith("torchvision:maskrcnn") and not task.boxes_only:  # before any download
        raise masks_error(f"{options.name} predicts")
    networks = open_networks(options, given, to_train=to_train, opener=open_detector_source)
    name, first = networks.name, networks.members[0]
    if options.resize:
        raise InputError("A detector's images are never cropped. Give --size in place of --resize.")
    if to_train and not is_ssd(first):
        raise InputError(f"{name} cannot be trained here: only torchvision's SSDs can. Set training.epochs = 0.")
    preprocess, origin = choose_preprocess(name, options, networks.card, None, trained=networks.learned)
    if task.nms and not is_torchvision(first):
        raise InputError(f"{name} gives finished boxes, so task.nms cannot reach its suppression. Set it in the model.")
    nms = task.nms or getattr(first, "nms_thresh", 0.5)
    wrap = _adapter(first, preprocess, task)
    for member in networks.members:
        update_label_count(member)
        undo_cut_off(member, task.floor, task.most_boxes, task.nms)
    stated = options.class_names()
    if to_train:
        classes = tuple(label for label in stated or classes_of(data) if label != BACKGROUND)
        numbers = (-1, *range(len(classes)))
    else:
        _try_out(name, wrap(first), preprocess, task.boxes_only)
        classes, numbers = shared_classes(_label_names(networks, stated, data), data)
    model = Model(
        name=name,
        trained=() if to_train else networks.members,
        fresh=partial(fresh_ssd, networks.start, len(numbers)) if to_train else None,
        wrap=wrap,
        preprocess=preprocess,
        preprocess_origin=origin,
        classes=classes,
        assumed=bool(options.weights and preprocess.normalises) and not (options.mean and options.std),
        opaque=networks.opaque,
        source_digest=digest(networks.digest),
    )
    return Detector(model, numbers, nms)


def _adapter(module: Any, preprocess: Preprocess, task: DetectionOptions) -> Callable[[nn.Module], nn.Module]:
    if is_ssd(module):
        return partial(SsdAdapter, preprocess=preprocess)
    if is_huggingface(module):
        framing = None if preprocess.resize else framing_of(module.config)
        return partial(TransformerAdapter, preprocess=preprocess, framing=framing)
    return partial(BlackBoxAdapter, preprocess=preprocess, most=task.most_boxes)


def _label_names(networks: Networks, stated: tuple[str, ...] | None, data: ImageSet) -> tuple[str, ...]:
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
    return label_count(module) if is_torchvision(module) else None


def _try_out(name: str, adapter: Any, preprocess: Preprocess, boxes_only: bool) -> None:
    height, width = preprocess.resize if isinstance(preprocess.resize, tuple) else (256, 256)
    failure = f"{name} fails on an RGB image of {height}×{width}. State its input with --size"

    def refuse_masks(module: nn.Module, inputs: Any, output: Any) -> None:
        if not boxes_only and returns_masks(output):
            raise masks_error(f"{name} predicts")

    with as_input_error(failure), torch.no_grad(), adapter.module.register_forward_hook(refuse_masks):
        adapter(torch.rand(1, 3, height, width))
