"""Convolutions made ready for inference: channels-last, with the BatchNorm that follows folded in."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.predictors.sampling.kernels import Operator
from surefoot.predictors.sampling.tape import Step

aten = torch.ops.aten


class Folding:
    """Worked out from the steps of one whole forward pass; applied by `swap` to the operators of later ones."""

    def __init__(self, steps: list[Step]) -> None:
        readers = Counter(value for step in steps for value in step.inputs if isinstance(value, Step))
        norms = {step.args[0]: step for step in steps if _is_fixed_norm(step) and readers[step.args[0]] == 1}
        uses = defaultdict(list)
        for step in steps:
            if step.op is aten.conv2d.default and isinstance(step.args[1], nn.Parameter):
                uses[step.args[1]].append(step)
        self._weights: dict[Tensor, tuple[Tensor, Tensor | None, Tensor | None]] = {}
        for original, (step, *others) in uses.items():
            weight, bias, mean = step.args[1], (*step.args, None)[2], None
            if step in norms and not others and not isinstance(bias, Step):
                _, scale, shift, mean, variance, _, _, eps, _ = norms[step].args
                weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, shift)
            if not isinstance(bias, Step):
                self._weights[original] = weight.to(memory_format=torch.channels_last), bias, mean

    def swap(self, op: Operator, args: tuple[Any, ...], owed: list[Tensor]) -> tuple[Operator, tuple[Any, ...]]:
        """`owed` holds the means of the BatchNorms that were folded in and have not yet been skipped."""
        if op is aten.conv2d.default and args[1] in self._weights:
            weight, bias, mean = self._weights[args[1]]
            if mean is None:
                return op, (args[0], weight, *args[2:])
            owed.append(mean)
            return op, (args[0], weight, bias, *args[3:])
        if op is aten.batch_norm.default and owed and owed[-1] is args[3]:
            owed.pop()
            return aten.alias.default, args[:1]
        return op, args


def thaw_norms(network: nn.Module) -> None:
    """Detectors spell out BatchNorm as a product and a sum. As the one operator, it can be folded."""
    for module in network.modules():
        if type(module).__name__.endswith("FrozenBatchNorm2d"):
            module.forward = partial(_frozen_norm, module)


def _frozen_norm(norm: Any, maps: Tensor) -> Tensor:
    eps = getattr(norm, "eps", 1e-5)
    return nn.functional.batch_norm(maps, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=eps)


def _is_fixed_norm(step: Step) -> bool:
    if step.op is not aten.batch_norm.default:
        return False
    return not step.args[5] and not any(isinstance(value, Step) for value in step.args[1:])
