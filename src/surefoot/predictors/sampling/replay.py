"""Running a tape for several passes at once. Every value that varies gains a leading axis of passes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from surefoot.core.devices import round_size
from surefoot.core.pipeline import Raw
from surefoot.predictors.sampling.kernels import convolution
from surefoot.predictors.sampling.masks import Mask
from surefoot.predictors.sampling.tape import Step, Tape, item, nested, writes
from surefoot.predictors.sampling.winograd import tiled_convolution

# Operators, by name, that treat each image alone, so that passes can be stacked as further images.
_PER_IMAGE = ("conv", "linear", "pool", "upsample", "batch_norm", "group_norm", "layer_norm")
_ELEMENTWISE = {"alias", "_tanh", "hardtanh_", "hardswish", "hardswish_", "silu_", "leaky_relu_"}  # not tagged so


@dataclass
class _Stage:
    """Steps that run for the same number of passes at a time. One tensor leads from each stage to the next."""

    plan: list[tuple[Step, set[Step]]] = field(default_factory=list)  # each step, and the results it is last to read
    size: int = 1  # of the largest value, in one pass


class Replay:
    """Gives the output of a recorded pass again, under the masks of other passes.

    A tensor may hold about `room` values, so early layers take few passes at a time and late ones many.
    """

    def __init__(self, tape: Tape, output: Raw, room: int) -> None:
        self._output, self._room = tree_map(tape.source, output), room
        self._stages = [_Stage()]  # the last comes first
        live = {leaf for leaf in tree_leaves(self._output) if isinstance(leaf, Step)}
        for step in reversed(tape.steps):
            if step not in live and not writes(step.op):
                continue
            stage = self._stages[-1]
            if live == {step} and step.size and stage.plan:
                stage.size = max(stage.size, step.size)
                self._stages.append(stage := _Stage(size=stage.size))
            last_read = {value for value in step.inputs if isinstance(value, Step)} - live
            stage.plan.insert(0, (step, last_read))
            stage.size = max(stage.size, step.size)
            live = (live - {step}) | last_read

    def __call__(self, passes: range) -> Raw:
        results = self._results(0, passes)
        return tree_map(
            lambda leaf: results[leaf] if isinstance(leaf, Step) else leaf.expand(len(passes), *leaf.shape),
            self._output,
        )

    def _results(self, index: int, passes: range) -> dict[Step, Any]:
        """What is still needed after this stage."""
        runs = split(passes, self._room / self._stages[index].size)
        if len(runs) > 1:
            parts = [self._results(index, run) for run in runs]
            return {step: _join_passes([part[step] for part in parts]) for step in parts[0]}
        end = index + 1
        while end < len(self._stages) and len(split(passes, self._room / self._stages[end].size)) == 1:
            end += 1
        results = self._results(end, passes) if end < len(self._stages) else {}
        for step, last_read in (entry for stage in reversed(self._stages[index:end]) for entry in stage.plan):
            varying = {value: results[value] for value in step.inputs if isinstance(value, Step)}
            masks = {value: value.draw(passes) for value in step.inputs if isinstance(value, Mask)}
            results[step] = _run(step, varying | masks) if step.args else step.op(passes)
            for finished in last_read:
                del results[finished]
        return results


def split(passes: range, most: float) -> list[range]:
    step = len(passes) if len(passes) <= most else round_size(most)
    return [passes[start : start + step] for start in range(0, len(passes), max(step, 1))]


def _join_passes(parts: list[Tensor]) -> Tensor:
    if parts[0].ndim == 5:  # as feature maps, which stay channels-last
        return torch.cat([part.flatten(0, 1) for part in parts]).unflatten(0, (-1, parts[0].shape[1]))
    return torch.cat(parts)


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
