"""Dropout for any architecture. It is added by hooks, so the model keeps its module names and state_dict keys."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.copying import copy_module
from surefoot.core.errors import InputError, unknown_name

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (nn.Sequential, *_NEVER_CALLED)
# Activations go by class name, since timm and transformers bring their own. Sigmoid and softmax are left out, because
# they give gates and probabilities.
_ACTIVATIONS = ("relu", "gelu", "silu", "swish", "mish", "tanh", "elu", "softplus")


def add_dropout(model: nn.Module, p: float = 0.1, where: str | Sequence[str] = "blocks") -> nn.Module:
    """Return a copy of the model with dropout inserted. Feature maps lose whole channels; tokens and vectors, units.

    Args:
        model: Any module. It is not changed, and the copy has the same `state_dict` keys.
        p: The dropout rate, at least 0 and below 1.
        where: What the dropout follows: "blocks" (every repeated block), "late-blocks" (the last two, or those that
            the model names in its `late_blocks`), "activations", or the names of modules, which may hold globs such as
            "layer4.*".

    Returns:
        The copy. Its dropout is on in train mode and in `MCDropout`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> network = add_dropout(model, p=0.2, where="activations")
        >>> list(network.state_dict()) == list(model.state_dict())
        True
    """
    if not 0 <= p < 1:
        raise InputError(f"The dropout rate must be at least 0 and below 1, not {p}.")
    network = copy_module(model)
    for name in dropout_sites(network, where):
        site = network.get_submodule(name)
        layers = _layers(site) or _layers(_parent(network, name))
        channels = frozenset(layer.out_channels for layer in layers if isinstance(layer, _CONVOLUTIONS))
        features = frozenset(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
        site.register_forward_hook(_DropOutput(p, channels, features))
    return network


def dropout_sites(model: nn.Module, where: str | Sequence[str] = "blocks") -> list[str]:
    """Return the names of the modules after which `add_dropout` puts dropout, in the model's order."""
    wanted = [where] if isinstance(where, str) else where
    chosen = {
        name for place in wanted for name in (_PLACES[place](model) if place in _PLACES else _named(model, place))
    }
    if not chosen:
        raise InputError(f"{type(model).__name__} has no place for dropout at {where!r}. Name the modules it follows.")
    return [name for name, _ in model.named_modules() if name in chosen]


@dataclass(frozen=True)
class _DropOutput:
    """A forward hook that applies dropout to a module's output.

    A 4-D output may be feature maps or, as in Swin, a grid of tokens. The widths of the nearby layers tell which.
    """

    p: float
    channels: frozenset[int]
    features: frozenset[int]

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) in (tuple, list):  # the hidden state comes first, then attention maps and the like
            return type(output)([self(module, inputs, output[0]), *output[1:]])
        if not isinstance(output, Tensor):
            kind = type(module).__name__
            raise InputError(f"Dropout cannot follow {kind}, which returns no tensor. Name a module inside it.")
        is_map = output.ndim > 3 and (output.shape[1] in self.channels or output.shape[-1] not in self.features)
        return (torch.feature_dropout if is_map else torch.dropout)(output, self.p, module.training)


def _blocks(model: nn.Module) -> list[str]:
    """Name the innermost multi-layer modules that the model repeats. If it has none, name its hidden activations."""
    sites = _hidden_modules(model)
    units = {name: module for name, module in sites.items() if len(_layers(module)) > 1 and "aux" not in name.lower()}
    stacked = {
        name: unit
        for name, unit in units.items()
        if isinstance(_parent(model, name), _CONTAINERS) and type(unit) is not nn.Sequential
    }
    for candidates in (stacked, units):
        siblings = Counter((name.rpartition(".")[0], type(unit)) for name, unit in candidates.items())
        repeated = {kind for (_, kind), count in siblings.items() if count > 1}
        names = [name for name, unit in candidates.items() if type(unit) in repeated]
        if names:
            return [name for name in names if not any(other.startswith(name + ".") for other in names)]
    # The first layer is left out, because it has too few channels to lose any.
    flat = _activations(model)
    return flat[1:] or flat


def _activations(model: nn.Module) -> list[str]:
    """Name the activation modules. If the model calls its activations as functions, name the layers before them."""
    sites = _hidden_modules(model)
    leaves = {name: type(module).__name__.lower() for name, module in sites.items() if not list(module.children())}
    named = [
        name for name, kind in leaves.items() if kind.removesuffix("activation").rstrip("6").endswith(_ACTIVATIONS)
    ]
    return named or [name for name, module in sites.items() if _layers(module) == [module]]


def _named(model: nn.Module, pattern: str) -> list[str]:
    sites = _hidden_modules(model)
    if matches := [name for name in sites if fnmatchcase(name, pattern)]:
        return matches
    for name, module in model.named_modules():
        if fnmatchcase(name, pattern) and isinstance(module, _NEVER_CALLED):
            raise InputError(f"'{name}' only holds other modules. Put dropout after one of them, such as '{name}.0'.")
        if fnmatchcase(name, pattern):
            raise InputError(f"Dropout after '{name}' would fall on the model's outputs. Name an earlier module.")
    raise unknown_name("place for dropout", pattern, [*_PLACES, *sites])


def _hidden_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return all modules but the last layer, the modules that contain it, and those that follow it in a Sequential."""
    last = _layers(model)[-1:]
    final = {id(module) for module in model.modules() if _layers(module)[-1:] == last and last}
    for chain in [module for module in model.modules() if id(module) in final and isinstance(module, nn.Sequential)]:
        end = max(index for index, link in enumerate(chain) if id(link) in final)
        final |= {id(module) for link in list(chain)[end + 1 :] for module in link.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if name and id(module) not in final and not isinstance(module, _NEVER_CALLED)
    }


def _layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, (nn.Linear, *_CONVOLUTIONS))]


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


_PLACES: dict[str, Callable[[nn.Module], list[str]]] = {
    "blocks": _blocks,
    "late-blocks": lambda model: getattr(model, "late_blocks", None) or _blocks(model)[-2:],
    "activations": _activations,
}
