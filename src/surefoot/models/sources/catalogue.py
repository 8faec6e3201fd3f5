"""The table of sources: how a model's name is read."""

import re
from collections.abc import Callable
from functools import partial

from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.user_code import FUNCTION_ADDRESS
from surefoot.models.options import ModelOptions
from surefoot.models.sources.builtin import open_lenet5, open_unet
from surefoot.models.sources.huggingface import open_huggingface
from surefoot.models.sources.onnx_file import open_onnx
from surefoot.models.sources.python import open_factory, open_module
from surefoot.models.sources.source import Source
from surefoot.models.sources.timm_zoo import open_timm
from surefoot.models.sources.torchvision_zoo import open_torchvision, open_torchvision_segmenter

# The form shown to users -> (a pattern whose group is handed to the opener, the opener)
SOURCES: dict[str, tuple[str, Callable[[str, ModelOptions], Source]]] = {
    "timm:NAME": (r"timm:(.+)", open_timm),
    "hf:NAME": (r"hf:(.+)", open_huggingface),
    "torchvision:SEGMENTER": (r"torchvision:((?:deeplab|fcn|lraspp).*)", open_torchvision_segmenter),
    "torchvision:NAME": (r"torchvision:(.+)", open_torchvision),
    "file.py:factory": (f"({FUNCTION_ADDRESS})", open_factory),
    "file.onnx": (r"(.+\.onnx)", open_onnx),
    "lenet5": (r"(lenet-?5)", open_lenet5),
    "unet": (r"(unet(?:3d)?)", open_unet),
}
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


def open_source(name: str, options: ModelOptions, module: nn.Module | None = None) -> Source:
    """The given module, or else the model of that name."""
    with as_input_error(f"Cannot open {name}"):
        return find_source(name)(options) if module is None else open_module(module, options)


def find_source(name: str) -> Callable[[ModelOptions], Source]:
    for pattern, opener in SOURCES.values():
        if match := re.fullmatch(pattern, name, re.IGNORECASE):
            return partial(opener, match[1])
    if name.lower().endswith(_CHECKPOINTS):
        raise InputError(
            f"'{name}' does not name a model, only its weights. Name the architecture first, as in timm:resnet18 or "
            f"net.py:build, and add --weights {name}. For an Ultralytics model, give its saved boxes to surefoot score."
        )
    raise InputError(f"'{name}' does not name a model. Write one of {', '.join(SOURCES)}, or hf:FOLDER.")
