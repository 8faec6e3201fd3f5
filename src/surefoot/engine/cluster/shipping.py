"""Pickling jobs for other processes, so that what jobs share (images, weights) travels only once."""

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.predictors.network import NetworkPredictor

_WHOLE = (ImageSet, nn.Module, Tensor)  # each of these travels as one parcel, with all that it holds
_LARGE_BYTES = 1 << 20


class Parcel:
    """A pickle that refers to other parcels by name. Each process loads it once and keeps the value."""

    def __init__(self, content: bytes) -> None:
        self.content, self._opened = content, list[Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.content,)

    def open(self, find: Callable[[str], Any]) -> Any:
        if not self._opened:
            self._opened.append(_Unpacker(self.content, find).load())
        return self._opened[0]


def pack(value: Any, context: RunContext, send: Callable[[Any], str]) -> bytes:
    """Pickle a value. Each part that jobs share is passed to `send`, and stored only by the name that it returns."""
    with io.BytesIO() as file:
        _Packer(file, value, context, send).dump(value)
        return file.getvalue()


def own_parts(context: RunContext) -> dict[str, Any]:
    """Return the objects that are never sent, by name. A worker puts its own in the place of the client's."""
    return {"context": context, "device": context.device, "spool": context.spool}


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, root: Any, context: RunContext, send: Callable[[Any], str]) -> None:
        super().__init__(file)
        self._root, self._send = root, send
        self._own = {id(part): name for name, part in own_parts(context).items()}

    def persistent_id(self, value: Any) -> str | None:
        if value is self._root or isinstance(self._root, _WHOLE):
            return None
        if isinstance(value, Tensor):
            return self._send(value) if value.nbytes >= _LARGE_BYTES else None
        return self._send(value) if isinstance(value, (*_WHOLE, Loader, NetworkPredictor)) else self._own.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            return _same, (value.cpu(),)
        if isinstance(value, torch.jit.ScriptModule):
            return _script, (value.save_to_buffer(),)
        if isinstance(value, Model):  # a job brings the one network that it needs
            value = replace(value, trained=(), fresh=None)
        if isinstance(value, Model | Loader | NetworkPredictor):  # without their cached properties
            return type(value), tuple(_field_values(value))
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, find: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._find = find

    def persistent_load(self, name: str) -> Any:
        return self._find(name)


def _field_values(value: Any) -> Iterable[Any]:
    return (getattr(value, field.name) for field in fields(value))


def _script(saved: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(saved))


def _same(value: Any) -> Any:
    return value
