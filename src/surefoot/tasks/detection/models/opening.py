"""Recognising and opening a detector: its weights, its preprocessing, and which of its classes the data annotates."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.core.process import keeping_generators
from surefoot.core.user_code import UserFunction
from surefoot.data.classes import numbered
from surefoot.data.decode import as_floats, prepare
from surefoot.models.letterbox import Letterbox
from surefoot.models.loaded import LoadedModel
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import choose_preprocess
from surefoot.models.registry import load_detector
from surefoot.models.sources.huggingface import framing_of, is_huggingface_detector, read_config
from surefoot.models.sources.onnx_model import OnnxDetector
from surefoot.models.sources.torchvision_zoo import is_torchvision_detector
from surefoot.models.sources.yolo.checkpoint import family_of_object, is_library_model
from surefoot.models.sources.yolo.network import YoloNetwork
from surefoot.models.surgery import resize_layer
from surefoot.tasks.detection.data.annotations import BACKGROUND, classes_of, shared_classes
from surefoot.tasks.detection.data.sources import holds_boxes
from surefoot.tasks.detection.models.adapters import (
    BlackBoxAdapter,
    MaskRcnnAdapter,
    SsdAdapter,
    TransformerAdapter,
    read_detections,
)
from surefoot.tasks.detection.models.graphs import GraphAdapter, Layout, choose_layout
from surefoot.tasks.detection.models.yolo import YoloAdapter
from surefoot.tasks.detection.options import DetectionOptions
from surefoot.tasks.detection.shapes import Shape
from surefoot.tasks.detection.unsupported import masks_error
from surefoot.tasks.opening import load_with_weights, members_differ_error

_TRIED_IMAGES = 3
_YOLO_NMS = 0.7  # Ultralytics' default


@dataclass(frozen=True)
class Detector:
    """An opened detector, with the settings that the detection task takes from it."""

    model: Model
    numbers: tuple[int, ...]  # the class of each of the network's labels; -1 for one that the data does not annotate
    nms: float  # the IoU from which boxes suppress each other
    shape: Shape = "box"  # what it gives, beside or in place of upright boxes


@keeping_generators()
def open_detector(
    options: ModelOptions, given: Any, task: DetectionOptions, data: ImageSet, to_train: bool
) -> Detector:
    """Load a detector, and match its labels to the data's classes.

    Args:
        options: The user's settings for the model.
        given: The user's module or function, or None to load the model that the options name.
        task: The user's settings for the task.
        data: The test images, or the training images if the run trains.
        to_train: Whether the run trains. `Model.fresh` then makes a network for the data's classes.
    """
    loaded = load_with_weights(options, given, to_train=to_train, load=load_detector)
    name, first = loaded.name, loaded.module
    if options.resize:
        raise InputError("A detector's images are never cropped. Give --size in place of --resize.")
    if to_train and not _is_ssd(first):
        raise InputError(f"{name} cannot be trained here: only torchvision's SSDs can. Set training.epochs = 0.")
    letterbox = loaded.framing if isinstance(loaded.framing, Letterbox) else None
    stated = options.model_copy(update={"size": None}) if letterbox else options  # the letterbox has taken the size
    preprocess, origin = choose_preprocess(loaded, stated, None, trained=loaded.trained)
    layout = _graph_layout(loaded, preprocess, options, data) if isinstance(first, OnnxDetector) else None
    is_raw_yolo = layout.form == "anchors" if layout else isinstance(first, YoloNetwork) and not first.design.end_to_end
    if task.nms and not (is_raw_yolo or is_torchvision_detector(first)):
        raise InputError(f"{name} gives finished boxes, so task.nms cannot reach its suppression. Set it in the model.")
    nms = task.nms or (_YOLO_NMS if is_raw_yolo else getattr(first, "nms_thresh", 0.5))
    adapter = partial(_adapter, loaded, preprocess, task, layout)
    wrap = adapter()
    shape: Shape = "box"
    for member in loaded.members:
        _update_label_count(member)
        _keep_weak_boxes(member, task.floor, task.most_boxes, task.nms)
    if to_train:
        classes = tuple(label for label in options.class_names() or classes_of(data) if label != BACKGROUND)
        numbers = (-1, *range(len(classes)))
    else:
        shape = _try_out(name, wrap(first), preprocess, data)
        wrap = adapter(None if task.boxes_only else shape)
        classes, numbers = shared_classes(_label_names(loaded, options, data, layout), data)
    model = Model(
        name=name,
        trained=() if to_train else loaded.members,
        fresh=partial(_new_ssd, loaded.new_network, len(numbers)) if to_train else None,
        wrap=wrap,
        preprocess=preprocess,
        preprocess_origin=origin,
        classes=classes,
        assumed=bool(options.weights and preprocess.normalises) and not (options.mean and options.std),
        opaque=loaded.opaque,
        source_digest=digest(loaded.digest, *filter(None, (loaded.framing, layout))),
        notes=loaded.notes + _notes_on(layout),
    )
    return Detector(model, numbers, nms, shape)


def _graph_layout(loaded: LoadedModel, preprocess: Preprocess, options: ModelOptions, data: ImageSet) -> Layout:
    """Decide how an ONNX graph's outputs are read, and stop it from computing any others."""
    assert data.images is not None and isinstance(loaded.module, OnnxDetector)
    adapter = GraphAdapter(loaded.module, preprocess, **_framing(loaded))
    names = len(options.class_names() or loaded.classes or classes_of(data))
    image = as_floats(prepare(data.images[0], preprocess)[None])
    with as_input_error(f"{loaded.name} fails on {data.ids[0]}. If it takes one size only, state --size"):
        layout = choose_layout(loaded.name, adapter, image, names, options.arguments)
    loaded.module.output_names = list(layout.outputs)
    return layout


def _framing(loaded: LoadedModel) -> dict[str, Any]:
    return {"letterbox" if isinstance(loaded.framing, Letterbox) else "framing": loaded.framing}


def _notes_on(layout: Layout | None) -> tuple[str, ...]:
    if layout is None or layout.form not in ("softmax", "sigmoid"):
        return ()
    last = ", whose last column stands for no object" if layout.form == "softmax" else ""
    return (f"The graph's output '{layout.outputs[0]}' was read as logits for a {layout.form}{last}.",)


def _adapter(
    loaded: LoadedModel,
    preprocess: Preprocess,
    task: DetectionOptions,
    layout: Layout | None,
    shape: Shape | None = None,
) -> Callable[[nn.Module], nn.Module]:
    module: Any = loaded.module
    if layout:
        settings = {"layout": layout, "masks": shape == "mask", "most": task.most_boxes, **_framing(loaded)}
        return partial(GraphAdapter, preprocess=preprocess, **settings)
    if isinstance(module, YoloNetwork):
        return partial(YoloAdapter, preprocess=preprocess, letterbox=loaded.framing, masks=shape == "mask")
    if _is_ssd(module):
        return partial(SsdAdapter, preprocess=preprocess)
    if is_huggingface_detector(module):
        framing = None if preprocess.resize else framing_of(module.config)
        return partial(TransformerAdapter, preprocess=preprocess, framing=framing)
    is_mask_rcnn = is_torchvision_detector(module) and hasattr(module, "roi_heads") and module.roi_heads.has_mask()
    kind = MaskRcnnAdapter if is_mask_rcnn else BlackBoxAdapter
    return partial(kind, preprocess=preprocess, most=task.most_boxes, shape=shape)


def _label_names(loaded: LoadedModel, options: ModelOptions, data: ImageSet, layout: Layout | None) -> tuple[str, ...]:
    """Return the name of each of the network's labels. Without names, they must be the data's classes in order."""
    counts = [layout.labels if layout else _label_count(member) for member in loaded.members]
    if len(set(counts)) > 1:
        raise members_differ_error(options, counts)
    count, own = counts[0], loaded.classes
    names = options.class_names() or (own if count in (None, len(own)) else ())
    if not names and data.classes is None:
        if count is not None and is_torchvision_detector(loaded.module):
            return BACKGROUND, *numbered(count)[1:]
        return numbered(count or len(classes_of(data)))
    if count is not None:
        names = names or classes_of(data)
        names = (BACKGROUND, *names) if is_torchvision_detector(loaded.module) and len(names) == count - 1 else names
    if not names or count not in (None, len(names)):
        raise InputError(
            f"{loaded.name} needs a name for each of its {f'{count} ' if count else ''}labels, from label 0 on. "
            "Pass --classes with a file of them, one a line (in Python: classes=)."
        )
    return names


def _label_count(module: Any) -> int | None:
    """The number of labels that a detector can give, or None if it comes from no known library."""
    if isinstance(module, YoloNetwork):
        return module.design.classes
    if is_huggingface_detector(module):
        return module.config.num_labels
    if not is_torchvision_detector(module):
        return None
    if hasattr(module, "roi_heads"):
        return module.roi_heads.box_predictor.cls_score.out_features
    head = module.head.classification_head
    return head.num_columns if _is_ssd(module) else head.num_classes


@torch.no_grad()
def _try_out(name: str, adapter: Any, preprocess: Preprocess, data: ImageSet) -> Shape:
    """Run the detector on noise, so that a wrong input size is refused before any long work, and say what it gives.

    A detector that finds nothing may leave out its masks too, so it is then given the first few images.
    """
    if isinstance(adapter, YoloAdapter):  # its letterbox takes any size
        return adapter.gives
    height, width = preprocess.resize if isinstance(preprocess.resize, tuple) else (256, 256)
    with as_input_error(f"{name} fails on an RGB image of {height}×{width}. State its input with --size"):
        noise = torch.rand(1, preprocess.channels or 3, height, width)
        if not isinstance(adapter, BlackBoxAdapter):
            adapter(noise)
            return adapter.gives
        (found,) = read_detections(adapter.detect(noise), 1)
    for position in range(min(len(data), _TRIED_IMAGES)):
        if found.shape == "box" and not len(found.table) and data.images is not None:
            image = as_floats(prepare(data.images[position], preprocess)[None])
            with as_input_error(f"{name} fails on {data.ids[position]}"):
                (found,) = read_detections(adapter.detect(image), 1)
    return found.shape


def is_detector(options: ModelOptions, model: Any, data: Any) -> bool:
    """Whether a model is a detector. VOC and COCO folders hold masks too, so the data alone cannot say."""
    if is_library_model(model):
        return family_of_object(model) == "detector"
    if model is not None and (is_torchvision_detector(model) or is_huggingface_detector(model)):
        return True
    is_hub, is_factory = options.name.lower().startswith("hf:"), ".py:" in options.name.lower()
    if model is None and is_hub:
        with as_input_error(f"Cannot open {options.name}"):
            config = read_config(options.name[3:])
        architectures = config.architectures or ()
        with_masks = ("ForSegmentation", "ForInstanceSegmentation", "ForUniversalSegmentation")
        gives_masks = any(name.endswith(with_masks) for name in architectures)
        if gives_masks and holds_boxes(data):
            mend = (
                "Save its masks as COCO results, and give those to surefoot score. "
                "To judge a Mask2Former or MaskFormer by each pixel's class instead, give --task segmentation."
            )
            raise masks_error(f"{options.name} predicts", mend)
        return any(name.endswith("ForObjectDetection") for name in architectures)
    if not (model is not None or is_factory) or not holds_boxes(data):
        return False
    if model is None:
        with as_input_error(f"Cannot open {options.name}"):
            model = UserFunction.named(options.name)(**options.arguments)
    if is_library_model(model):
        return family_of_object(model) == "detector"
    return not isinstance(model, nn.Module) or is_huggingface_detector(model) or _returns_boxes(model, options)


@torch.no_grad()
def _returns_boxes(module: nn.Module, options: ModelOptions) -> bool:
    """Whether the module returns boxes. Any list of dicts counts, so that a wrong key gets a detector's error later."""
    with suppress(Exception):  # the user's own code may raise anything
        private = load_detector(options, module).module.eval()
        answer = private(torch.zeros(1, 3, *(options.shape or (256, 256))))
        if not (isinstance(answer, list) and isinstance(answer[0], Mapping)):
            read_detections(answer, 1)
        return True
    return False


def _is_ssd(module: nn.Module) -> bool:
    return any(kind.__name__ == "SSD" for kind in type(module).__mro__) and is_torchvision_detector(module)


def _new_ssd(start: Callable[[], nn.Module], labels: int) -> nn.Module:
    """Return a network from `start` whose classification head has so many labels, the background included."""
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


def _update_label_count(module: Any) -> None:
    """Update the class count that a one-stage head keeps, since loading the weights may have resized its layers."""
    head = getattr(getattr(module, "head", None), "classification_head", None)
    if head is not None and _is_ssd(module):
        anchors = module.anchor_generator.num_anchors_per_location()[-1]
        head.num_columns = _last_convolution(head).out_channels // anchors
    elif head is not None and is_torchvision_detector(module):
        head.num_classes = head.cls_logits.out_channels // head.num_anchors


def _keep_weak_boxes(module: nn.Module, floor: float, most: int, nms: float | None) -> None:
    """Make a torchvision detector list its weak boxes too, and leave normalising to the adapter."""
    settings = {"score_thresh": floor, "detections_per_img": most} | ({"nms_thresh": nms} if nms else {})
    for name, part in module.named_modules():
        if hasattr(part, "detections_per_img"):
            vars(part).update(settings)
        if name == "transform" and hasattr(part, "image_mean"):
            vars(part).update(image_mean=[0.0], image_std=[1.0])


def _last_convolution(module: nn.Module) -> Any:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)][-1]
