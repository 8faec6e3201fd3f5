"""Read whatever `torch.save` wrote, in any of its formats and pickle protocols, running none of the code in it.

torch's own safe reader knows only protocol 2, and stops at the first object that is no tensor. Here, the pickle's
names are never imported. A few stand for functions that build tensors and containers, and all others for inert objects.
"""

import pickle
import tarfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from surefoot.core.process import ignoring_warnings

TORCH_SUFFIXES = (".pt", ".pth", ".safetensors")


def read_torch_file(path: Path) -> Any:
    """Return a file's tensors, numbers, text, `PickledArray`s and `PickledObject`s, in their containers.

    A damaged file may raise any exception.
    """
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    _check_container(path)
    reader = SimpleNamespace(
        __name__=__name__, Unpickler=_DataOnly, load=lambda file, **options: _DataOnly(file, **options).load()
    )
    with ignoring_warnings():
        return torch.load(path, "cpu", pickle_module=reader, weights_only=False, encoding="latin1")


def _check_container(path: Path) -> None:
    """Refuse the files that torch.load would read without our unpickler.

    They are recognised by torch's own functions, so that this check and torch.load cannot disagree.
    """
    serialization = torch.serialization
    with path.open("rb") as file:
        if serialization._is_zipfile(file):
            with serialization._open_zipfile_reader(file) as archive:
                if serialization._is_torchscript_zip(archive):
                    raise ValueError("it is a TorchScript program")
        elif tarfile.is_tarfile(file):  # the oldest format, which torch unpacks to disk
            with tarfile.open(fileobj=file) as members:
                if not all(member.isfile() for member in members):
                    raise ValueError("it holds links or devices")


class PickledObject:
    """A stand-in for any class, function or object. It keeps its saved state, and ignores all else."""

    name = ""  # of what it stands for, with its module
    state: Any = None  # for most objects, a dict of their attributes
    dump_patches = False  # torch asks this of a module's class in the older format

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __setitem__ = __call__ = append = extend = add = _ignore


class _PlainDict:
    """A stand-in for a subclass of dict, in which a state dict may be kept."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class PickledArray:
    """A stand-in for a NumPy array or dtype. It only keeps the parts, since NumPy's unpickling trusts its input."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> NDArray[Any]:
        """Build the array, which must hold numbers or text."""
        if self.state:
            _, shape, kind, is_fortran, content = self.state
        else:  # as protocol 5 has it
            content, kind, shape, order = self.arguments[:4]
            is_fortran = order == "F"
        if isinstance(content, list):
            return np.array([str(each) for each in content])
        dtype = np.dtype(str(kind.arguments[0])).newbyteorder(">" if kind.state[1] == ">" else "=")
        return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: object) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


def _typed_tensor(storage: Any, offset: int, size: Any, stride: Any, _: Any, __: Any, dtype: Any, *___: Any) -> Any:
    return torch._utils._rebuild_tensor_v3(storage, offset, size, stride, False, OrderedDict(), dtype)


def _first(data: Any, *_: object) -> Any:
    return data


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *_: torch.from_numpy(data.array().copy()),
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch.nn.parameter.Parameter": _first,
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return a stand-in for a pickled name. Each is made anew, since a pickle can also set attributes on it."""
        if builder := _BUILDERS.get(f"{module}.{name}"):
            return lambda *arguments: builder(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name == "UntypedStorage":  # torch itself supplies the typed kinds
            return torch.serialization.StorageType("ByteStorage")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "dtype"):
            return type("Array", (PickledArray,), {})
        base = _PlainDict if name.lower().endswith("dict") else PickledObject
        return type("Inert", (base,), {"name": f"{module}.{name}"})
