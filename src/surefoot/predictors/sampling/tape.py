"""A record of the operations that depend on dropout, made during one pass and replayed for the others.

All else is computed while recording and enters the record as a constant, so the deterministic prefix runs once.
A tape serves only the images it was recorded on, so their sizes and any branching in the prefix need no care.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.predictors.sampling.kernels import Operator, dense_convolution, max_pool
from surefoot.predictors.sampling.masks import Mask

aten = torch.ops.aten

# The first two are how tolist() and numpy() begin; the others give a shape that depends on the values.
_LEAKS = {aten.resolve_conj.default, aten.nonzero.default, aten.masked_select.default, aten.where.default}
_POOLS = {max_pool, aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default}


@dataclass(eq=False)
class Step:
    """One operation on earlier steps, masks and constants. One without arguments is called with a range of passes."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # of its result

    @property
    def inputs(self) -> list[Any]:
        return list(_flat([*self.args, *self.kwargs.values()]))


@dataclass(frozen=True, eq=False)
class MaskedConvolution:
    """A dense convolution of constant maps under a channel mask, as a weighted sum of what each channel adds."""

    mask: Mask
    maps: Tensor
    weight: Tensor
    bias: Tensor | None

    def draw(self, passes: range) -> Tensor:
        shares = (
            self.maps.flatten(2).transpose(0, 1).contiguous() @ self.weight.flatten(2).permute(1, 2, 0).contiguous()
        )
        mixed = self.mask.draw(passes).flatten(2).transpose(0, 1) @ shares.transpose(0, 1)
        return (mixed if self.bias is None else mixed.add_(self.bias)).transpose(0, 1).contiguous()[..., None, None]


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.replayable = True
        self._sources = WeakIdKeyDictionary()  # tensor -> the step or mask that gave it
        self._constants: set[int] = set()  # the memory that the steps read

    def follow(self, tensor: Tensor, source: Step | Mask) -> None:
        """Record whatever is computed from this tensor."""
        self._sources[tensor] = source

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Carry out an operation, and record it if it reads a tensor that is followed."""
        result = op(*args, **kwargs)
        tensors = [value for value in _flat([*args, *kwargs.values()]) if isinstance(value, Tensor)]
        constants = [tensor for tensor in tensors if tensor not in self._sources]
        varies = len(constants) < len(tensors)
        if writes(op) and any(
            tensor not in self._sources and (varies or _memory(tensor) in self._constants)
            for tensor in _flat([kwargs.get("out", args[0])])
        ):
            self.replayable = False
        if varies:
            self._constants.update(map(_memory, constants))
            named = {name: self.source(value) for name, value in kwargs.items()}
            self._record(Step(op, self.source(args), named), result)
        return result

    def scale_in_place(self, values: Tensor, keep: Tensor) -> Tensor:
        """In-place dropout, which is recorded as if it made a new tensor: a constant must stay as it was."""
        if values in self._sources:
            return self.run(aten.mul_.Tensor, (values, keep), {})
        dropped = self.run(aten.mul.Tensor, (values.clone(), keep), {})
        self.run(aten.copy_.default, (values, values.mul(keep)), {})
        self.follow(values, self._sources[dropped])
        return values

    def _record(self, step: Step, result: Any) -> None:
        if isinstance(result, Tensor) and step.op not in _LEAKS:
            step.size = result.numel()
            self.follow(result, self._add(step))
        elif isinstance(result, list | tuple) and step.op not in _LEAKS:
            self.steps.append(step)
            for index, part in enumerate(result):
                self._record(Step(item, (step, index)), part)
        elif result is not None:
            self.replayable = False  # Python has seen a value that varies, and may branch on it

    def _add(self, step: Step) -> Step:
        """Append the step, or a cheaper equal of it where it reads channels that were just dropped."""
        match step.args:
            case (Step(op=op, args=(maps, Mask(shape=(_, _, 1, 1)) as mask)), *rest) if op is aten.mul.Tensor:
                if step.op in _POOLS:  # pool first: there is less to mask, and it may join the prefix
                    pooled = Step(step.op, (maps, *rest), step.kwargs, step.size)
                    smaller = self._add(pooled) if isinstance(maps, Step) else step.op(maps, *rest, **step.kwargs)
                    step = Step(op, (smaller, mask), size=step.size)
                elif step.op is dense_convolution and _is_constant(maps, *rest) and maps[0, 0].numel() >= 4:
                    step = Step(MaskedConvolution(mask, maps, *rest).draw, (), size=step.size)
        self.steps.append(step)
        return step

    def source(self, value: Any) -> Any:
        """The value, with each tensor that is followed replaced by what gave it."""
        return nested(lambda leaf: self._sources.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf, value)


def item(parts: Any, index: int) -> Any:
    return parts[index]


def _is_constant(*values: Any) -> bool:
    return not any(isinstance(value, Step) for value in values)


def writes(op: Operator) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def nested(change: Callable[[Any], Any], value: Any) -> Any:
    # Operators take only lists and tuples, for which this is many times quicker than tree_map.
    return type(value)(nested(change, part) for part in value) if type(value) in (list, tuple) else change(value)
