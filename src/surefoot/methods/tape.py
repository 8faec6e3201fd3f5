"""A record of the operations that depend on dropout, made during one pass and replayed for the others.

All else is computed while recording and enters the record as a constant, so the deterministic prefix runs once.
A tape serves only the images it was recorded on, so their sizes and any branching in the prefix need no care.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.core.pipeline import Raw
from surefoot.methods.kernels import Operator, dense_convolution, max_pool
from surefoot.methods.masks import Mask

aten = torch.ops.aten

# The first two are how tolist() and numpy() begin; the others give a shape that depends on the values.
_LEAKS = {aten.resolve_conj.default, aten.nonzero.default, aten.masked_select.default, aten.where.default}
_POOLS = {max_pool, aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default}


@dataclass(eq=False)
class Step:
    """One operation. Its arguments are earlier steps, masks and constants."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # of its result

    @property
    def inputs(self) -> list[Any]:
        return list(_flat([*self.args, *self.kwargs.values()]))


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
        if _writes(op) and any(
            tensor not in self._sources and (varies or _memory(tensor) in self._constants)
            for tensor in _flat([kwargs.get("out", args[0])])
        ):
            self.replayable = False
        if varies:
            self._constants.update(map(_memory, constants))
            named = {name: self._source(value) for name, value in kwargs.items()}
            self._record(Step(op, self._source(args), named), result)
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
                self._record(Step(_item, (step, index)), part)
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
                    step = Step(_mix_channels, (mask, _channel_shares(maps, rest[0]), rest[1]), size=step.size)
        self.steps.append(step)
        return step

    def _source(self, value: Any) -> Any:
        return _nested(lambda leaf: self._sources.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf, value)

    def replay(self, output: Raw) -> "Replay":
        """What gives this output again, under other masks."""
        return Replay(self.steps, tree_map(self._source, output))


class Replay:
    """Runs a tape for several passes at once."""

    def __init__(self, steps: list[Step], output: Raw) -> None:
        self._output = output
        self._plan: list[tuple[Step, set[Step]]] = []  # each step that is needed, and the results it is last to read
        needed = {leaf for leaf in tree_leaves(output) if isinstance(leaf, Step)}
        for step in reversed(steps):
            if step in needed or _writes(step.op):
                last_read = {value for value in step.inputs if isinstance(value, Step)} - needed
                self._plan.insert(0, (step, last_read))
                needed |= last_read
        self._masks = list({value: 0 for step, _ in self._plan for value in step.inputs if isinstance(value, Mask)})
        mask_values = sum(math.prod(mask.shape) for mask in self._masks)
        self.size = max([1, mask_values // 4, *(step.size for step, _ in self._plan)])  # values in use, for each pass

    def __call__(self, passes: range) -> Raw:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over a few operators
            return torch.vmap(self._one_pass)(torch.empty(len(passes)), *(mask.draw(passes) for mask in self._masks))

    def _one_pass(self, _: Tensor, *masks: Tensor) -> Raw:
        values: dict[Step | Mask, Any] = dict(zip(self._masks, masks, strict=True))

        def value(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Step | Mask) else leaf

        for step, last_read in self._plan:
            named = {name: _nested(value, argument) for name, argument in step.kwargs.items()}
            values[step] = step.op(*_nested(value, step.args), **named)
            for finished in last_read:
                del values[finished]
        return tree_map(value, self._output)


def _channel_shares(maps: Tensor, weight: Tensor) -> Tensor:
    """(N, in, out): what each input channel adds to a dense convolution. Every pass is a weighted sum of these."""
    return torch.einsum("nck,ock->nco", maps.flatten(2).contiguous(), weight.flatten(2).contiguous())


def _mix_channels(mask: Tensor, shares: Tensor, bias: Tensor | None) -> Tensor:
    mixed = torch.einsum("nc,nco->no", mask.flatten(1), shares)
    return (mixed if bias is None else mixed.add_(bias))[..., None, None]


def _item(parts: Any, index: int) -> Any:
    return parts[index]


def _is_constant(*values: Any) -> bool:
    return not any(isinstance(value, Step) for value in values)


def _writes(op: Operator) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _nested(change: Callable[[Any], Any], value: Any) -> Any:
    # Operators take only lists and tuples, for which this is many times quicker than tree_map.
    return type(value)(_nested(change, item) for item in value) if type(value) in (list, tuple) else change(value)
