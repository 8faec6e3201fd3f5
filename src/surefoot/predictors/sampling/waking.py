"""Dropout that only train mode reaches, such as attention's `p if self.training else 0`.

A dropout call that is made at all needs no help, so the rest of the network stays in eval mode.
"""

import inspect
from collections import defaultdict
from contextlib import suppress

from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from surefoot.core.pipeline import Raw
from surefoot.predictors.sampling.agreement import agree
from surefoot.predictors.sampling.interception import Interception

_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoderLayer)  # into one operator, which hides their dropout


def wake_dropout(network: nn.Module, image: Tensor) -> int:
    """Put in train mode each kind of module that then adds dropout and changes nothing else. Counts the dropouts."""
    _set_training([module for module in network.modules() if isinstance(module, _FUSED_IN_EVAL)], True)
    sleepers = defaultdict(list)
    for module in filter(_may_skip_dropout, network.modules()):
        sleepers[type(module)].append(module)
    expected, sites = _without_dropout(network, image)
    for modules in sleepers.values():
        _set_training(modules, True)
        with suppress(Exception):  # in train mode a network may ask for targets
            output, woken = _without_dropout(network, image)
            if woken > sites and agree(output, expected):
                sites = woken
                continue
        _set_training(modules, False)
    return sites


def _may_skip_dropout(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = " ".join(code.co_names) if code else ""
    guarded = "training" in names and ("dropout" in names or "attn_drop" in names) and "layerdrop" not in names
    return guarded and not module.training and not isinstance(module, _DropoutNd)


def _without_dropout(network: nn.Module, image: Tensor) -> tuple[Raw, int]:
    with Interception() as seen:
        return network(image.clone()), seen.sites


def _set_training(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training  # not train(), which would reach the BatchNorms inside
