"""Choosing a device, copying to and from it without waiting, and keeping float32 at its full precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from surefoot.core.errors import InputError
from surefoot.core.process import SharedChange

Tree = TypeVar("Tree")


def choose_device(name: str) -> torch.device:
    """Return the device with this name. "auto" means CUDA if there is one, else MPS, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device '{name}' cannot be used: {str(error).splitlines()[0]} Use auto or cpu."
        ) from error


def batch_scale(device: torch.device) -> int:
    """Return how many times larger this device's batches should be than a CPU's, which are sized for its cache."""
    return 1 if device.type == "cpu" else 8


def memory_of(device: torch.device) -> int:
    """Return the device's memory in bytes. Only CUDA reports it, so any other device is taken to have 4 GB."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 4 << 30


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions for bfloat16. Without them it is emulated, which is far slower."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but a copy to a GPU is queued. A plain copy would wait for all the GPU's work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_cpu(tree: Tree) -> Tree:
    """Copy every tensor in a nested structure to the CPU, waiting only once for all of them."""

    def queued(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    copies = tree_map_only(Tensor, queued, tree)
    for device in {leaf.device for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_cpu}:
        if device.type == "cuda":  # waiting for the whole device would break a graph that another thread is capturing
            torch.cuda.current_stream(device).synchronize()
        else:
            torch.accelerator.synchronize(device)
    return copies


def constant(values: Any, like: Tensor) -> Tensor:
    """Like `like.new_tensor(values)`, but without waiting for the GPU."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


def round_size(most: float) -> int:
    """Return the largest power of two up to `most`, and at least 1. Kernels work in blocks of such sizes."""
    return 1 << max(int(most).bit_length() - 1, 0)


@contextmanager
def full_precision(tf32: bool = False) -> Iterator[None]:
    """Switch off autocast, TF32 and bfloat16 arithmetic, and restore the caller's settings afterwards.

    By default CUDA convolves in TF32, which keeps three digits, and a caller may have allowed more such rounding.

    Args:
        tf32: Leave CUDA's convolutions as the caller has set them.
    """
    with ExitStack() as stack, _EXACT_PRODUCTS, nullcontext() if tf32 else _EXACT_CUDNN:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


# torch has two sets of precision flags. Its exporter reads the older ones, which raise if they disagree with the newer
# `fp32_precision`. So the older flag is set where it can be read. That overwrites the newer, which are restored last.


@contextmanager
def _exact_products() -> Iterator[None]:
    backends: Any = torch.backends
    operators = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    with _restoring_precision(*operators) as undo:
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, precision)
        _set_exact(*operators)
        yield


@contextmanager
def _exact_cudnn() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    with _restoring_precision(cudnn.conv, cudnn.rnn) as undo:
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                undo.callback(setattr, cudnn, "allow_tf32", True)
        _set_exact(cudnn.conv)
        yield


@contextmanager
def _restoring_precision(*operators: Any) -> Iterator[ExitStack]:
    before = [operator.fp32_precision for operator in operators]
    try:
        with ExitStack() as undo:
            yield undo
    finally:
        for operator, precision in zip(operators, before, strict=True):
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision


def _set_exact(*operators: Any) -> None:
    for operator in operators:
        if operator.fp32_precision in ("tf32", "bf16"):
            operator.fp32_precision = "ieee"


_EXACT_PRODUCTS, _EXACT_CUDNN = SharedChange(_exact_products), SharedChange(_exact_cudnn)
