"""CIFAR-10 and CIFAR-100 as their authors publish them: binary records, or pickled batches."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet
from surefoot.data.classes import read_class_names, with_labels
from surefoot.data.files import Split, listing
from surefoot.data.image_sets import set_of_pixels
from surefoot.data.registry import Request

_BATCHES = {"train": r"(data_batch_\d|train)(\.bin)?", "test": r"(test_batch|test)(\.bin)?"}
_PIXELS = 3 * 32 * 32


def locate(request: Request) -> Path | None:
    path = request.path
    return path if _batches(path, "train") or _batches(path, "test") else None


def read(request: Request, path: Path) -> ImageSet:
    files = _batches(path, request.split) if path.is_dir() else [path]
    if not files:
        raise InputError(
            f"{path} has no {request.split} batch. Unpack the whole CIFAR archive there, or give a batch's path."
        )
    pixels, labels = zip(*(_read_batch(file) for file in files), strict=True)
    images = set_of_pixels(path, torch.from_numpy(np.concatenate(pixels)).view(-1, 3, 32, 32))
    return with_labels(images, np.concatenate(labels), _class_names(files[0].parent)) if request.labelled else images


def _batches(path: Path, split: Split) -> list[Path]:
    folder, names = (path, listing(path)[1]) if path.is_dir() else (path.parent, [path.name])
    return [folder / name for name in names if re.fullmatch(_BATCHES["train" if split == "train" else "test"], name)]


def _read_batch(file: Path) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    try:
        if file.suffix == ".bin":
            label_bytes = 1 if "batch" in file.name else 2  # CIFAR-100 has a coarse label before the fine one
            records = np.fromfile(file, np.uint8).reshape(-1, label_bytes + _PIXELS)
            return records[:, label_bytes:], records[:, label_bytes - 1]
        batch = _unpickle(file)
        labels = np.array(batch["fine_labels" if "fine_labels" in batch else "labels"], np.int64).ravel()
        return np.frombuffer(batch["data"].content, np.uint8).reshape(len(labels), _PIXELS), labels
    except Exception as error:  # unpickling a damaged file raises almost anything
        raise InputError(f"{file} cannot be read as a CIFAR batch ({error}). Download it again.") from error


def _class_names(folder: Path) -> tuple[str, ...] | None:
    for file in (folder / "batches.meta.txt", folder / "fine_label_names.txt"):
        if file.exists():
            return read_class_names(file)
    for file, key in ((folder / "batches.meta", "label_names"), (folder / "meta", "fine_label_names")):
        if file.exists():
            try:
                return tuple(_text(name) for name in _unpickle(file)[key])
            except Exception as error:
                raise InputError(f"{file} cannot be read as CIFAR's names ({error}). Download it again.") from error
    return None


def _unpickle(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {_text(key): value for key, value in _DataOnly(stream, encoding="bytes").load().items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class _Array:
    """Stands in for numpy's array and dtype, and merely keeps the bytes that the pickle hands it."""

    def __init__(self, *arguments: Any) -> None:
        self.content = arguments[0] if arguments else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


class _DataOnly(pickle.Unpickler):
    """Imports nothing, so a file can call no code of its choosing."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Array
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and pickled code is never run")
