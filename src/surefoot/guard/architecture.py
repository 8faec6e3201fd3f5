"""A model's architecture as plain data, and a bare network from that.

Only constructors that surefoot itself lists are called, and none is given anything that names a file or a download.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter
from torch import nn

from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.core.model import Model
from surefoot.core.user_code import FUNCTION_ADDRESS
from surefoot.guard.manifest import Architecture
from surefoot.models.options import ModelOptions
from surefoot.models.sources import huggingface, timm_zoo
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.models.sources.stored_settings import is_numeric_setting
from surefoot.models.structure import is_plain
from surefoot.models.surgery import LAYERS, suit_small_images
from surefoot.tasks.postprocessor import Postprocessor

_LISTED = re.compile(r"(timm|torchvision):[\w.-]+|lenet-?5|unet(3d)?", re.IGNORECASE)
_FACTORY = re.compile(FUNCTION_ADDRESS, re.IGNORECASE)
_FETCHES = re.compile(r"pretrained|weights|checkpoint|cache_dir|^backbone$")


def describe(options: ModelOptions, model: Model, module: nn.Module) -> Architecture:
    assert isinstance(model.wrap, partial)
    name, arguments, config = options.name, {**model.arguments, **options.arguments}, None
    channels = options.channels
    if name.lower().startswith("hf:"):
        name, arguments, config = "", {}, huggingface.portable_config(module)
    elif name.lower().startswith("timm:") and not _LISTED.fullmatch(name):
        architecture, own = timm_zoo.without_hub(name[len("timm:") :], module)
        name, arguments = f"timm:{architecture}", own | arguments
    elif name.lower().startswith("unet"):  # it took them from the data
        channels = next(layer.weight.shape[1] for layer in module.modules() if isinstance(layer, LAYERS))
    if listed := _LISTED.fullmatch(name):
        arguments = _without_downloads(arguments)
    kept = options.model_dump(include={"size", "small_images"})
    hints = get_type_hints(model.wrap.func.__init__)
    return Architecture(
        title=re.sub(r"(?<=:)[/~.].*[/\\]|^[^:]*[/\\]", "", model.name.rstrip("/")),
        options=ModelOptions(name=name if listed else "", arguments=_plain(arguments), channels=channels, **kept),
        config=config,
        graph=isinstance(module, OnnxModule),
        wrapper=model.wrap.func.__name__,
        wrapper_arguments={
            key: TypeAdapter(hints[key]).dump_python(value, mode="json") for key, value in model.wrap.keywords.items()
        },
        feature_layer=model.feature_layer,
        early_layers=model.early_layers,
    )


@torch.random.fork_rng(devices=[])
def build(
    architecture: Architecture, postprocessor: Postprocessor[Any], given: Any, graph: Path | None, guard: Path | str
) -> nn.Module:
    """A private module, not yet with the guard's weights. `given` is the user's own: code, or file.py:factory."""
    options = architecture.options.model_copy(update={"pretrained": False, "weights": ()})
    if given is not None and architecture.graph:
        raise InputError(f"{guard} holds its ONNX model. Leave the model out.")
    if isinstance(given, str | PathLike):
        if not _FACTORY.fullmatch(fspath(given)):
            raise InputError(f"'{given}' should be file.py:factory, a function that builds {architecture.title}.")
        arguments = {} if options.name else options.arguments
        module = postprocessor.open_source(ModelOptions(name=fspath(given), arguments=arguments), None).module
    elif given is not None:
        module = postprocessor.open_source(ModelOptions(name=architecture.title), given).module
    elif graph is not None:
        return OnnxModule(graph)
    elif architecture.config is not None:
        module = huggingface.from_portable_config(architecture.config)
    elif _LISTED.fullmatch(options.name):
        module = postprocessor.open_source(
            options.model_copy(update={"arguments": _without_downloads(options.arguments)}), None
        ).module
    else:
        raise InputError(
            f"{guard} holds the weights of your own {architecture.title}, but never code. Pass the architecture again: "
            "--model file.py:factory, or in Python, Guard.load(run, model=module)."
        )
    return suit_small_images(module) if options.small_images else module


def model_of(architecture: Architecture, postprocessor: Postprocessor[Any], preprocess: Preprocess) -> Model:
    wrapper: Callable[..., nn.Module] = {each.__name__: each for each in postprocessor.wrappers}[architecture.wrapper]
    hints = get_type_hints(wrapper.__init__)
    keywords = {
        key: TypeAdapter(hints[key]).validate_python(each) for key, each in architecture.wrapper_arguments.items()
    }
    model = Model(
        architecture.title, (), None, partial(wrapper, **keywords), preprocess, "", postprocessor.task.classes
    )
    return replace(model, feature_layer=architecture.feature_layer, early_layers=architecture.early_layers)


def _without_downloads(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in arguments.items() if is_numeric_setting(key, each) or not _FETCHES.search(key)}


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Objects, which only Python can pass, are left out. If they mattered, loading finds that the outputs differ."""
    return {key: value for key, value in arguments.items() if is_plain(value)}
