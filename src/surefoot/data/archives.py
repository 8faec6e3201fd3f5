"""Opening an .npz file, which is a zip archive of arrays."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from surefoot.core.errors import InputError, reading
from surefoot.data.limits import MAX_UNPACKED_BYTES

_READ_HEADER = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's shape, whether it is in Fortran order, and its dtype."""
    return _READ_HEADER[npy.read_magic(file)](file)


def read_array(path: Path, entry: str) -> NDArray[Any]:
    """Read one array of an .npz file. `entry` is its name in the archive, with its ".npy"."""
    with opened_npz(path) as archive, archive.open(entry) as file:
        return npy.read_array(file, allow_pickle=False)


@contextmanager
def opened_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open an .npz file as a zip archive, and turn any failure inside the block into an InputError.

    The size limit is checked against the archive's directory, since zipfile never unpacks more than that states.
    """
    with reading(path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
                    raise InputError(
                        f"{path} unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}. "
                        "Save less in it, or in half precision."
                    )
                yield archive
        except InputError:
            raise
        except Exception as error:  # zipfile, zlib and numpy each fail in their own ways
            cause = str(error)[:300]
            raise InputError(f"{path} cannot be read as .npz ({cause}). Save it again with numpy.savez.") from error
