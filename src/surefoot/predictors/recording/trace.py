"""Recording the calls that a function makes to torch, so that they can be repeated on images of the same shape."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

Tensors = dict[str, Tensor]

# These tell Python about a tensor's shape and type, and nothing about its values. `__get__` reads any attribute.
_READS_METADATA = {
    "__get__",
    "__len__",
    "dim",
    "element_size",
    "is_complex",
    "is_contiguous",
    "is_floating_point",
    "ndimension",
    "numel",
    "size",
    "stride",
}


class _Call(NamedTuple):
    """A call whose arguments and result are positions in the trace's list of values."""

    function: Callable[..., Any]
    args: tuple[int, ...]
    kwargs: tuple[tuple[str, int], ...]
    result: int


class Trace:
    """The calls to torch that a function made for one batch. Calling the trace makes them again for another.

    Args:
        function: Maps images to tensors by name. It is called once.
        images: The batch that it is called with.

    Attributes:
        output: What the function returned.
        obstacle: Why the calls may differ for other images, or "" if nothing was seen that would make them.
    """

    def __init__(self, function: Callable[[Tensor], Tensors], images: Tensor) -> None:
        with _Recorder(images) as recorder:
            self.output = function(images)
        self._results = {name: recorder.place_of(tensor) for name, tensor in self.output.items()}
        self._constants, self._calls, self.obstacle = recorder.values, recorder.calls, recorder.obstacle
        self._steps = list(zip(self._calls, self._last_uses(), strict=True))

    def __call__(self, images: Tensor) -> Tensors:
        values = self._constants.copy()
        values[0], value_at = images, values.__getitem__
        for (function, args, kwargs, result), spent in self._steps:
            if kwargs:
                values[result] = function(*map(value_at, args), **{name: values[at] for name, at in kwargs})
            else:
                values[result] = function(*map(value_at, args))
            for at in spent:
                values[at] = None
        return {name: values[at] for name, at in self._results.items()}

    @property
    def constant_tensors(self) -> list[Tensor]:
        """The distinct tensors that the calls read and do not make, such as weights."""
        return list({id(each): each for each in self._constants if isinstance(each, Tensor)}.values())

    @property
    def names(self) -> set[str]:
        """The names of the functions that it calls, and of the tensors' attributes that it reads or sets."""
        functions = (call.function for call in self._calls)
        owners = (each.__self__ if each.__name__ in ("__get__", "__set__") else each for each in functions)
        return {getattr(each, "__name__", "") for each in owners}

    def is_same_as(self, other: "Trace") -> bool:
        """Return whether both made the same calls, with equal constants and the very same constant tensors."""
        if (self._calls, self._results) != (other._calls, other._results):
            return False
        pairs = zip(self._constants, other._constants, strict=True)
        return all(ours is theirs or (not isinstance(ours, Tensor) and ours == theirs) for ours, theirs in pairs)

    def _last_uses(self) -> list[list[int]]:
        """List, for each call, the results that no later call needs. They are freed at once."""
        last: dict[int, int] = {}
        for step, call in enumerate(self._calls):
            used = (*call.args, *(at for _, at in call.kwargs))
            last |= {at: step for at in used if at in last} | {call.result: step}
        spent: list[list[int]] = [[] for _ in self._calls]
        for at in last.keys() - self._results.values():
            spent[last[at]].append(at)
        return spent


class _Recorder(TorchFunctionMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.values: list[Any] = [None]  # the constants, with None in the places of the images and of each result
        self.calls: list[_Call] = []
        self.obstacle = ""
        self._places = WeakIdKeyDictionary({images: 0})

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if _holds_tensor(result) or (result is None and name != "__get__"):
            self._note_result(result, self._add_call(function, args, kwargs or {}))
        elif name not in _READS_METADATA and not (isinstance(result, tuple) and not result):
            self.obstacle = f"{name} shows a tensor's values to Python, which may branch on them"
        return result

    def place_of(self, value: Any) -> int:
        """Return where a value is among the trace's values. One that no recorded call gave is added as a constant."""
        if isinstance(value, Tensor):
            if value in self._places:
                return self._places[value]
        elif isinstance(value, slice) and _holds_tensor(bounds := (value.start, value.stop, value.step)):
            return self._add_call(slice, bounds, {})
        elif _holds_tensor(value):
            return self._add_call(_list_of if isinstance(value, list) else _tuple_of, value, {})
        self.values.append(value.copy() if isinstance(value, list) else value)
        return len(self.values) - 1

    def _add_call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        places = tuple(map(self.place_of, args)), tuple((name, self.place_of(each)) for name, each in kwargs.items())
        return self._append(function, *places)

    def _append(self, function: Callable[..., Any], args: tuple[int, ...], kwargs: tuple[Any, ...] = ()) -> int:
        self.calls.append(_Call(function, args, kwargs, len(self.values)))
        self.values.append(None)
        return len(self.values) - 1

    def _note_result(self, result: Any, place: int) -> None:
        if isinstance(result, Tensor):
            self._places[result] = place
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._note_result(part, self._append(getitem, (place, self.place_of(index))))
        elif result is not None:
            self.obstacle = f"a call returns {type(result).__name__} beside its tensors"


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return any(map(_holds_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def _list_of(*parts: Any) -> list[Any]:
    return list(parts)


def _tuple_of(*parts: Any) -> tuple[Any, ...]:
    return parts
