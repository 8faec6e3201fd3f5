"""A training step as one CUDA graph. With a small network, the GPU otherwise idles while Python launches kernels."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefoot.core.devices import memory_of
from surefoot.core.images import Batch

Backward = Callable[[Batch], None]  # sets the parameters' gradients anew, from a batch's images and targets


class GraphedBackward:
    """Runs `backward` once to warm up and once under watch. If it is repeatable, the third call is recorded."""

    def __init__(self, backward: Backward, parameters: Sequence[Tensor], device: torch.device) -> None:
        self._backward, self._parameters, self._device = backward, parameters, device
        self._stream = torch.cuda.Stream(device)  # the usual one cannot be recorded
        self._calls, self._repeatable = 0, False
        self._recorded: Batch | None = None

    def __call__(self, batch: Batch) -> None:
        self._calls += 1
        with self._on_own_stream():
            if self._calls == 2:
                self._repeatable = is_repeatable(self._backward, batch) and self._has_room()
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
            self._gradients = [parameter.grad for parameter in self._parameters]
        assert self._recorded.images is not None
        self._recorded.images.copy_(batch.images)
        self._recorded.targets.copy_(batch.targets)
        self._graph.replay()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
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


def is_repeatable(backward: Backward, batch: Batch) -> bool:
    """Runs it. A graph repeats only the GPU's work, so the host may have read, sent or drawn nothing."""
    before = _host_generators()
    with _HostWatch() as watch, _noted_waits() as waits:
        backward(batch)
    return isinstance(batch.targets, Tensor) and not (watch.took_part or waits) and _host_generators() == before


class _HostWatch(TorchDispatchMode):
    took_part = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch spends seconds importing its compiler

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


def _host_generators() -> tuple[object, str]:
    return random.getstate(), str(np.random.get_state())


def _shapes(batch: Batch) -> list[Any]:
    return [getattr(each, "shape", None) for each in (batch.images, batch.targets)]
