"""Finding files, images and splits in folders as people keep them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from surefoot.core.errors import InputError

Split = Literal["train", "val", "test"]

_READABLE = ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .gif .tif .tiff .webp .avif .jp2 .j2k .ppm .pgm .pbm .pnm .tga"
# Listed so that they are named in an error rather than passed over.
_UNREADABLE = ".heic .heif .hif .jxl .exr"
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
IMAGE_SUFFIXES = (*_READABLE.split(), *DICOM_SUFFIXES, *_UNREADABLE.split())
NIFTI_SUFFIXES = (".nii.gz", ".nii")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_SPLITS = {"train": "train(?:ing)?", "test": "test(?:ing)?|t10k", "val": "val(?:id|idation)?"}


def existing_path(source: str | os.PathLike[str]) -> Path:
    if not (path := Path(source).expanduser()).exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return path


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """List a folder's subfolders and its files, each sorted, without hidden files and operating systems' clutter."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def find_entry(folder: Path, *names: str) -> Path | None:
    """Return the folder's entry that has the first of these names, in any letter case."""
    entries = {name.lower(): name for name in os.listdir(folder)} if folder.is_dir() else {}  # noqa: PTH208
    return next((folder / entries[name.lower()] for name in names if name.lower() in entries), None)


def files_in(folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in listing(folder)[1] if name.lower().endswith(suffix)] if folder.is_dir() else []


def name_as_text(name: str) -> str:
    """Normalise a file's name. macOS stores an accent apart from its letter, and a name need not be UTF-8 at all."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def find_images(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[str]:
    """List the relative paths of the images at any depth. Links are followed, except those to a folder above."""
    real = folder.resolve()
    if real in above:
        return []
    folders, files = listing(folder)
    found = [prefix + name for name in files if is_image(name)]
    for name in folders:
        found += find_images(folder / name, f"{prefix}{name}/", (*above, real))
    return found


def split_named_in(name: str) -> str | None:
    """Return "train", "test" or "val" if a word of the name means that split."""
    named = (split for split, word in _SPLITS.items() if re.search(f"(?<![a-z])({word})(?![a-z])", name.lower()))
    return next(named, None)


def of_split(folder: Path, names: Sequence[str], split: Split) -> list[str]:
    """Select the names that belong to a split, or all of them if none is named for one.

    If there is no validation split, the test split is taken in its place, and the other way round.
    """
    splits = [split_named_in(name) for name in names]
    if not any(splits):
        return list(names)
    for wanted in {"train": ["train"], "val": ["val", "test"], "test": ["test", "val"]}[split]:
        if wanted in splits:
            return [name for name, named in zip(names, splits, strict=True) if named == wanted]
    raise InputError(f"{folder} has no {split} split. To use {folder / names[0]} all the same, give that path.")
