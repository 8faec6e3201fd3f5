"""A copy of a network that is faster at inference, and is still made of ordinary modules.

Each BatchNorm is folded into the convolution before it, and the convolutions' weights are laid out channels-last.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Pairs = list[tuple[str, str]]  # the names of a convolution and of the BatchNorm that follows it

# Classes go by name, since timm, torchvision and transformers bring their own. Other subclasses may compute anything.
_CONVOLUTIONS = ("Conv2d", "Conv2dSame")
_NORMS = ("BatchNorm2d", "SyncBatchNorm")
_NORMS_WITH_ACTIVATION = ("BatchNormAct2d", "FrozenBatchNormAct2d")  # timm's

# In this thread's forward pass, the outputs of folded convolutions that have not yet reached their BatchNorm.
_awaiting_norm: ContextVar[list[tuple[str, Tensor]]] = ContextVar("awaiting_norm")


class OtherBranch(Exception):
    """The network took a branch on which a folded convolution and its BatchNorm do not follow each other."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the convolution '{name}' and its BatchNorm did not run together")


@contextmanager
def finding_pairs(network: nn.Module) -> Iterator[Pairs]:
    """Watch one forward pass. Afterwards the list holds each convolution whose output went straight to a BatchNorm."""
    pairs: Pairs = []
    runs: Counter[str] = Counter()
    latest: list[tuple[str, Tensor, Tensor]] = []  # the last convolution's name, its output, and a copy of that

    def after_convolution(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        runs[name] += 1
        latest[:] = [(name, output, output.clone())]

    def before_norm(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        runs[name] += 1
        if latest and inputs:
            convolution, output, original = latest.pop()
            if inputs[0] is output and output.equal(original):  # a residual may have been added in place
                pairs.append((convolution, name))

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if type(module).__name__ in _CONVOLUTIONS and _has_own_weight(module) and not module._forward_hooks:
                hooks.enter_context(module.register_forward_hook(partial(after_convolution, name)))
            elif _is_fixed_norm(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(before_norm, name)))
        yield pairs
    pairs[:] = [pair for pair in pairs if all(runs[name] == 1 for name in pair)]


def for_inference(network: nn.Module, pairs: Pairs, channels_last: bool) -> nn.Module:
    """Return a copy with these pairs folded, which shares all unchanged tensors. If nothing changes, return `network`.

    The copy raises `OtherBranch` on an input for which the folding does not hold.
    """
    if not pairs and not (channels_last and any(map(_has_own_weight, network.modules()))):
        return network
    attributes = (value for module in network.modules() for value in vars(module).values() if isinstance(value, Tensor))
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers(), *attributes)}
    changed = copy.deepcopy(network, shared)
    for name, norm in pairs:
        _fold(name, changed.get_submodule(name), changed.get_submodule(norm))
    for module in filter(_has_own_weight, changed.modules()) if channels_last else ():
        weight = module.get_parameter("weight").to(memory_format=torch.channels_last)
        module.weight = nn.Parameter(weight, requires_grad=False)
    return _Folded(changed) if pairs else changed


class _Folded(nn.Module):
    """Runs a folded network, and checks that no convolution came without its BatchNorm."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        awaiting: list[tuple[str, Tensor]] = []
        token = _awaiting_norm.set(awaiting)
        try:
            output = self.network(images)
        finally:
            _awaiting_norm.reset(token)
        if awaiting:
            raise OtherBranch(awaiting[0][0])
        return output


def _fold(name: str, convolution: Any, norm: Any) -> None:
    statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
    convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics, norm.weight, norm.bias
    )
    convolution.register_forward_hook(partial(_await_norm, name))
    # The BatchNorm module stays in place, so that hooks on it still run.
    rest = (norm.drop, norm.act) if type(norm).__name__ in _NORMS_WITH_ACTIVATION else ()
    norm.forward = partial(_skip_norm, name, rest)


def _await_norm(name: str, convolution: nn.Module, inputs: Any, output: Tensor) -> None:
    _awaiting_norm.get().append((name, output))


def _skip_norm(name: str, rest: tuple[nn.Module, ...], maps: Tensor) -> Tensor:
    awaiting = _awaiting_norm.get()
    if not awaiting or awaiting[-1][0] != name or awaiting.pop()[1] is not maps:
        raise OtherBranch(name)
    for module in rest:
        maps = module(maps)
    return maps


def _has_own_weight(module: nn.Module) -> bool:
    """Return whether this is a convolution whose weight is a parameter, rather than pruned or otherwise computed."""
    return isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter)


def _is_fixed_norm(module: nn.Module) -> bool:
    kind = type(module).__name__
    known = kind in (*_NORMS, *_NORMS_WITH_ACTIVATION) or kind.endswith("FrozenBatchNorm2d")
    has_statistics = getattr(module, "running_mean", None) is not None
    return known and has_statistics and not module.training and not module._forward_pre_hooks
