"""Hashing what decides a module's output apart from its state_dict."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.user_code import code_digest


def structure_digest(module: nn.Module) -> str:
    """A hash of each layer's code, settings and hooks."""
    layers = dict(module.named_modules())
    code = {kind: code_digest(kind) for kind in {type(layer) for layer in layers.values()}}
    graphs = [getattr(layer, "code", None) for layer in layers.values()]  # of TorchScript and torch.fx modules
    settings = [_settings(layer) for layer in layers.values()]
    kinds = {name: code[type(layer)] for name, layer in layers.items()}
    return digest(kinds, settings, [graph for graph in graphs if isinstance(graph, str)])


def _settings(layer: nn.Module) -> list[object]:
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    attributes = {key: value for key, value in vars(layer).items() if key not in ("_parameters", "_buffers")}
    return [
        {key: value for key, value in attributes.items() if is_plain(value, Tensor)},
        {key: code_digest(value) for key, value in attributes.items() if inspect.isfunction(value)},
        {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set},
        [code_digest(hook) for hook in hooks],
    ]


def is_plain(value: object, *also: type) -> bool:
    """Whether a value is made only of numbers, text, None and the types in `also`, in any tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        return all(is_plain(each, *also) for each in (value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (int, float, str, *also))


def numeric_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a layer's numeric settings, such as an epsilon or a score cut-off, from its attributes."""

    def is_numeric(value: Any) -> bool:
        return all(type(each) in (int, float, bool) for each in (value if type(value) in (list, tuple) else [value]))

    settings = ((key, value) for key, value in attributes.items() if key != "training" and not key.startswith("_"))
    return {key: value for key, value in settings if is_numeric(value)}
