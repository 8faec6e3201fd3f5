"""Choosing a device, and working on an accelerator without waiting for it, and without giving up digits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from surefoot.core.errors import InputError

Tree = TypeVar("Tree")


def choose_device(name: str) -> torch.device:
    """The name `auto` means CUDA, else MPS, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device '{name}' cannot be used: {str(error).splitlines()[0]} Use auto or cpu."
        ) from error


def batch_scale(device: torch.device) -> int:
    """How many times as much as a CPU this device should be given at once. A CPU is given what its cache holds."""
    return 1 if device.type == "cpu" else 8


def memory_of(device: torch.device) -> int:
    """In bytes. A small figure stands for a device that does not say."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 4 << 30


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`to`, except that a copy to a GPU joins its queue: a plain one would wait until the queue is empty."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_cpu(tree: Tree) -> Tree:
    """With each of its tensors on the host. The copies are queued, so there is one wait for them all."""

    def queued(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    copies = tree_map_only(Tensor, queued, tree)
    for device in {leaf.device for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_cpu}:
        torch.accelerator.synchronize(device)
    return copies


def constant(values: Any, like: Tensor) -> Tensor:
    """`like.new_tensor`, without the wait."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


@contextmanager
def full_precision(tf32: bool = False) -> Iterator[None]:
    """Float32 stays float32. By default CUDA convolves in TF32, with three digits, and a caller may have set more.

    With `tf32`, CUDA's convolutions are left as they are.
    """
    backends: Any = torch.backends
    with ExitStack() as undo, torch._C._DisableAutocast():
        # torch has two sets of switches. Its exporter reads the older, which raise once the newer have been used.
        with suppress(RuntimeError):
            if not tf32 and backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, precision)
        operators = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
        for operator in operators if tf32 else [*operators, backends.cudnn.conv]:
            if (precision := operator.fp32_precision) in ("tf32", "bf16"):
                operator.fp32_precision = "ieee"
                undo.callback(setattr, operator, "fp32_precision", precision)
        yield


def round_size(most: float) -> int:
    """The largest power of two that fits, and at least 1: kernels work in blocks of such sizes."""
    return 1 << max(int(most).bit_length() - 1, 0)
