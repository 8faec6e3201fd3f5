"""Making an ImageSet of files or of pixels, and checking and hashing each image."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.bands import Bands
from surefoot.data.decode import check_image, read_image
from surefoot.data.dicom import patients_of
from surefoot.data.files import DICOM_SUFFIXES, name_as_text
from surefoot.data.threads import in_threads

_DEFERRED = ContextVar("deferred", default=False)

Item = TypeVar("Item")


@contextmanager
def deferring_checks() -> Iterator[None]:
    """Within this block, opening a set only lists its images: none is read, and the set has no digests.

    A run must refuse a damaged image before it starts. A guard instead refers that image and answers the others.
    """
    token = _DEFERRED.set(True)
    try:
        yield
    finally:
        _DEFERRED.reset(token)


def checks_are_deferred() -> bool:
    return _DEFERRED.get()


def content_digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def checked_digests(load: Callable[[Item], tuple[bytes, str]], items: Sequence[Item]) -> list[bytes]:
    """Check and hash each encoded image. `load` returns its bytes and its name. One error names all unreadable ones."""
    if checks_are_deferred():
        return []

    def examine(item: Item) -> bytes | str:
        try:
            content, name = load(item)
            check_image(content, name)
        except OSError as error:
            return f"{error.filename} cannot be read ({error.strerror}). Check the path."
        except InputError as error:
            return str(error)
        except ValueError as error:
            return f"{item!r} is not a path ({error})."
        return content_digest(content)

    results = in_threads(examine, items)
    if faults := [result for result in results if isinstance(result, str)]:
        more = [f"{len(faults) - 5:,} more images cannot be read."] if len(faults) > 5 else []
        raise InputError("\n".join(faults[:5] + more))
    return [result for result in results if isinstance(result, bytes)]


def set_of_files(name: Path, root: Path, paths: Sequence[str]) -> ImageSet:
    """Make an unlabelled set, called `name`, of the images at these paths under `root`."""

    def load(path: str) -> tuple[bytes, str]:
        file = root / path
        return file.read_bytes(), str(file)

    ids, paths = list(map(name_as_text, paths)), [_as_stored(root, path) for path in paths]
    images = Lazy(partial(_read, root.absolute()), paths, file_of=root.absolute().joinpath)
    digests = checked_digests(load, paths)
    are_dicom = bool(digests) and paths[0].lower().endswith(DICOM_SUFFIXES)
    groups = patients_of([root / path for path in paths]) if are_dicom else None
    return ImageSet(str(name), ids, images, None, digests, groups=groups)


def set_of_pixels(name: Path, pixels: Tensor) -> ImageSet:
    """Make an unlabelled set, called `name`, of one (N, channels, height, width) tensor."""
    digests = [content_digest(image.data) for image in np.ascontiguousarray(pixels.numpy())]
    return ImageSet(str(name), [str(row) for row in range(len(pixels))], pixels, None, digests)


def paths_of(images: ImageSet, source: Path) -> list[str]:
    """Return each image's path, starting with `source` as it was given. An image inside a file gets "SOURCE#ID"."""
    column = images.images
    if not isinstance(column, Lazy) or column.file_of is None:
        return [f"{source}#{name}" for name in images.ids]
    root, files = source.absolute(), (column.file_of(key).absolute() for key in column.keys)
    return [str(source / file.relative_to(root) if file.is_relative_to(root) else file) for file in files]


def _as_stored(root: Path, path: str) -> str:
    """Return the path as the disk spells it, which may compose an accent differently from a list of files."""
    forms = () if path.isascii() else (path, name_as_text(path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if (root / form).exists()), path)


def _read(root: Path, path: str) -> Image.Image | Bands:
    file = root / path
    return read_image(file, str(file))
