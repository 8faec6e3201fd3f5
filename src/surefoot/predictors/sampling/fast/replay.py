"""Running a tape for several passes at once. Each value that differs between passes gains a leading axis for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from surefoot.core.devices import round_size
from surefoot.core.fast_paths import is_on
from surefoot.core.pipeline import Raw
from surefoot.core.process import SharedChange
from surefoot.predictors.sampling.dropout_mode import Operator
from surefoot.predictors.sampling.fast.tape import Step, Tape, is_in_place, item, map_nested
from surefoot.predictors.sampling.fast.winograd import winograd_conv2d
from surefoot.predictors.sampling.masks import DropoutMask

# Parts of the names of operators that treat each image alone, so that passes can be stacked as further images.
_PER_IMAGE = ("conv", "linear", "pool", "upsample", "batch_norm", "group_norm", "layer_norm")
# Elementwise operators that torch does not tag as such.
_ELEMENTWISE = {"alias", "hardtanh_", "hardswish", "hardswish_", "silu_", "leaky_relu_"}


@dataclass
class _Segment:
    """Consecutive steps that run for the same number of passes at a time. One tensor leads to the next segment."""

    steps: list[tuple[Step, set[Step]]] = field(default_factory=list)  # each with the results that it is last to read
    size: int = 1  # of the largest result in one pass


class Replay:
    """Computes the output of a recorded pass again, under the masks of other passes.

    Args:
        tape: The record of the pass.
        output: What the network returned in that pass.
        most_values: About how many values a tensor may hold. So wide layers take few passes at a time, and narrow
            ones many.
    """

    def __init__(self, tape: Tape, output: Raw, most_values: int) -> None:
        self._output, self._most_values = tree_map(tape.source, output), most_values
        self._winograd = is_on("winograd")
        self._segments = [_Segment()]  # from the output back to the first dropout
        needed = {leaf for leaf in tree_leaves(self._output) if isinstance(leaf, Step)}
        for step in reversed(tape.steps):
            if step not in needed and not is_in_place(step.op):
                continue
            segment = self._segments[-1]
            if needed == {step} and step.size and segment.steps:
                segment.size = max(segment.size, step.size)
                self._segments.append(segment := _Segment(size=segment.size))
            last_read = {value for value in step.inputs if isinstance(value, Step)} - needed
            segment.steps.insert(0, (step, last_read))
            segment.size = max(segment.size, step.size)
            needed = (needed - {step}) | last_read

    def __call__(self, passes: range) -> Raw:
        """Return the output for these passes. Each tensor is (len(passes), N, ...)."""
        results = self._results(0, passes)
        return tree_map(
            lambda leaf: results[leaf] if isinstance(leaf, Step) else leaf.expand(len(passes), *leaf.shape),
            self._output,
        )

    def _results(self, index: int, passes: range) -> dict[Step, Any]:
        """Run this segment and those that feed it, and return the results that later steps still need."""
        chunks = split(passes, self._most_values / self._segments[index].size)
        if len(chunks) > 1:
            parts = [self._results(index, chunk) for chunk in chunks]
            return {step: _join_passes([part[step] for part in parts]) for step in parts[0]}
        end = index + 1
        while end < len(self._segments) and len(split(passes, self._most_values / self._segments[end].size)) == 1:
            end += 1
        results = self._results(end, passes) if end < len(self._segments) else {}
        for step, last_read in (entry for segment in reversed(self._segments[index:end]) for entry in segment.steps):
            varying = {value: results[value] for value in step.inputs if isinstance(value, Step)}
            masks = {value: value.draw(passes) for value in step.inputs if isinstance(value, DropoutMask)}
            results[step] = _run(self._operator(step), step, varying | masks)
            for finished in last_read:
                del results[finished]
        return results

    def _operator(self, step: Step) -> Operator:
        """Return the step's operator, or one that gives the same values faster on a CPU."""
        if self._winograd and step.op is torch.ops.aten.conv2d.default:
            weight = step.args[1]
            if isinstance(weight, Tensor) and weight.is_cpu and weight.dtype == torch.float32:
                return winograd_conv2d
        return step.op


def split(passes: range, most: float) -> list[range]:
    """Cut a range of passes into chunks of at most `most`, but of at least one."""
    step = len(passes) if len(passes) <= most else round_size(most)
    return [passes[start : start + step] for start in range(0, len(passes), max(step, 1))]


def _join_passes(parts: list[Tensor]) -> Tensor:
    if parts[0].ndim == 5:  # feature maps stay channels-last only if they are joined with four axes
        return torch.cat([part.flatten(0, 1) for part in parts]).unflatten(0, (-1, parts[0].shape[1]))
    return torch.cat(parts)


def _run(op: Operator, step: Step, varying: dict[Any, Any]) -> Any:
    """Run a step for several passes. `varying` holds the values of the steps and masks that it reads.

    `torch.vmap` can run any step. The costly ones go without it, since it splits convolutions and undoes channels-last.
    """

    def call(*values: Any) -> Any:
        given = dict(zip(varying, values, strict=True))

        def fill(argument: Any) -> Any:
            return map_nested(lambda leaf: given[leaf] if isinstance(leaf, Step | DropoutMask) else leaf, argument)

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
    with _QUIET_VMAP:
        return torch.vmap(call)(*values)


@contextmanager
def _quiet_vmap() -> Iterator[None]:
    """For a few operators vmap loops over the passes, and says so on stderr. Only this private flag stops that."""
    set_warning = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    set_warning(False)
    try:
        yield
    finally:
        set_warning(True)


_QUIET_VMAP = SharedChange(_quiet_vmap)
