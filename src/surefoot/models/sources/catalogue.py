"""The table of sources: how a model's name is read."""

import re
from collections.abc import Callable

from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.user_code import FUNCTION_ADDRESS, blaming
from surefoot.models.options import ModelOptions
from surefoot.models.sources import torchvision_segmenters
from surefoot.models.sources.builtin import open_lenet5, open_unet
from surefoot.models.sources.huggingface import open_huggingface
from surefoot.models.sources.onnx_file import open_onnx
from surefoot.models.sources.python import open_factory, open_module
from surefoot.models.sources.source import Source
from surefoot.models.sources.timm_zoo import open_timm
from surefoot.models.sources.torchvision_zoo import open_torchvision

# The form shown to users -> (a pattern whose group is handed to the opener, the opener)
SOURCES: dict[str, tuple[str, Callable[[str, ModelOptions], Source]]] = {
    "timm:NAME": (r"timm:(.+)", open_timm),
    "hf:NAME": (r"hf:(.+)", open_huggingface),
    "torchvision:SEGMENTER": (torchvision_segmenters.PATTERN, torchvision_segmenters.open_torchvision_segmenter),
    "torchvision:NAME": (r"torchvision:(.+)", open_torchvision),
    "file.py:factory": (f"({FUNCTION_ADDRESS})", open_factory),
    "file.onnx": (r"(.+\.onnx)", open_onnx),
    "lenet5": (r"(lenet-?5)", open_lenet5),
    "unet": (r"(unet(?:3d)?)", open_unet),
}


def open_source(name: str, options: ModelOptions, module: nn.Module | None = None) -> Source:
    """The given module, or else the model of that name."""
    with blaming(f"Cannot open {name}"):
        if module is not None:
            return open_module(module, options)
        for pattern, opener in SOURCES.values():
            if match := re.fullmatch(pattern, name, re.IGNORECASE):
                return opener(match[1], options)
    raise InputError(
        f"'{name}' does not name a model. Write one of {', '.join(SOURCES)}. A Hugging Face folder is hf:FOLDER; "
        "a file of weights goes after --weights, beside the name of its architecture."
    )
