"""A training step as one CUDA graph. With a small network, the GPU otherwise idles while Python launches kernels."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from surefoot.core.devices import memory_of
from surefoot.core.images import Batch
from surefoot.predictors.dispatch import DispatchMode

Backward = Callable[[Batch], None]  # sets the parameters' gradients anew, from a batch's images and targets


class GraphedBackward:
    """Runs `backward` once to warm up and once under watch. If it is repeatable, the third call is recorded."""

    def __init__(self, backward: Backward, network: nn.Module, device: torch.device) -> None:
        self._backward, self._network, self._device = backward, network, device
        self._stream = torch.cuda.Stream(device)  # the usual one cannot be recorded
        self._calls, self._repeatable = 0, False
        self._recorded: Batch | None = None

    def __call__(self, batch: Batch) -> None:
        self._calls += 1
        with self._on_own_stream():
            if self._calls == 2:
                self._repeatable = is_repeatable(self._backward, self._network, batch) and self._has_room()
            elif self._repeatable and (self._recorded is None or _shapes(batch) == _shapes(self._recorded)):
                self._replay(batch)
            else:
                self._backward(batch)

    def _replay(self, batch: Batch) -> None:
        assert batch.images is not None
        if self._recorded is None:
            self._recorded = replace(batch, images=batch.images.clone(), targets=batch.targets.clone())
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._backward(self._recorded)
            self._gradients = [(parameter, parameter.grad) for parameter in self._network.parameters()]
        assert self._recorded.images is not None
        self._recorded.images.copy_(batch.images)
        self._recorded.targets.copy_(batch.targets)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient

    def _has_room(self) -> bool:
        """A graph keeps a step's memory to itself."""
        return torch.cuda.memory_reserved(self._device) < memory_of(self._device) / 3

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)


def is_repeatable(backward: Backward, network: nn.Module, batch: Batch) -> bool:
    """Runs it. A graph repeats only the GPU's work, so the host may have read, sent, drawn or kept nothing."""
    with host_changes(network) as changes, _HostWatch() as watch, _noted_waits() as waits:
        backward(batch)
    return isinstance(batch.targets, Tensor) and not (changes or watch.took_part or waits)


class _HostWatch(DispatchMode):
    took_part = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.took_part |= any(isinstance(each, Tensor) and each.is_cpu for each in tree_leaves((args, kwargs, result)))
        return result


@contextmanager
def _noted_waits() -> Iterator[list[Any]]:
    waits: list[Any] = []
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    waits += [each for each in caught if "called a synchronizing" in str(each.message)]


@contextmanager
def host_changes(network: nn.Module) -> Iterator[list[str]]:
    """Afterwards, holds the names of the attributes that were set or grew, and "random" for a draw on the host."""

    def state() -> tuple[object, dict[str, tuple[Any, int]]]:
        attributes = {
            f"{path}.{name}": (value, len(value) if isinstance(value, list | dict) else 0)
            for path, module in network.named_modules()
            for name, value in (*vars(module).items(), *module._buffers.items())
        }
        return (random.getstate(), str(np.random.get_state())), attributes

    changes: list[str] = []
    generators, before = state()
    yield changes
    later, after = state()
    changes += ["random"] if later != generators else []
    for name, (value, length) in after.items():
        if name not in before or before[name][0] is not value or before[name][1] != length:
            changes.append(name)


def _shapes(batch: Batch) -> list[Any]:
    return [getattr(each, "shape", None) for each in (batch.images, batch.targets)]
