"""hf:NAME, on the Hugging Face hub or in a local folder. Code that comes with a model is never run."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from surefoot.core.errors import InputError, import_extra
from surefoot.core.images import Interpolation, Preprocess, in_network_order
from surefoot.data.decode import as_floats, prepare
from surefoot.models.options import ModelOptions
from surefoot.models.sources.source import Card, Source
from surefoot.models.sources.stored_settings import is_numeric_setting
from surefoot.models.sources.timm_zoo import timm_preprocess

_RESAMPLING: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_REACHES_OUT = re.compile(
    r"name_or_path|auto_map|custom_|_implementation|pretrained|checkpoint|quantization|remote"
    r"|^(backbone|architecture|backbone_kwargs|use_timm_backbone)$"
)
_WRAP = "Wrap the model in a module that does the same, and name it as file.py:factory."
_TIMM_NAMES = {"timm_backbone": "backbone", "timm_wrapper": "architecture"}  # the key that holds one, by model type


def open_huggingface(name: str, options: ModelOptions, auto_class: str = "") -> Source:
    with _quiet_transformers() as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options.arguments)
        auto_class = auto_class or _auto_class((config.architectures or [""])[0])
        kind = getattr(config, "problem_type", None)
        if kind == "regression" or (kind == "multi_label_classification" and config.num_labels > 1):
            raise InputError(
                f"{name} was trained for {kind}, so its outputs are not the chances of classes that exclude each "
                "other. If they are, give --set model.arguments.problem_type=single_label_classification."
            )
        build = partial(_create, config, auto_class)
        if not options.wants_own_weights:
            module = build()
            return Source(module, huggingface_card(config), trained=False, build=build, old_keys=_old_keys(module))
        module, report = getattr(transformers, auto_class).from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    # transformers fills in whatever the checkpoint lacks with random numbers.
    return Source(module, huggingface_card(config), True, build, untrained_head=bool(report["missing_keys"]))


def _auto_class(architecture: str) -> str:
    if architecture.endswith(("UniversalSegmentation", "InstanceSegmentation")):
        raise InputError(
            f"{architecture} answers with queries, not with scores for each pixel. "
            "Wrap it in a module that combines them, and name that as file.py:factory."
        )
    segments = architecture.endswith("SemanticSegmentation")
    return "AutoModelForSemanticSegmentation" if segments else "AutoModelForImageClassification"


def _create(config: Any, auto_class: str) -> nn.Module:
    with _quiet_transformers() as transformers:
        return getattr(transformers, auto_class).from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
        )


def portable_config(module: Any) -> dict[str, Any]:
    """All that it takes to build the architecture again, as JSON."""
    config = json.loads(module.config.to_json_string(use_diff=False))
    return _inert(config | {"architectures": [type(module).__name__]})


def from_portable_config(settings: dict[str, Any]) -> nn.Module:
    (architecture,) = settings["architectures"]
    with _quiet_transformers() as transformers:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(_inert(settings))
    detects = architecture.endswith("ForObjectDetection")
    return _create(config, "AutoModelForObjectDetection" if detects else _auto_class(architecture))


def _inert(settings: Any) -> Any:
    """Without the keys that name a path, a download or code. A name from timm's own list is none of those."""
    if not isinstance(settings, dict):
        return list(map(_inert, settings)) if isinstance(settings, list) else settings
    name = _TIMM_NAMES.get(str(settings.get("model_type")))
    listed = re.fullmatch(r"[\w.-]+", str(settings.get(name)))
    return {
        key: _inert(each)
        for key, each in settings.items()
        if (key == name and listed) or is_numeric_setting(key, each) or not _REACHES_OUT.search(key)
    }


def _old_keys(module: Any) -> dict[str, str]:
    """transformers has renamed many layers, but still saves them under their former names."""
    from transformers.core_model_loading import revert_weight_conversion

    state = module.state_dict()
    keys = {tensor.data_ptr(): key for key, tensor in state.items()}
    saved = revert_weight_conversion(module, state)
    return {old: keys[tensor.data_ptr()] for old, tensor in saved.items() if tensor.data_ptr() in keys}


def huggingface_card(config: Any) -> Card:
    classes = tuple(str(name) for _, name in sorted(config.id2label.items()))
    if all(name.startswith("LABEL_") for name in classes):  # transformers' placeholders
        classes = ()
    if (processor := find_processor(config)) is None:  # the user will be asked
        return Card(classes=classes)
    origin = f"from the image processor of {config.name_or_path}"
    reduces = bool(getattr(processor, "do_reduce_labels", False) or getattr(processor, "reduce_labels", None) is True)
    return Card(origin, _preprocess(processor), knows_normalisation=True, classes=classes, reduces_labels=reduces)


def find_processor(config: Any) -> Any:
    """None for a model that was saved without one."""
    with _quiet_transformers() as transformers, suppress(OSError, ValueError):
        return transformers.AutoImageProcessor.from_pretrained(config.name_or_path, trust_remote_code=False)
    return None


def _preprocess(processor: Any) -> Preprocess:
    """Processors differ in what their settings mean, so this watches what one does to plain images."""
    if hasattr(processor, "data_config"):
        return timm_preprocess(processor.data_config)

    # A detector's adapter does its own padding.
    usual = {"do_pad": False} if hasattr(processor, "post_process_object_detection") else {}

    def process(colour: str, size: tuple[int, int] = (600, 300), **settings: bool) -> torch.Tensor:
        return processor(Image.new("RGB", size, colour), return_tensors="pt", **usual | settings).pixel_values[0]

    black, white, red = (process(colour) for colour in ("black", "white", "red"))
    bgr = len(black) == 3 and torch.allclose(red[0], black[0]) and not torch.allclose(red[2], black[2])
    black, white, red = (in_network_order(each, bgr) for each in (black, white, red))
    if (pads := bool((white == black).any())) or torch.allclose(red[0], black[0]):
        raise InputError(
            f"{type(processor).__name__} {'pads the images' if pads else 'reorders the colour channels'}. {_WRAP}"
        )
    std = 1 / (white - black).double().mean((1, 2))
    mean = -black.double().mean((1, 2)) * std
    wide, tall = (process("black", size, do_center_crop=False).shape for size in ((600, 300), (300, 600)))
    (_, height, width), crop = wide, (black.shape[1], black.shape[2])
    resize: int | tuple[int, int] | None = (height, width) if wide == tall else height
    crops = crop != (height, width)
    if not getattr(processor, "do_resize", False):
        resize = None
    elif resize == crop and getattr(processor, "crop_pct", None) and height < 384:  # ConvNeXt's crops as it resizes
        resize, crops = int(height / processor.crop_pct), True
    preprocess = Preprocess(
        resize=resize,
        crop=crop if crops else None,
        interpolation=_RESAMPLING.get(getattr(processor, "resample", 2), "bilinear"),
        channels=len(black),
        mean=tuple(round(value, 6) for value in mean.tolist()),
        std=tuple(round(value, 6) for value in std.tolist()),
        bgr=bgr,
    )
    preprocess = replace(preprocess, crop_rounds_down=crops and _crop_rounds_down(processor, preprocess))
    ramp = Image.linear_gradient("L").rotate(90).resize((600, 300)).convert("RGB")
    theirs = _unnormalised_pixels(processor, preprocess, ramp, **usual)
    theirs, ours = (adaptive_avg_pool2d(each, (1, 4)) for each in (theirs, as_floats(prepare(ramp, preprocess))))
    if not torch.allclose(theirs, ours, atol=0.03):
        raise InputError(f"{type(processor).__name__} frames the images in a way of its own. {_WRAP}")
    return preprocess


def _unnormalised_pixels(processor: Any, preprocess: Preprocess, image: Image.Image, **settings: bool) -> torch.Tensor:
    pixels = processor(image, return_tensors="pt", **settings).pixel_values[0]
    return preprocess.unnormalised(in_network_order(pixels, preprocess.bgr))


def _crop_rounds_down(processor: Any, preprocess: Preprocess) -> bool:
    """Whether its crop is nearer to that than to torchvision's, on stripes of a few widths that leave odd margins."""
    errors = {False: 0.0, True: 0.0}
    side = preprocess.resize if isinstance(preprocess.resize, int) else 2 * max(preprocess.crop or (1,))
    for width in range(side + 1, side + 5):
        stripes = Image.fromarray(np.tile(np.uint8(255) * (np.arange(width) // 4 % 2 == 0), (side, 1))).convert("RGB")
        theirs = _unnormalised_pixels(processor, preprocess, stripes)
        for down in errors:
            ours = as_floats(prepare(stripes, replace(preprocess, crop_rounds_down=down)))
            errors[down] += float((ours - theirs).abs().mean()) if ours.shape == theirs.shape else 0
    return errors[True] < errors[False]


@contextmanager
def _quiet_transformers() -> Iterator[ModuleType]:
    transformers = import_extra("transformers", "hf")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
