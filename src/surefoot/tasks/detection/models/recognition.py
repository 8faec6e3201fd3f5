"""Whether a model is a detector. VOC and COCO folders hold masks too, so the data alone cannot say."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from surefoot.core.errors import import_extra
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.user_code import UserFunction
from surefoot.models.options import ModelOptions
from surefoot.tasks.detection.data.sources import holds_boxes
from surefoot.tasks.detection.models.adapters import read_boxes
from surefoot.tasks.detection.models.huggingface_detectors import (
    is_huggingface,
)
from surefoot.tasks.detection.models.sources import open_detector_source
from surefoot.tasks.detection.models.torchvision_detectors import (
    is_torchvision,
)
from surefoot.tasks.detection.unsupported import BOXES_ONLY, masks_error


def is_detector(options: ModelOptions, model: Any, data: Any) -> bool:
    if model is not None and (is_torchvision(model) or is_huggingface(model)):
        return True
    is_hub, is_factory = options.name.lower().startswith("hf:"), ".py:" in options.name.lower()
    if model is None and is_hub:
        with as_input_error(f"Cannot open {options.name}"):
            config = import_extra("transformers", "hf").AutoConfig.from_pretrained(
                options.name[3:], trust_remote_code=False
            )
        architectures = config.architectures or ()
        if any(name.endswith(("ForSegmentation", "ForInstanceSegmentation")) for name in architectures) and holds_boxes(
            data
        ):
            mend = f"To judge its boxes alone, save them as COCO results for surefoot score, and add {BOXES_ONLY}."
            raise masks_error(f"{options.name} predicts", mend)
        return any(name.endswith("ForObjectDetection") for name in architectures)
    if not (model is not None or is_factory) or not holds_boxes(data):
        return False
    if model is None:
        with as_input_error(f"Cannot open {options.name}"):
            model = UserFunction.named(options.name)(**options.arguments)
    return not isinstance(model, nn.Module) or is_huggingface(model) or _returns_boxes(model, options)


@torch.no_grad()
def _returns_boxes(module: nn.Module, options: ModelOptions) -> bool:
    """Or tries to: a list of dicts is a detector's answer even with a wrong key, which its own error then names."""
    with suppress(Exception):  # the user's own code may raise anything
        private = open_detector_source("", options, module).module.eval()
        answer = private(torch.zeros(1, 3, *(options.shape or (256, 256))))
        if not (isinstance(answer, list) and isinstance(answer[0], Mapping)):
            read_boxes(answer, 1)
        return True
    return False
