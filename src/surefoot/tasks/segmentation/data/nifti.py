"""NIfTI files. In memory a volume is (z, y, x): the file's own order, which is also nnU-Net's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, import_extra
from surefoot.core.foreign_errors import summarise
from surefoot.data.limits import MAX_VOXELS

_ROUNDING = 0.01  # the relative error allowed in a voxel's position, since its sides may have only two digits


def is_nifti(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def read_voxels(path: Path) -> NDArray[Any]:
    """Read a file as (channels, z, y, x), scaled as its header says."""
    with _opened(path) as file:
        return np.asarray(file.dataobj).T.reshape(-1, *_size(file))


def read_classes(path: Path) -> NDArray[Any]:
    """Read a mask, and round it if it was saved as scaled integers, which miss whole numbers by half a step."""
    voxels = read_voxels(path)
    with _opened(path) as file:
        step = abs(file.dataobj.slope)
    return np.where(abs(voxels - voxels.round()) < 0.51 * step, voxels.round(), voxels) if step < 0.5 else voxels


def read_volume(paths: Sequence[Path]) -> Tensor:
    """Read the channels of all these files as one (channels, z, y, x) tensor of floats, in their own intensities."""
    for other in paths[1:]:
        check_same_grid(paths[0], other)
    volume = torch.from_numpy(np.concatenate([read_voxels(path) for path in paths], dtype=np.float32))
    if not volume.isfinite().all():
        raise InputError(f"{paths[0]} has voxels that are NaN or infinite. Replace them, as the training did.")
    return volume


@dataclass(frozen=True)
class Grid:
    """A volume's size and its position in space."""

    size: tuple[int, ...]  # (x, y, z)
    affines: list[NDArray[Any]]  # those of the sform and the qform that the header states

    @classmethod
    def of(cls, path: Path) -> Self:
        with _opened(path) as file:
            forms = [form for form, code in (file.get_sform(coded=True), file.get_qform(coded=True)) if code]
            return cls(_size(file)[::-1], [form for form in forms if np.isfinite(form).all()])

    def __str__(self) -> str:
        words = ["×".join(map(str, self.size))]
        for affine in self.affines[:1]:
            sides, start = ([f"{value:.4g}" for value in each] for each in (_sides(affine), affine[:3, 3]))
            words.append(f"({directions(affine)}, in voxels of {'×'.join(sides)} from {', '.join(start)})")
        return " ".join(words)


def directions(affine: NDArray[Any]) -> str:
    """Return the axes' orientation as letters, such as "RAS"."""
    return "".join(map(str, import_extra("nibabel", "nifti").aff2axcodes(affine)))


def check_same_grid(image: Path, other: Path) -> None:
    """Refuse two volumes that do not lie on the same grid.

    The other may match the image's sform or its qform, since a program that draws masks may have kept either.
    """
    own, theirs = Grid.of(image), Grid.of(other)
    corners = np.array(list(product(*((0, side - 1) for side in own.size), [1]))).T

    def agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
        if any(np.array_equal(abs(each), np.eye(4)) for each in (first, second)):  # it was saved without a position
            return directions(first) == directions(second)
        rounding = _ROUNDING * np.linalg.norm(first[:3, :3] @ corners[:3], axis=0)
        return bool((abs((first - second) @ corners) <= _sides(first).max() + rounding).all())

    agreements = [agree(first, second) for first in own.affines for second in theirs.affines[:1]]
    if own.size != theirs.size or (agreements and not any(agreements)):
        raise InputError(
            f"{image} is {own}, but {other} is {theirs}. Save both on the same grid: resample one, or if they match "
            "voxel for voxel, give both the same affine."
        )


def write_like(path: Path, voxels: NDArray[Any], source: Path) -> None:
    """Write (z, y, x) voxels, placed in space exactly as the source is."""
    with _opened(source) as file:
        written = type(file)(voxels.T.reshape(file.shape[:3]), file.affine, file.header, dtype=voxels.dtype)
    written.header["cal_min"] = written.header["cal_max"] = written.header["intent_code"] = 0
    written.to_filename(path)


def _sides(affine: NDArray[Any]) -> NDArray[Any]:
    return np.linalg.norm(affine[:3, :3], axis=0)


def _size(file: Any) -> tuple[int, ...]:
    return (*file.shape, 1, 1)[2::-1]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    nibabel = import_extra("nibabel", "nifti")
    try:
        file = nibabel.load(path, mmap=False)
        if np.prod(file.shape, dtype=float) > MAX_VOXELS:
            raise ValueError(f"it should hold at most {MAX_VOXELS:,} numbers")
        if file.get_data_dtype().kind not in "iuf":
            raise ValueError("its voxels are RGB or complex, and should be real, with channels as a fourth axis")
        yield file
    except Exception as error:  # gzip, the header and the data each fail in their own ways
        raise InputError(f"{path} cannot be read as NIfTI ({summarise(error)}). Replace or remove it.") from error
