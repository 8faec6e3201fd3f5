"""Recording the operations that depend on dropout during one pass, so that `Replay` can repeat them for the others.

Everything else is computed while recording and enters the record as a constant, so the layers before the first dropout
run only once. A tape serves only the images that it was recorded on, so those layers may branch freely.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.predictors.sampling.dropout_mode import DropoutMode, Operator
from surefoot.predictors.sampling.masks import DropoutMask

aten = torch.ops.aten

# These show a tensor's values to Python. `tolist` and `numpy` begin with the first; the others' shapes depend on them.
_READS_VALUES = {aten.resolve_conj.default, aten.nonzero.default, aten.masked_select.default, aten.where.default}


@dataclass(eq=False)
class Step:
    """One operation on earlier steps, masks and constants."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # the number of values in its result

    @property
    def inputs(self) -> list[Any]:
        return list(_flat([*self.args, *self.kwargs.values()]))


class Tape(DropoutMode):
    """Runs one pass as `DropoutMode` does, and records each operation whose result would differ in another pass."""

    def __init__(self, seeds: Tensor | None, index: int, passes: int) -> None:
        super().__init__(seeds, index, passes)
        self.steps: list[Step] = []
        self.obstacle = ""  # why the record cannot be replayed, if it cannot
        self._sources = WeakIdKeyDictionary()  # for each tensor that varies, the step or mask that gave it
        self._constants: set[int] = set()  # the addresses of the constants that the steps read

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and record it if it reads a tensor that varies between passes."""
        result = op(*args, **kwargs)
        tensors = [value for value in _flat([*args, *kwargs.values()]) if isinstance(value, Tensor)]
        constants = [tensor for tensor in tensors if tensor not in self._sources]
        varies = len(constants) < len(tensors)
        if is_in_place(op) and any(
            tensor not in self._sources and (varies or _address(tensor) in self._constants)
            for tensor in _flat([kwargs.get("out", args[0])])
        ):
            self.obstacle = f"after dropout, {op} writes into a tensor that all passes would share"
        if varies:
            self._constants.update(map(_address, constants))
            if op is aten.view.default:  # in a replay the values may be laid out differently
                op = aten.reshape.default
            named = {name: self.source(value) for name, value in kwargs.items()}
            self._record(Step(op, self.source(args), named), result)
        return result

    def apply(self, values: Tensor, keep: Tensor, mask: DropoutMask, in_place: bool) -> Tensor:
        self._sources[keep] = mask
        if not in_place or values in self._sources:
            return self.run(aten.mul_.Tensor if in_place else aten.mul.Tensor, (values, keep), {})
        # The replay needs the constant as it was, so in-place dropout is recorded as a product with a copy of it.
        dropped = self.run(aten.mul.Tensor, (values.clone(), keep), {})
        self.run(aten.copy_.default, (values, values.mul(keep)), {})
        self._sources[values] = self._sources[dropped]
        return values

    def source(self, value: Any) -> Any:
        """Return the value with each tensor that varies replaced by the step or mask that gave it."""
        return map_nested(lambda leaf: self._sources.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf, value)

    def _record(self, step: Step, result: Any) -> None:
        if isinstance(result, Tensor) and step.op not in _READS_VALUES:
            step.size = result.numel()
            self.steps.append(step)
            self._sources[result] = step
        elif isinstance(result, list | tuple) and step.op not in _READS_VALUES:
            self.steps.append(step)
            for index, part in enumerate(result):
                self._record(Step(item, (step, index)), part)
        elif result is not None:
            self.obstacle = f"after dropout, {step.op} shows values to Python, which may branch on them"


def item(parts: Any, index: int) -> Any:
    """Pick one result of an operator that returns several."""
    return parts[index]


def is_in_place(op: Operator) -> bool:
    """Return whether the operator writes into one of its arguments."""
    return hasattr(op, "_schema") and op._schema.is_mutable


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map`, but many times faster. It knows only lists and tuples, which are all that operators take."""
    return type(value)(map_nested(change, part) for part in value) if type(value) in (list, tuple) else change(value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)
