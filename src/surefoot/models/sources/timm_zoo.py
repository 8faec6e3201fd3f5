"""timm:NAME: the classifiers of timm, including its hf-hub: and local-dir: names."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from surefoot.core.errors import InputError, unknown_name
from surefoot.core.images import Preprocess
from surefoot.data.classes import numbered
from surefoot.models.loaded import LoadedModel, ModelSource, StoredArchitecture
from surefoot.models.names import imagenet_names
from surefoot.models.options import ModelOptions

_LISTED_NAME = r"[\w.-]+"  # a name from timm's own list, and not an hf-hub: or local-dir: address


def _load(name: str, options: ModelOptions) -> LoadedModel:
    import timm

    arguments: dict[str, Any] = {"in_chans": options.channels} if options.channels else {}
    if ":" not in name:  # timm's own hf-hub: and local-dir: names are not in its list
        if not timm.is_model(name):
            raise unknown_name("timm model", name, timm.list_models())
        if options.size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            arguments["img_size"] = options.size
    build = partial(_create, name, **arguments | options.arguments)
    module: Any = build(pretrained=options.wants_own_weights)
    mode, (_, height, width) = module.pretrained_cfg.get("crop_mode"), module.pretrained_cfg["input_size"]
    if not options.size and (mode == "border" or (mode != "squash" and height != width)):
        raise InputError(
            f"timm fits images to {name} by padding them, or by cropping an oblong, and surefoot does neither. "
            f"Prepare the images so, and give --size {height},{width}."
        )
    new_head = module.num_classes != module.pretrained_cfg.get("num_classes")
    return replace(from_timm(module), trained=options.wants_own_weights, build=build, untrained_head=new_head)


def _create(name: str, **arguments: Any) -> nn.Module:
    import timm

    module = timm.create_model(name, **arguments)
    if not module.num_classes:  # a bare backbone needs some head, for weights or training to resize
        module.reset_classifier(2)
    return module


def _stored(name: str, options: ModelOptions, module: Any) -> StoredArchitecture:
    """Replace an hf-hub: or local-dir: name by the architecture and the arguments that it stands for."""
    from timm.models import _hub, parse_model_name

    if re.fullmatch(_LISTED_NAME, name):
        return StoredArchitecture(options)
    source, place = parse_model_name(name)
    read = _hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path
    _, architecture, arguments = read(place)
    channels, *size = module.pretrained_cfg["input_size"]
    fixed = {"img_size": size} if module.pretrained_cfg.get("fixed_input_size") else {}
    arguments = {"in_chans": channels, "num_classes": module.num_classes, **fixed, **arguments, **options.arguments}
    return StoredArchitecture(options.model_copy(update={"name": f"timm:{architecture}", "arguments": arguments}))


def from_timm(module: Any) -> LoadedModel:
    """Return a timm module with the preprocessing and the class names of its `pretrained_cfg`."""
    from timm.data import infer_imagenet_subset, resolve_data_config

    config = module.pretrained_cfg
    subset, names = infer_imagenet_subset(config), config.get("label_names")
    if isinstance(names, dict):  # by number, perhaps with gaps
        named = {str(number): name for number, name in names.items()}
        names = [named.get(number, number) for number in numbered(config["num_classes"])]
    return LoadedModel(
        module,
        preprocess_origin=f"from timm's configuration of {config.get('architecture', type(module).__name__)}",
        preprocess=timm_preprocess(resolve_data_config(model=module)),
        knows_normalisation=True,
        classes=tuple(names or (imagenet_names(subset) if subset else ())),
        num_outputs=config.get("num_classes"),
    )


def timm_preprocess(config: dict[str, Any]) -> Preprocess:
    """Convert one of timm's data configurations."""
    channels, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    return Preprocess(
        resize=scaled[0] if config["crop_mode"] == "center" and height == width else scaled,
        crop=(height, width),
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


SOURCE = ModelSource(
    "timm:NAME",
    r"timm:(.+)",
    _load,
    family=lambda name: "classifier",
    storable=f"timm:{_LISTED_NAME}",
    to_stored=_stored,
)
