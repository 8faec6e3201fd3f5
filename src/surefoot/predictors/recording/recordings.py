"""Deciding when to record a function, and checking that the record may stand in for it.

The reference is the plain call. A record is kept only if the function makes the same calls for other images, reads no
value back, and gives exactly what the record does. The record is then replayed as one graph on CUDA, and by TorchScript
on a CPU, if that too gives the same.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.core.fast_paths import log_fallback, switched_off
from surefoot.predictors.cuda_graph import capturing, why_not_capturable
from surefoot.predictors.dispatch import DispatchMode
from surefoot.predictors.recording.script import Script
from surefoot.predictors.recording.trace import Tensors, Trace

Function = Callable[[Tensor], Tensors]

_PLAIN_CALLS = 8  # recording costs about as much as so many calls
_MOST_RECORDS, _MOST_COUNTED = 8, 1024
# The values in a batch above which the arithmetic sets the pace, and Python's time no longer matters.
_MOST_ON_CPU, _MOST_ON_ACCELERATOR = 1 << 19, 1 << 24
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recordings:
    """Runs one function of images, from a record once it has often been given their shape. It is not thread-safe."""

    def __init__(self) -> None:
        self._calls: Counter[Any] = Counter()
        self._records: dict[Any, Function | None] = {}  # None where the function cannot be recorded

    def __call__(self, function: Function, images: Any) -> Tensors:
        """Return `function(images)`, copied to the CPU. Every call must pass the same function."""
        off = switched_off()
        kind = images.shape, images.stride(), images.dtype, images.device, off
        if record := self._records.get(kind):
            with suppress(Exception):  # the plain call then raises it again, and can say which part is at fault
                return record(images)
        found = plain_call(function, images)
        if "recording" not in off and kind not in self._records and self._is_due(kind, images):
            self._records[kind] = _record(function, images, off)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without records, which hold the original's tensors."""
        return Recordings, ()

    def _is_due(self, kind: Any, images: Tensor) -> bool:
        most = _MOST_ON_CPU if images.is_cpu else _MOST_ON_ACCELERATOR
        if images.numel() > most or len(self._records) >= _MOST_RECORDS:
            return False
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls[kind] += 1
        return self._calls[kind] >= _PLAIN_CALLS


def plain_call(function: Function, images: Any) -> Tensors:
    """Call a function in inference mode, and return copies of its results on the CPU, which the caller may change."""
    with torch.inference_mode():
        found = function(images)
    return _copied_to_cpu(found)


def _copied_to_cpu(tensors: Tensors) -> Tensors:
    return {name: each.to("cpu", copy=True) for name, each in tensors.items()}


def _record(function: Function, images: Tensor, off: frozenset[str]) -> Function | None:
    try:
        with torch.inference_mode():
            trace = Trace(function, images)
        other = _other_images(images)
        if not (reason := trace.obstacle or _why_not_repeatable(function, trace, other)):
            quicker = None
            if images.is_cuda and "cuda-graph" not in off:
                quicker = _checked_graph(trace, images, other)
            elif images.is_cpu and "torchscript" not in off:
                quicker = _checked_script(trace, images, other)
            return quicker or partial(plain_call, trace)
        log_fallback("recording", reason)
    except Exception as error:  # a network may defeat recording in any way, but the plain call ran
        log_fallback("recording", error)
    return None


def _other_images(images: Tensor) -> Tensor:
    """Make a batch of the same shape and layout, which differs even if the images are blank."""
    with torch.inference_mode(False), torch.no_grad():
        ramp = torch.linspace(0, 0.5, images.shape[-1], dtype=images.dtype, device=images.device)
        return torch.empty_like(images).copy_(images.flip(-1) / 2 + ramp)


def _why_not_repeatable(function: Function, trace: Trace, other: Tensor) -> str:
    """Try the trace on other images. Return why it cannot stand in for the function, or "" if it can."""
    # Outside inference mode, torch shows the operators that each call is made of.
    with torch.inference_mode(False), torch.no_grad(), _Watcher() as watcher:
        trace(other)
    if watcher.obstacle:
        return watcher.obstacle
    found, expected = plain_call(trace, other), plain_call(function, other)
    with torch.inference_mode():
        if not trace.is_same_as(Trace(function, other)):
            return "the network does not make the same calls to torch each time"
    return _why_different(found, expected)


def _checked_graph(trace: Trace, images: Tensor, other: Tensor) -> Function | None:
    """Capture the trace on the other images. Return the graph if it then answers the first ones as the trace does."""
    with torch.inference_mode():
        reason = why_not_capturable(partial(trace, other), images.device, fixed_scalars=True)
    if not reason:
        graph = _Graph(trace, other)
        if not (reason := _why_different(graph(images), plain_call(trace, images))):
            return graph
    log_fallback("cuda-graph", reason)
    return None


def _checked_script(trace: Trace, images: Tensor, other: Tensor) -> Function | None:
    """Script the trace on the other images. Return the script if it then answers the first ones as the trace does."""
    try:
        with torch.inference_mode():
            script = partial(plain_call, Script(trace, other))
        if not (reason := _why_different(script(images), plain_call(trace, images))):
            return script
        log_fallback("torchscript", reason)
    except Exception as error:  # the tracer does not know every operator
        log_fallback("torchscript", error)
    return None


def _why_different(found: Tensors, expected: Tensors) -> str:
    same = all(found[name].isclose(values, 0, 0, equal_nan=True).all() for name, values in expected.items())
    return "" if same else "it changes the network's output"


class _Watcher(DispatchMode):
    """Notices an operator whose effect a record could miss."""

    obstacle = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_positions = op is torch.ops.aten.index.Tensor and not any(map(_is_mask, args[1]))
        if _DEPENDS_ON_VALUES.intersection(op.tags) and not takes_positions:
            self.obstacle = f"what follows {op} may depend on the images' values"
        return op(*args, **(kwargs or {}))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Graph:
    """A trace as one CUDA graph, which ends by copying the results to the CPU."""

    def __init__(self, trace: Trace, images: Tensor) -> None:
        self._trace = trace  # it holds the weights that the graph reads
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(images.device)
        with torch.inference_mode(False), torch.cuda.device(images.device):
            self._images = images.clone()
            self._results = {
                name: torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True)
                for name, each in trace.output.items()
            }
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), torch.inference_mode():  # the libraries set up a workspace for each stream
                trace(self._images)
            with capturing(self._graph, stream), torch.inference_mode():
                for name, each in trace(self._images).items():
                    self._results[name].copy_(each, non_blocking=True)

    def __call__(self, images: Tensor) -> Tensors:
        self._images.copy_(images)
        self._graph.replay()
        torch.cuda.current_stream(images.device).synchronize()
        return _copied_to_cpu(self._results)
