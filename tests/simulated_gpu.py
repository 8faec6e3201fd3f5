"""A stand-in for a GPU: tensors that claim to be on the `meta` device, and compute on the CPU.

It enforces CUDA's rules on mixing devices, and records each place where the host would have waited for the GPU.
It says nothing of CUDA's own kernels.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from traceback import walk_stack
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import surefoot

DEVICE = torch.device("meta")
waits = Counter()  # by "file:function operator"

_PACKAGE = str(Path(surefoot.__file__).parent)
_COPIES = {"to", "_to_copy", "copy_", "type_as"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SHAPED_BY_VALUES = {
    "nonzero",
    "nonzero_numpy",
    "argwhere",
    "masked_select",
    "bincount",
    "nms",
    "unique_dim",
    "_unique2",
}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __reduce_ex__(self, protocol):
        _wait("pickle")
        return OnDevice, (self.held,)

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.cpu().numpy(force=True)
        raise TypeError("can't convert a device's tensor to numpy")

    def untyped_storage(self):
        return self.held.untyped_storage()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.held = other.held


def _wait(name):
    ours = [frame.f_code for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_filename.startswith(_PACKAGE)]
    if ours and not any(code.co_name in ("to_device", "queued") for code in ours):  # which queue their copies
        waits[f"{Path(ours[0].co_filename).relative_to(_PACKAGE).as_posix()}:{ours[0].co_name} {name}"] += 1


def _run(op, args, kwargs):
    leaves, name = tree_leaves((args, kwargs)), op.__name__.partition(".")[0]
    ours = [leaf for leaf in leaves if isinstance(leaf, OnDevice)]
    asked = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), None)
    if name in ("type_as", "to") and len(args) > 1 and isinstance(args[1], Tensor):
        asked = args[1].device
    if not ours and asked != DEVICE:
        return op(*args, **kwargs)
    hosts = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, OnDevice)]
    crosses = name in _COPIES and (any(each.dim() for each in hosts) or asked not in (None, args[0].device))
    if crosses:
        _wait("copy")
    elif name in _INDEXING:
        _check_indexing(args)
    elif name not in _COPIES and not (asked and not ours) and not name.startswith("_has_"):
        written = op._schema.is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], OnDevice)
        if written or any(each.dim() for each in hosts):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")

    def plain(leaf):
        return leaf.held if isinstance(leaf, OnDevice) else torch.device("cpu") if leaf is asked is not None else leaf

    result = op(*tree_map(plain, args), **tree_map(plain, kwargs))
    is_read = name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
    if is_read or name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1):
        _wait(name)
    if name == "copy_":
        return args[0]
    if crosses:
        result = result.clone()
    if asked not in (None, DEVICE):
        return result
    same = {id(each.held): each for each in ours} if op._schema.is_mutable or name in ("to", "contiguous") else {}

    def wrapped(leaf):
        if not isinstance(leaf, Tensor) or id(leaf) in same:
            return same.get(id(leaf), leaf)
        with torch.inference_mode(ours[0].is_inference() if op.is_view and ours else torch.is_inference_mode_enabled()):
            return OnDevice(leaf)

    return tree_map(wrapped, result)


def _check_indexing(args):
    indices = [index for index in args[1] if index is not None]
    if not isinstance(args[0], OnDevice) or any(not isinstance(each, OnDevice) and each.dim() for each in args[2:3]):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
        _wait("index")


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """On the meta device, torch would drop the values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.new_tensor and isinstance(args[0], OnDevice):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], OnDevice):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            values = [each if isinstance(each, Tensor) else args[0].new_full((), each) for each in args[2:]]
            return function(args[0], index, *values)
        return function(*args, **kwargs)


@contextmanager
def simulated_gpu():
    """Yields the device's name."""
    waits.clear()
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.accelerator.synchronize", lambda device: _wait("synchronize")))
        stack.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))
        stack.enter_context(_Literals())
        stack.enter_context(_Operators())
        yield "meta"
