"""Opening an .npz file, which is a zip archive of arrays."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surefoot.core.errors import InputError, reading
from surefoot.data.limits import MAX_UNPACKED_BYTES


@contextmanager
def opened_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """zipfile never unpacks more than the directory states, so that is what the limit is held against."""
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
