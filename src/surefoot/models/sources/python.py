"""A model from the user's own code: a module or function that is passed from Python, or file.py:factory."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.core.user_code import FUNCTION_ADDRESS, UserFunction, code_digest
from surefoot.models.loaded import LoadedModel, ModelSource
from surefoot.models.options import ModelOptions
from surefoot.models.sources.huggingface import from_huggingface, is_huggingface_detector, with_detector_framing
from surefoot.models.sources.timm_zoo import from_timm
from surefoot.models.sources.torchvision_zoo import from_torchvision_detector, is_torchvision_detector
from surefoot.models.sources.yolo import checkpoint as yolo


def from_module(module: Any, options: ModelOptions) -> LoadedModel:
    """Copy a module that gives class scores. It counts as trained unless the options say `pretrained=False`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A model is a name or a torch.nn.Module, not a {type(module).__name__}.")
    if yolo.is_library_model(module):
        return yolo.from_object("classifier", module, options)
    module = _private_copy(module)
    return replace(_recognised(module), trained=options.pretrained, build=partial(_reinitialised, module))


def from_detector(detector: Any, options: ModelOptions) -> LoadedModel:
    """Copy a detector's module, or wrap a plain function. Its `classes` attribute, if it has one, names its labels."""
    if not callable(detector):
        raise InputError(f"A detector is a name, a torch.nn.Module or a function, not a {type(detector).__name__}.")
    if yolo.is_library_model(detector):
        return yolo.from_object("detector", detector, options)
    names = getattr(detector, "classes", ())
    classes = tuple(map(str, [names[key] for key in sorted(names)] if isinstance(names, Mapping) else names))
    if isinstance(detector, nn.Module):
        loaded = _recognised_detector(copy_module(detector).cpu().float())
        return replace(loaded, trained=options.pretrained, classes=classes or loaded.classes)
    return replace(
        _recognised_detector(CallableModule(detector)),
        trained=True,
        classes=classes,
        opaque="a plain callable is a black box, so it takes no dropout, training or other weights",
        digest=uuid4().hex,  # its weights cannot be seen, so no earlier run's cached results may be reused
    )


def _load_factory(name: str, options: ModelOptions) -> LoadedModel:
    factory = UserFunction.named(name)
    build = partial(_call, factory, options.arguments)
    key = digest(code_digest(factory), options.arguments)
    if yolo.is_library_model(module := build()):
        return yolo.from_object("classifier", module, options.model_copy(update={"arguments": {}}))
    # A factory may load weights of its own. Whether it did cannot be seen, so the options are believed.
    return replace(_recognised(module), trained=options.pretrained, build=build, always_builds=True, digest=key)


def _load_detector_factory(name: str, options: ModelOptions) -> LoadedModel:
    factory = UserFunction.named(name)
    build = partial(factory, **options.arguments)
    loaded = from_detector(build(), options.model_copy(update={"arguments": {}}))
    key = digest(loaded.digest, code_digest(factory), options.arguments)
    return replace(loaded, build=build, always_builds=True, digest=key)


def _recognised(module: Any) -> LoadedModel:
    """Return the module with its preprocessing and class names, if it is one of timm's or Hugging Face's."""
    loaded = LoadedModel(module)
    if hasattr(module, "pretrained_cfg"):
        loaded = from_timm(module)
    elif hasattr(getattr(module, "config", None), "id2label"):
        loaded = from_huggingface(module, module.config)
    if isinstance(module, torch.jit.ScriptModule):
        return replace(
            loaded, opaque="a TorchScript module is fixed, so it takes no dropout, training or other weights"
        )
    return loaded


def _recognised_detector(module: Any) -> LoadedModel:
    """Return the detector with its preprocessing. One from no known library is taken to prepare its own input."""
    if is_huggingface_detector(module):
        return with_detector_framing(from_huggingface(module, module.config))
    if is_torchvision_detector(module):
        return from_torchvision_detector(module)
    origin = "RGB in [0, 1], as a detector that prepares its own input takes it"
    return LoadedModel(module, preprocess=Preprocess(channels=3), preprocess_origin=origin, knows_normalisation=True)


def _call(factory: UserFunction, arguments: dict[str, Any]) -> nn.Module:
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{factory} returned a {type(module).__name__}. It should return a torch.nn.Module.")
    return _private_copy(module)  # it may hand out the same object every time


def _private_copy(module: nn.Module) -> nn.Module:
    """Return a float32 copy on the CPU, without the wrappers that DataParallel and torch.compile add."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _private_copy(module.module)
    if hasattr(module, "_orig_mod"):
        return _private_copy(module.get_submodule("_orig_mod"))
    return copy_module(module).cpu().float()


def _reinitialised(module: nn.Module) -> nn.Module:
    """Return a copy whose weights are drawn anew from torch's current seed."""
    module = copy_module(module)
    for layer in module.modules():
        for reset in ("reset_parameters", "_reset_parameters"):  # attention layers keep theirs private
            getattr(layer, reset, lambda: None)()
    return module


class CallableModule(nn.Module):
    """Wraps a plain function as a module. The function is never copied, moved to a device or traced."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def forward(self, images: Tensor) -> Any:
        with _disable_current_modes():
            return self.function(images)


SOURCE = ModelSource("file.py:factory", f"({FUNCTION_ADDRESS})", _load_factory, _load_detector_factory)
