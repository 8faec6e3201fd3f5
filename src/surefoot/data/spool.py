"""A scratch file for results that are slow to make, needed again soon, and too many to keep in memory."""

import io
import mmap
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import IO, Any

import torch
from torch import Tensor

from surefoot.core.devices import memory_of
from surefoot.core.fast_paths import is_on
from surefoot.core.images import Column, Lazy

_MOST_BYTES, _DEVICE_SHARE = 8 << 30, 1 / 16
_RAW_BYTES = 1 << 18  # a tensor this large is written apart from its pickle
_MAPPED_BYTES = 1 << 22  # one this large is read back as a memory map. Each map holds a file open, so they must be few.


class Spool:
    """Stores values by key until its disk budget is spent. Callers compute again whatever it did not store.

    The file has no name and dies with the process, so only this process's own pickles are ever read from it.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._budget = min(_MOST_BYTES, shutil.disk_usage(folder or tempfile.gettempdir()).free // 4)
        self._offsets: dict[Hashable, int] = {}
        self._held = _Held()
        self._end = 0
        self._lock = Lock()

    def put(self, key: Hashable, value: Any) -> None:
        """Store the value, if there is room and the key is new."""
        with self._lock:
            if self._end >= self._budget or key in self._offsets:
                return
            try:
                self._file.seek(self._end)
                _Writer(pickled := io.BytesIO(), self._file, self._held).dump(value)
                start = self._file.tell()
                self._file.write(pickled.getbuffer())
                self._file.flush()
                self._offsets[key], self._end = start, self._file.tell()
            except OSError:  # the disk is full, so give the space back for the run's results
                self._offsets, self._budget = {}, 0
                with suppress(OSError):
                    self._file.close()

    def keeping(self, column: Column) -> Column:
        """Return the column, with its items stored here after their first reading if they are slow to read."""
        if not (isinstance(column, Lazy) and column.slow):
            return column

        def read(key: Hashable) -> Any:
            if (value := self.get(key)) is None:
                self.put(key, value := column.read(key))
            return value

        return Lazy(read, column.keys, map_shape=column.map_shape)

    def get(self, key: Hashable) -> Any:
        """Return the stored value, or None if there is none."""
        with self._lock:
            if key not in self._offsets:
                return None
            self._file.seek(self._offsets[key])
            return _Reader(self._file, self._held).load()


class _Held(list[Tensor]):
    """Tensors that stay on their accelerator, since copying them to the CPU would mean waiting for it."""

    size = 0


class _Writer(pickle.Pickler):
    """Stores tensors as raw bytes, since torch pickles them slowly, or leaves them on their accelerator."""

    def __init__(self, pickled: IO[bytes], file: IO[bytes], held: _Held) -> None:
        super().__init__(pickled, pickle.HIGHEST_PROTOCOL)
        self._file, self._held = file, held

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.is_cpu:
            return self._written(value) if value.numel() and is_on("mapped-tensors") else None
        if self._held.size + value.nbytes > _DEVICE_SHARE * memory_of(value.device):
            return None
        self._held.append(value.clone())  # a view would keep its whole base tensor alive
        self._held.size += value.nbytes
        return len(self._held) - 1

    def _written(self, value: Tensor) -> tuple[Any, ...]:
        """Write the tensor in its memory layout, which decides how later sums round. Return what `_Reader` needs."""
        order = sorted(range(value.dim()), key=value.stride, reverse=True)
        stored = value.detach().permute(order).contiguous()
        data = stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy().data
        if stored.nbytes < _RAW_BYTES:
            return bytearray(data), stored.dtype, stored.shape, order
        offset = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, io.SEEK_CUR)
        self._file.write(data)
        return offset, stored.dtype, stored.shape, order


class _Reader(pickle.Unpickler):
    """Reads what `_Writer` wrote."""

    def __init__(self, file: IO[bytes], held: _Held) -> None:
        super().__init__(file)
        self._number, self._held = file.fileno(), held

    def persistent_load(self, place: Any) -> Tensor:
        if isinstance(place, int):
            return self._held[place]
        data, dtype, shape, order = place
        if isinstance(data, int):  # an offset in the file
            data = mmap.mmap(self._number, shape.numel() * dtype.itemsize, access=mmap.ACCESS_COPY, offset=data)
        stored = torch.frombuffer(data, dtype=dtype).view(shape)
        return (stored if stored.nbytes >= _MAPPED_BYTES else stored.clone()).movedim(list(range(len(order))), order)
