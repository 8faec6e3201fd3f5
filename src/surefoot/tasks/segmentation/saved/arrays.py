"""Finding and reading the files of a segmenter's saved outputs.

Each image has one file: an .npz with `logits` or `probabilities`, an .npy, or NIfTI. The class axis comes first.
"""

import math
import mmap
import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.arrays import as_logits, check_not_probabilities
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.odds import RULED_OUT, log_odds_of_pair
from surefoot.core.probabilities import ProbabilityCheck, in_unit_range
from surefoot.data.archives import opened_npz, read_array, read_header
from surefoot.data.files import VOLUME_SUFFIXES, listing
from surefoot.data.saved.logits import Kind
from surefoot.tasks.segmentation.data.names import stem
from surefoot.tasks.segmentation.data.volumes import is_volume, read_voxels
from surefoot.tasks.segmentation.regions import check_channels

_KINDS: dict[str, Kind] = {"logits": "logits", "logit": "logits"}
_KINDS |= dict.fromkeys(("probabilities", "probability", "probs", "softmax"), "probabilities")
_PART = 1 << 13  # values


class _Extent(NamedTuple):
    """Where and how an uncompressed array lies in its file, so that reading it need not parse any header again."""

    content: slice  # the bytes of its .npy, which may be an entry of an archive
    header: int  # the length of that .npy's header
    dtype: np.dtype[Any]
    fortran: bool
    crc: int | None = None


@dataclass(eq=False)
class SavedArray:
    """One image's file of outputs. It is inspected when it is found, and read when its logits are needed."""

    path: Path
    entry: str  # the array's name in an .npz; empty for a file that is one array
    kind: Kind
    shape: tuple[int, ...]
    checksum: str
    slow: bool  # it has to be decompressed, or turned into logits
    logits_by_name: bool = False  # only the array's name says that it holds logits
    extent: _Extent | None = None  # unless it is compressed or NIfTI
    checked: bool = False  # its checksum and its values have been verified
    regions: int = 0  # if not 0, it holds a sigmoid for each of so many overlapping regions

    @classmethod
    def found_in(cls, path: Path, kind: Kind | None) -> Self:
        found = cls._in_archive(path, kind) if path.suffix.lower() == ".npz" else cls._alone(path, kind)
        if not 2 <= len(found.shape) <= 5 or min(found.shape) < 1:
            raise InputError(
                f"{path} has the shape {list(found.shape)}. Give (classes, height, width) or (classes, z, y, x)."
            )
        return found

    @classmethod
    def _alone(cls, path: Path, kind: Kind | None) -> Self:
        """Inspect a file that is one array. It is taken to hold probabilities, unless `kind` says otherwise."""
        if is_volume(path):
            values, extent = _read_volume(path), None
        else:
            with as_input_error(f"{path} cannot be read as .npy"):
                mapped = np.lib.format.open_memmap(path, "r")
            values, extent = np.asarray(mapped), _Extent(slice(None), mapped.offset, mapped.dtype, np.isfortran(mapped))
        if values.dtype.kind not in "biuf" or (_are_whole(values) and values.any()):
            raise InputError(
                f"{path} holds only whole numbers, and a predicted mask has no confidence to judge. "
                "Save the probabilities or logits; nnU-Net needs --npz."
            )
        slow = not (extent and kind == "logits")
        return cls(path, "", kind or "probabilities", values.shape, digest(values), slow, extent=extent)

    @classmethod
    def _in_archive(cls, path: Path, kind: Kind | None) -> Self:
        """Inspect an .npz file, reading only the array's header."""
        with opened_npz(path) as archive:
            names = {name: name.removesuffix(".npy").lower() for name in archive.namelist()}
            known = sorted((name for name in names if names[name] in _KINDS), key=lambda name: _KINDS[names[name]])
            if not known and not (kind and len(names) == 1):
                raise InputError(
                    f"{path} holds {some(names.values()) or 'nothing'}. Name the array logits or probabilities, "
                    "or say with --kind what a single array is."
                )
            info = archive.getinfo(entry := (known or list(names))[0])
            with archive.open(info) as file:
                (shape, fortran, dtype), header = read_header(file), file.tell()
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > info.file_size:
                raise ValueError("it is shorter than its header says")
            assert archive.fp is not None
            archive.fp.seek(info.header_offset + 26)  # the lengths of the entry's name and extra field, which follow
            start = info.header_offset + 30 + sum(struct.unpack("<HH", archive.fp.read(4)))
        if dtype.kind not in "biuf":
            raise InputError(f"{path} holds {dtype} values. Give numbers.")
        taken = kind or _KINDS[names[entry]]
        content = slice(start, start + info.file_size)
        extent = None if info.compress_type else _Extent(content, header, dtype, fortran, info.CRC)
        slow, by_name = not (extent and taken == "logits"), not kind and taken == "logits"
        return cls(path, entry, taken, shape, digest(info.CRC, shape), slow, by_name, extent)

    def shaped(self, dimensions: int) -> tuple[int, ...]:
        """Return (channels, *spatial), without a batch axis of 1 or nnU-Net's depth of 1 for a flat image."""
        shape = list(self.shape)
        while len(shape) > dimensions + 1 and 1 in shape[:2]:
            shape.remove(1)
        if len(shape) not in (dimensions, dimensions + 1):
            raise InputError(f"{self.path} has the shape {list(self.shape)}, but its mask has {dimensions} axes.")
        found = (1, *shape)[-dimensions - 1 :]
        if self.regions:
            check_channels(found, self.regions, str(self.path))
        return found

    def logits(self, dimensions: int, axes: str = "zyx") -> Tensor:
        """Read the (classes, *spatial) logits, or regions' log-odds. `axes` is the order of a saved volume."""
        stored = self._stored()
        # NumPy converts half precision several times more slowly than torch.
        exact = np.float64 if stored.dtype.itemsize > 4 else np.float16 if stored.dtype == np.float16 else np.float32
        values = torch.from_numpy(np.require(stored, exact, ["W", "A"])).reshape(self.shaped(dimensions))
        if values.dtype == torch.float16:  # NumPy allocates, since it asks for huge pages
            values = torch.from_numpy(np.empty(values.shape, np.float32)).copy_(values)
        if dimensions == 3:
            values = values.permute(0, *(1 + axes.index(axis) for axis in "zyx"))
        if self.regions:  # they are read as one sigmoid, with a further spatial axis
            values = values[None]
        if self.kind == "probabilities" and stored.dtype.kind == "f":
            values = _unsaturated(values, np.finfo(stored.dtype))
        if self.checked and self.kind == "logits" and len(values) > 1:  # a run reads each file several times
            return values.float().contiguous()
        try:
            if self.logits_by_name and in_unit_range(values[:, :1]):  # real logits fail this cheap test already
                check_not_probabilities(values[None], ProbabilityCheck(), "Give --kind probabilities or --kind logits.")
            logits = as_logits(values[None].contiguous(), None, self.kind == "probabilities")
            self.checked = True
            return (log_odds_of_pair(logits).clamp_(RULED_OUT, -RULED_OUT) if self.regions else logits)[0]
        except InputError as error:
            raise InputError(f"{self.path}: {str(error).replace('pass logits=', 'give --kind logits')}") from None

    def _stored(self) -> NDArray[Any]:
        """Read the array as it was saved. An uncompressed one is memory-mapped rather than copied."""
        if (extent := self.extent) is None:
            return read_array(self.path, self.entry) if self.entry else _read_volume(self.path)
        with as_input_error(f"{self.path} cannot be read"), self.path.open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[extent.content]
            if not (self.checked or extent.crc is None or zlib.crc32(content) == extent.crc):
                raise InputError(
                    f"{self.path} cannot be read as .npz (its checksum is wrong). Save it again with numpy.savez."
                )
            values = np.frombuffer(content, extent.dtype, math.prod(self.shape), extent.header)
        return values.reshape(self.shape, order="F" if extent.fortran else "C")


def _are_whole(values: NDArray[Any]) -> bool:
    """Whether all the values are whole numbers. Logits and probabilities nearly always fail in their first part."""
    flat = values.ravel("K")
    parts = (flat[start : start + _PART] for start in range(0, len(flat), _PART))
    return all(np.array_equal(part, np.round(part * 1.0)) for part in parts)


def _read_volume(path: Path) -> NDArray[Any]:
    voxels = read_voxels(path)
    clipped = voxels.clip(0, 1)  # probabilities that were saved as scaled integers overshoot a little
    return clipped if np.allclose(voxels, clipped, atol=1e-5) else voxels


def _unsaturated(probs: Tensor, precision: "np.finfo[Any]") -> Tensor:
    """Replace each 0, and a sigmoid's 1, with the nearest value that this precision would have rounded to it."""
    if len(probs) == 1:
        probs = torch.cat([(1 - probs).masked_fill_(probs == 1, float(precision.epsneg) / 2), probs])
    return probs.masked_fill(probs == 0, float(precision.smallest_subnormal) / 2)


def folds_in(folder: Path) -> list[Path]:
    """Return the folder itself if it holds outputs. For an nnU-Net model, return each fold's validation folder."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give each member's outputs as a folder with an .npz for each image."
        )
    if arrays_in(folder):
        return [folder]
    places = ("fold_[0-9]*/validation", "fold_all/validation", "validation")
    folds: list[Path] = next(filter(None, (sorted(folder.glob(place)) for place in places)), [])
    if not folds or not all(map(arrays_in, folds)):
        raise InputError(
            f"{folder} holds no .npz, .npy or NIfTI files itself. Give the folder that does; nnU-Net needs --npz."
        )
    return folds


def arrays_in(folder: Path) -> dict[str, Path]:
    """List a folder's outputs by case. Only the first file type is taken, since nnU-Net keeps masks beside its .npz."""
    names = listing(folder)[1]
    kinds = ([name for name in names if name.lower().endswith(end)] for end in (".npz", ".npy", VOLUME_SUFFIXES))
    return {stem(name): folder / name for name in next(filter(None, kinds), list[str]())}


def files_by_case(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """List each case's file from each member. Members' folders hold the same cases, and folds' share none."""
    held = [(folder, arrays_in(folder)) for folder in folders]
    for (first, ours), (second, theirs) in combinations(held, 2):
        if ours.keys() & theirs.keys() and (odd := ours.keys() ^ theirs.keys()):
            raise InputError(
                f"{first} and {second} share some cases, but only one of them has {some(sorted(odd))}. "
                "An ensemble's members hold the same cases, and folds hold none in common."
            )
    files = defaultdict(list)
    for _, arrays in held:
        for case, path in arrays.items():
            files[case].append(path)
    if len(set(map(len, files.values()))) > 1:
        raise InputError(f"Some cases are in more of {some(folders)} than others. Give each fold as many members.")
    return dict(sorted(files.items()))
