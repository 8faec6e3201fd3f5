"""NIfTI files. In memory a volume is (z, y, x): the file's own order, which is also nnU-Net's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, import_extra, some
from surefoot.core.user_code import summarise
from surefoot.data.limits import MAX_VOXELS


def is_nifti(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def read_voxels(path: Path) -> NDArray[Any]:
    """(channels, z, y, x), scaled as the header says."""
    with _opened(path) as file:
        return np.asarray(file.dataobj).T.reshape(-1, *_size(file))


def read_volume(paths: Sequence[Path]) -> Tensor:
    """The channels of all these files, as floats in their own intensities."""
    channels = [read_voxels(path) for path in paths]
    if len({each.shape[1:] for each in channels}) > 1:
        raise InputError(f"The channels {some(paths)} differ in size. Save them on the same grid.")
    volume = torch.from_numpy(np.concatenate(channels, dtype=np.float32))
    if not volume.isfinite().all():
        raise InputError(f"{paths[0]} has voxels that are NaN or infinite. Replace them, as the training did.")
    return volume


def geometry(path: Path) -> str:
    """The size, and the direction of each axis, from the header alone."""
    with _opened(path) as file:
        directions = import_extra("nibabel", "nifti").aff2axcodes(file.affine)
        return f"{'×'.join(map(str, reversed(_size(file))))} ({''.join(map(str, directions))})"


def write_like(path: Path, voxels: NDArray[Any], source: Path) -> None:
    """(z, y, x) voxels, placed in space exactly as the source is."""
    with _opened(source) as file:
        written = type(file)(voxels.T.reshape(file.shape[:3]), file.affine, file.header, dtype=voxels.dtype)
    written.header["cal_min"] = written.header["cal_max"] = written.header["intent_code"] = 0
    written.to_filename(path)


def _size(file: Any) -> tuple[int, ...]:
    return (*file.shape, 1, 1)[2::-1]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    nibabel = import_extra("nibabel", "nifti")
    try:
        file = nibabel.load(path, mmap=False)
        if np.prod(file.shape, dtype=float) > MAX_VOXELS or file.get_data_dtype().kind not in "iuf":
            raise ValueError(f"it should hold at most {MAX_VOXELS:,} real numbers")
        yield file
    except Exception as error:  # gzip, the header and the data each fail in their own ways
        raise InputError(f"{path} cannot be read as NIfTI ({summarise(error)}). Replace or remove it.") from error
