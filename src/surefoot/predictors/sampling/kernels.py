"""Quicker equals of torch's operators, for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

aten = torch.ops.aten

Operator = Callable[..., Any]


def quicker(op: Operator, args: tuple[Any, ...]) -> tuple[Operator, tuple[Any, ...]]:
    """The operator and arguments to use in place of these."""
    if op is aten.view.default:  # a view that holds for the usual layout may not for channels-last
        return aten.reshape.default, args
    if op is aten.conv2d.default and _is_dense(*args):
        return dense_convolution, (*args, None)[:3]
    if op is aten.max_pool2d.default and _halves(*args):
        return max_pool, args[:1]
    if op in _CPU_KERNELS and _has_onednn(args[0]):
        return _CPU_KERNELS[op], args
    return op, args


def dense_convolution(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose kernel covers its whole input, as the matrix product that it is."""
    return _linear(maps.movedim(1, -1).flatten(1), weight.movedim(1, -1).flatten(1), bias)[..., None, None]


def max_pool(maps: Tensor) -> Tensor:
    """2 x 2 pooling, without the indices that torch's own always works out."""
    rows = torch.maximum(maps[..., :-1:2, :], maps[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def convolution(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """Always through oneDNN, which torch passes over for small batches."""
    return torch.mkldnn_convolution(maps, weight, bias, padding, stride, dilation, groups)


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through oneDNN, which is up to twice as quick as the BLAS that torch ships."""
    if values.numel() and _has_onednn(values):
        return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
    return nn.functional.linear(values, weight, bias)


def _tanh(values: Tensor) -> Tensor:
    """Through the sigmoid, which is several times quicker. The two differ by about 1e-7."""
    return (values + values).sigmoid_().mul_(2).sub_(1)


_CPU_KERNELS: dict[Operator, Operator] = {
    aten.conv2d.default: convolution,
    aten.linear.default: _linear,
    aten.tanh.default: _tanh,
}


def _has_onednn(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _is_dense(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    *rest: Any,
) -> bool:
    return maps.shape[1:] == weight.shape[1:] and not any(padding) and not rest


def _halves(maps: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> bool:
    return {*kernel, *stride} == {2} and not rest
