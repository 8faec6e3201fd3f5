"""Finding image files, and making a set of them."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy
from surefoot.data.decode import check_image, open_image
from surefoot.data.threads import in_threads

Split = Literal["train", "val", "test"]
Item = TypeVar("Item")

_READABLE = ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .gif .tif .tiff .webp .avif .jp2 .j2k .ppm .pgm .pbm .pnm .tga"
# Listed so that they are named in an error rather than passed over.
_UNREADABLE = ".heic .heif .hif .jxl .dcm .dicom .exr"
IMAGE_SUFFIXES = tuple(f"{_READABLE} {_UNREADABLE}".split())

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_SPLITS = {"train": "train(?:ing)?", "test": "test(?:ing)?|t10k", "val": "val(?:id|idation)?"}


def existing(source: str | os.PathLike[str]) -> Path:
    if not (path := Path(source).expanduser()).exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return path


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its files, without what operating systems leave behind."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def child(folder: Path, *names: str) -> Path | None:
    """The first entry with one of these names, in any letter case."""
    entries = {name.lower(): name for name in os.listdir(folder)} if folder.is_dir() else {}  # noqa: PTH208
    return next((folder / entries[name.lower()] for name in names if name.lower() in entries), None)


def files_in(folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in listing(folder)[1] if name.lower().endswith(suffix)] if folder.is_dir() else []


def composed(name: str) -> str:
    """A file's name as text. macOS stores an accent apart from its letter, and a name need not be UTF-8 at all."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def find_images(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[str]:
    """The relative paths of the images at any depth. Links are followed, except back up."""
    real = folder.resolve()
    if real in above:
        return []
    folders, files = listing(folder)
    found = [prefix + name for name in files if is_image(name)]
    for name in folders:
        found += find_images(folder / name, f"{prefix}{name}/", (*above, real))
    return found


def split_named_in(name: str) -> str | None:
    """train, test or val, if that is a word of the name."""
    named = (split for split, word in _SPLITS.items() if re.search(f"(?<![a-z])({word})(?![a-z])", name.lower()))
    return next(named, None)


def of_split(folder: Path, names: Sequence[str], split: Split) -> list[str]:
    """The entries of the split: all, if none is named for one. Validation and test stand in for each other."""
    splits = [split_named_in(name) for name in names]
    if not any(splits):
        return list(names)
    for wanted in {"train": ["train"], "val": ["val", "test"], "test": ["test", "val"]}[split]:
        if wanted in splits:
            return [name for name, named in zip(names, splits, strict=True) if named == wanted]
    raise InputError(f"{folder} has no {split} split. To use {folder / names[0]} all the same, give that path.")


def content_digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def checked_digests(load: Callable[[Item], tuple[bytes, str]], items: Sequence[Item]) -> list[bytes]:
    """The digest of each encoded image, which `load` returns with its name. One error names the unreadable ones."""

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
    """The images at these paths under `root`, checked and hashed, with no labels yet."""

    def load(path: str) -> tuple[bytes, str]:
        file = root / path
        return file.read_bytes(), str(file)

    ids, paths = list(map(composed, paths)), [_as_stored(root, path) for path in paths]
    return ImageSet(str(name), ids, Lazy(partial(_read, root.absolute()), paths), None, checked_digests(load, paths))


def set_of_pixels(name: Path, pixels: Tensor) -> ImageSet:
    """The images of one (N, channels, height, width) tensor, with no labels yet."""
    digests = [content_digest(image.data) for image in np.ascontiguousarray(pixels.numpy())]
    return ImageSet(str(name), [str(row) for row in range(len(pixels))], pixels, None, digests)


def paths_of(images: ImageSet, source: Path) -> list[str]:
    """Each image's file, spelt from the source as it was given; or its id inside the source, where it has none."""
    column = images.images
    if isinstance(column, Lazy) and isinstance(column.read, partial) and column.read.func is _read:
        files = [column.read.args[0] / key for key in column.keys]
    elif isinstance(column, Lazy) and isinstance(column.keys[0], tuple) and isinstance(column.keys[0][0], Path):
        files = [channels[0].absolute() for channels in column.keys]
    else:
        return [f"{source}#{name}" for name in images.ids]
    root = source.absolute()
    return [str(source / file.relative_to(root) if file.is_relative_to(root) else file) for file in files]


def _as_stored(root: Path, path: str) -> str:
    """A list of files and the disk may spell an accent differently."""
    forms = () if path.isascii() else (path, composed(path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if (root / form).exists()), path)


def _read(root: Path, path: str) -> Image.Image:
    file = root / path
    return open_image(file, str(file))
