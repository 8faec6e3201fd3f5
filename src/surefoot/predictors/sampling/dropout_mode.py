"""The plain reference for MC dropout: an ordinary forward pass in which each dropout call gets a reproducible mask.

The calls are caught among torch's operators, where dropout layers, functional dropout and attention all look the same.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from surefoot.core.pipeline import Raw
from surefoot.predictors.dispatch import DispatchMode
from surefoot.predictors.sampling.agreement import agree
from surefoot.predictors.sampling.masks import DropoutMask

aten = torch.ops.aten

Operator = Callable[..., Any]

NO_DROPOUT = -1  # the index of the pass whose masks keep everything

_UNIT_DROPOUTS = {aten.dropout.default, aten.dropout_.default}
_DROPOUTS = {*_UNIT_DROPOUTS, aten.feature_dropout.default, aten.feature_dropout_.default}
_IN_PLACE_DROPOUTS = {aten.dropout_.default, aten.feature_dropout_.default}
# In eval mode, torch runs each of these as one fused operator, which has no dropout.
_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class DropoutMode(DispatchMode):
    """While this is active, each dropout call applies the mask of one pass. It needs `torch.inference_mode`.

    Args:
        seeds: (N,) integers, one for each image. Without them, dropout calls are counted but do nothing.
        index: Which pass this is, from 0, or `NO_DROPOUT`.
        passes: The number of passes over which the masks are balanced.
    """

    def __init__(self, seeds: Tensor | None = None, index: int = 0, passes: int = 1) -> None:
        super().__init__()
        self.seeds, self.index, self.passes = seeds, index, passes
        self.calls = 0  # of dropout with p > 0
        self.largest = 0  # the most values that one of those calls was given

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _DROPOUTS:
            return self._drop(op, *args[:2])
        if op is aten.scaled_dot_product_attention.default and len(args) > 4 and args[4] > 0:
            with self:
                return _attention(*args, **(kwargs or {}))
        return self.run(op, args, kwargs or {})

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator other than dropout."""
        return op(*args, **kwargs)

    def apply(self, values: Tensor, keep: Tensor, mask: DropoutMask, in_place: bool) -> Tensor:
        """Multiply the values by `keep`, which is this pass's draw of the mask."""
        return values.mul_(keep) if in_place else values * keep

    def _drop(self, op: Operator, values: Tensor, p: float) -> Tensor:
        self.calls += p > 0
        if p == 0 or self.seeds is None or not values.numel():
            return values
        self.largest = max(self.largest, values.numel())
        shape = tuple(size if axis < 2 or op in _UNIT_DROPOUTS else 1 for axis, size in enumerate(values.shape))
        mask = DropoutMask(self.seeds, self.calls, shape, p, self.passes, values.dtype)
        keep = values.new_ones(shape) if self.index == NO_DROPOUT else mask.draw(range(self.index, self.index + 1))[0]
        return self.apply(values, keep, mask, op in _IN_PLACE_DROPOUTS)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` step by step, because the fused operator draws its own dropout masks."""
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.dropout(scores.softmax(-1), p, True) @ value


def enable_dropout(network: nn.Module, image: Tensor, enough: float = math.inf) -> int:
    """Make the network call all of its dropout, and return the number of such calls in a pass.

    `DropoutMode` handles every call that is made, even in eval mode. But some modules skip the call there, as attention
    does with `p if self.training else 0`. Each such class is put in train mode if that adds dropout and changes nothing
    else. The rest of the network stays in eval mode. Each class takes a pass, so a caller can stop at `enough` calls.
    """
    _set_training([module for module in network.modules() if isinstance(module, _FUSED_IN_EVAL)], True)
    candidates = defaultdict(list)
    for module in filter(_may_skip_dropout, network.modules()):
        candidates[type(module)].append(module)
    expected, calls = _without_dropout(network, image)
    for modules in candidates.values():
        if calls >= enough:
            break
        _set_training(modules, True)
        with suppress(Exception):  # in train mode a network may ask for targets
            output, calls_now = _without_dropout(network, image)
            if calls_now > calls and agree(output, expected):
                calls = calls_now
                continue
        _set_training(modules, False)
    return calls


def _may_skip_dropout(module: nn.Module) -> bool:
    """Return whether the module's `forward` mentions both train mode and dropout."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = " ".join(code.co_names) if code else ""
    mentions = "training" in names and ("dropout" in names or "attn_drop" in names) and "layerdrop" not in names
    return mentions and not module.training and not isinstance(module, _DropoutNd)


def _without_dropout(network: nn.Module, image: Tensor) -> tuple[Raw, int]:
    with DropoutMode() as mode:
        return network(image.clone()), mode.calls


def _set_training(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training  # `train()` would also reach the BatchNorms inside
