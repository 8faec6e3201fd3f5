"""Where detectors come from: torchvision, Hugging Face, a factory, a module or a plain callable."""

import re
from collections.abc import Mapping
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
from surefoot.models.sources.huggingface import open_huggingface
from surefoot.models.sources.source import Card, Source
from surefoot.tasks.detection.models.adapters import CallableModule
from surefoot.tasks.detection.models.huggingface_detectors import (
    huggingface_detector_card,
    is_huggingface,
)
from surefoot.tasks.detection.models.torchvision_detectors import (
    is_torchvision,
    open_torchvision_detector,
    torchvision_card,
)

_PREPARES_ITS_INPUT = Card(
    "RGB in [0, 1], as a detector that prepares its own input takes it", Preprocess(channels=3), True
)


def open_detector_source(name: str, options: ModelOptions, model: Any = None) -> Source:
    kind, _, rest = name.partition(":")
    with as_input_error(f"Cannot open {name}"):
        if model is not None:
            return _given(model, options)
        if kind.lower() == "torchvision":
            return open_torchvision_detector(rest, options)
        if kind.lower() == "hf":
            source = open_huggingface(rest, options, "AutoModelForObjectDetection")
            return replace(source, card=_card(source.module))
        if re.fullmatch(FUNCTION_ADDRESS, name, re.IGNORECASE):
            factory = UserFunction.named(name)
            build = partial(factory, **options.arguments)
            source = _given(build(), options)
            key = digest(source.digest, code_digest(factory), options.arguments)
            return replace(source, build=build, builds_anew=True, digest=key)
    raise InputError(f"'{name}' does not name a detector. Write torchvision:NAME, hf:NAME or file.py:factory.")


def _given(model: Any, options: ModelOptions) -> Source:
    if not callable(model):
        raise InputError(f"A detector is a name, a torch.nn.Module or a function, not a {type(model).__name__}.")
    names = getattr(model, "classes", ())
    classes = tuple(map(str, [names[key] for key in sorted(names)] if isinstance(names, Mapping) else names))
    if not isinstance(model, nn.Module):
        opaque = "a plain callable is a black box, so it takes no dropout, training or other weights"
        # Its weights cannot be seen, so no earlier run's results can be trusted to be its own.
        return Source(
            CallableModule(model),
            replace(_PREPARES_ITS_INPUT, classes=classes),
            True,
            opaque=opaque,
            digest=uuid4().hex,
        )
    module = copy_module(model).cpu().float()
    card = _card(module)
    return Source(module, replace(card, classes=classes or card.classes), options.pretrained)


def _card(module: Any) -> Card:
    if is_huggingface(module):
        return huggingface_detector_card(module.config)
    return torchvision_card(module) if is_torchvision(module) else _PREPARES_ITS_INPUT
