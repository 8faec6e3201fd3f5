"""A training's state as named tensors, from which it can be resumed.

`epochs` is how many are done, and `weights.*` and `optimiser.*` are as the last one left them. `best.*` are the weights
with the lowest validation loss so far, and `loss` is that loss.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from surefoot.predictors.heads.head import Head

State = dict[str, Tensor]


def first_state() -> State:
    return {"epochs": torch.tensor(0), "loss": torch.tensor(math.inf)}


def best_of(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if name.startswith(("best.", "loss"))}


def new_best(module: nn.Module, loss: float) -> State:
    weights = _prefixed("best.", module.state_dict())
    return {"loss": torch.tensor(loss)} | {name: tensor.clone() for name, tensor in weights.items()}


def load_best(module: nn.Module, state: State, head: Head | None = None) -> None:
    _load(with_head(module, head), _under("best.", state))


def with_head(module: nn.Module, head: Head | None) -> nn.Module:
    return nn.ModuleDict({"module": module, "head": head}) if head else module


def snapshot(module: nn.Module, optimiser: torch.optim.Optimizer) -> State:
    moments = optimiser.state_dict()["state"]
    flat = {f"{index}.{name}": tensor for index, entry in moments.items() for name, tensor in entry.items()}
    return _prefixed("weights.", module.state_dict()) | _prefixed("optimiser.", flat)


def restore(module: nn.Module, optimiser: torch.optim.Optimizer, state: State) -> None:
    _load(module, _under("weights.", state))
    parameters = optimiser.param_groups[0]["params"]
    moments: dict[int, State] = {}
    for key, tensor in _under("optimiser.", state).items():
        index, name = key.split(".")
        # Fused optimisers walk raw memory, so a moment must be laid out as its parameter is.
        laid_out = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.dim() else tensor
        moments.setdefault(int(index), {})[name] = laid_out
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})


def _load(module: nn.Module, weights: State) -> None:
    """Extra state that is no tensor is not stored, and stays as it is."""
    module.load_state_dict({**module.state_dict(), **weights})


def _prefixed(prefix: str, values: Mapping[str, object]) -> State:
    return {prefix + name: each.detach() for name, each in values.items() if isinstance(each, Tensor)}


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
