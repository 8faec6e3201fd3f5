"""A module made by the user's own code: handed over from Python, or built by file.py:factory."""

from functools import partial
from typing import Any

import torch
from torch import nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.user_code import UserFunction, code_digest
from surefoot.models.options import ModelOptions
from surefoot.models.sources.huggingface import huggingface_card
from surefoot.models.sources.source import Card, Source
from surefoot.models.sources.timm_zoo import timm_card


def open_module(module: nn.Module, options: ModelOptions) -> Source:
    if not isinstance(module, nn.Module):
        raise InputError(f"A model is a name or a torch.nn.Module, not a {type(module).__name__}.")
    module = _private_copy(module)
    return Source(module, _card(module), options.pretrained, partial(_redraw, module), opaque=_opaque(module))


def open_factory(name: str, options: ModelOptions) -> Source:
    factory = UserFunction.named(name)
    build = partial(_call, factory, options.arguments)
    module = build()
    # A factory may load weights of its own; whether it did cannot be seen from here.
    key = digest(code_digest(factory), options.arguments)
    return Source(
        module, _card(module), options.pretrained, build, builds_anew=True, opaque=_opaque(module), digest=key
    )


def _call(factory: UserFunction, arguments: dict[str, Any]) -> nn.Module:
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{factory} returned a {type(module).__name__}. It should return a torch.nn.Module.")
    return _private_copy(module)  # it may hand out the same object every time


def _private_copy(module: nn.Module) -> nn.Module:
    """Without the shells that DataParallel and torch.compile add."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _private_copy(module.module)
    if hasattr(module, "_orig_mod"):
        return _private_copy(module.get_submodule("_orig_mod"))
    return copy_module(module).cpu().float()


def _redraw(module: nn.Module) -> nn.Module:
    module = copy_module(module)
    for layer in module.modules():
        for reset in ("reset_parameters", "_reset_parameters"):  # attention layers keep theirs private
            getattr(layer, reset, lambda: None)()
    return module


def _card(module: Any) -> Card:
    if hasattr(module, "pretrained_cfg"):
        return timm_card(module)
    return huggingface_card(module.config) if hasattr(getattr(module, "config", None), "id2label") else Card()


def _opaque(module: nn.Module) -> str:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return "a TorchScript module is fixed, so it takes no dropout, training or other weights" if scripted else ""
