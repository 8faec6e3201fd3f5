"""Handing a trace to TorchScript's interpreter, which calls the same operators with no Python between them.

Torch has deprecated TorchScript. Its successor, `torch.compile`, takes half a minute for a guard, where this takes a
twentieth of a second. Where it fails or is gone, the trace itself runs.
"""

from typing import Any

import torch
from torch import Tensor

from surefoot.core.process import ignoring_warnings
from surefoot.predictors.recording.trace import Tensors, Trace

# The tracer takes what these give for a constant, even where it was computed from the images or is changed later.
_HIDDEN_FROM_TRACER = {"data", "tensor", "as_tensor", "asarray", "new_tensor", "new"}


class Script:
    """A trace as a TorchScript function. Make it and call it in inference mode.

    Args:
        trace: The calls to repeat.
        images: A batch of the shape that they were recorded on.
    """

    def __init__(self, trace: Trace, images: Tensor) -> None:
        def flat(images: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
            """The trace holds the constants itself. They are arguments since the tracer refuses trainable ones."""
            return tuple(trace(images).values())

        if hidden := trace.names & _HIDDEN_FROM_TRACER:
            raise NotImplementedError(f"TorchScript's tracer cannot follow '{min(hidden)}'")
        self._names, self._constants = list(trace.output), trace.constant_tensors
        # The public `torch.jit.trace` would keep each function, of a few MB, until the process ends.
        jit: Any = torch._C
        with ignoring_warnings():
            graph, _ = jit._create_graph_by_tracing(flat, (images, *self._constants), lambda _: "", True, False)
        self._function = jit._create_function_from_graph("record", graph)

    def __call__(self, images: Tensor) -> Tensors:
        # Optimising would stall later calls, and change the rounding.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return dict(zip(self._names, self._function(images, *self._constants), strict=True))
