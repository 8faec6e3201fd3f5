"""Running a tape for several passes at once. Every value that varies gains a leading axis of passes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from surefoot.core.pipeline import Raw
from surefoot.methods.kernels import convolution
from surefoot.methods.masks import Mask
from surefoot.methods.tape import Step, Tape, item, nested, writes
from surefoot.methods.winograd import tiled_convolution

# Operators, by name, that treat each image alone, so that passes can be stacked as further images.
_PER_IMAGE = ("conv", "linear", "pool", "upsample", "batch_norm", "group_norm", "layer_norm")
_ELEMENTWISE = {"alias", "_tanh", "hardtanh_", "hardswish", "hardswish_", "silu_", "leaky_relu_"}  # not tagged so


class Replay:
    """Gives the output of a recorded pass again, under the masks of other passes."""

    def __init__(self, tape: Tape, output: Raw) -> None:
        self._output = tree_map(tape.source, output)
        self._plan: list[tuple[Step, set[Step]]] = []  # each step that is needed, and the results it is last to read
        needed = {leaf for leaf in tree_leaves(self._output) if isinstance(leaf, Step)}
        for step in reversed(tape.steps):
            if step in needed or writes(step.op):
                last_read = {value for value in step.inputs if isinstance(value, Step)} - needed
                self._plan.append((step, last_read))
                needed |= last_read
        self._plan.reverse()
        self.size = max([1, *(step.size for step, _ in self._plan)])  # of the largest value in one pass

    def __call__(self, passes: range) -> Raw:
        results: dict[Step, Any] = {}
        for step, last_read in self._plan:
            varying = {value: results[value] for value in step.inputs if isinstance(value, Step)}
            masks = {value: value.draw(passes) for value in step.inputs if isinstance(value, Mask)}
            results[step] = _run(step, varying | masks) if step.args else step.op(passes)
            for finished in last_read:
                del results[finished]
        return tree_map(
            lambda leaf: results[leaf] if isinstance(leaf, Step) else leaf.expand(len(passes), *leaf.shape),
            self._output,
        )


def _run(step: Step, varying: dict[Any, Any]) -> Any:
    """vmap can run any step. The costly ones go without it, since it splits convolutions and undoes channels-last."""

    op = tiled_convolution if step.op is convolution else step.op

    def call(*values: Any) -> Any:
        given = dict(zip(varying, values, strict=True))

        def fill(argument: Any) -> Any:
            return nested(lambda leaf: given[leaf] if isinstance(leaf, Step | Mask) else leaf, argument)

        return op(*fill(step.args), **{name: fill(argument) for name, argument in step.kwargs.items()})

    first, *others = values = list(varying.values())
    name = step.op.__name__.partition(".")[0]
    if step.op is item:
        return call(first)
    if name in _ELEMENTWISE or torch.Tag.pointwise in getattr(step.op, "tags", ()):
        constants = [value for value in step.inputs if isinstance(value, Tensor)]
        if all(other.ndim == first.ndim for other in others) and all(fixed.ndim < first.ndim for fixed in constants):
            return call(*values)
    elif not others and first.ndim > 2 and isinstance(step.args[0], Step) and any(part in name for part in _PER_IMAGE):
        return tree_map(lambda result: result.unflatten(0, first.shape[:2]), call(first.flatten(0, 1)))
    # vmap loops over the passes for a few operators, and would print a warning each time.
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    return torch.vmap(call)(*values)
