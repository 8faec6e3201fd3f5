"""From whatever a user calls their data to an ImageSet."""

import re
from pathlib import Path
from typing import Any, Protocol

from torch.utils.data import Dataset

from surefoot.core.errors import InputError, reading
from surefoot.core.images import ImageSet
from surefoot.data.files import Split, existing_path, is_image, listing, of_split, split_named_in
from surefoot.data.formats import cifar, dataset, folders, idx, manifest, parquet, signs


class Format(Protocol):
    def recognises(self, path: Path) -> bool: ...

    def read(self, path: Path, split: Split, labelled: bool) -> ImageSet: ...


# The first that recognises a path reads it. Any folder passes for class folders, so they come last.
FORMATS: tuple[Format, ...] = (idx, cifar, parquet, signs, manifest, folders)

_SPLIT_FOLDER = re.compile(r"(final_|seg_)?[a-z]+([ _-](set|data|images))?", re.IGNORECASE)


def open_images(source: str | Path | Dataset[Any], split: Split = "test", labelled: bool = True) -> ImageSet:
    """The images at a path or in a Dataset, each checked and hashed.

    `split` chooses where a folder holds several. Unless `labelled`, labels are not read and `targets` is None.
    """
    with reading(source):
        if isinstance(source, str | Path):
            images = _read(existing_path(source), split, labelled)
        else:
            images = dataset.read(source, labelled)
    if not len(images):
        raise InputError(f"{images.name} holds no images. Give a set that has some.")
    return images


def _read(path: Path, split: Split, labelled: bool) -> ImageSet:
    chosen = next((format for format in FORMATS if format.recognises(path)), None)
    if chosen is None:
        raise InputError(
            f"{path} is in no known format. Give class folders (unpack an archive first), "
            "a CSV file that lists the images, or Parquet, IDX or CIFAR files."
        )
    if chosen is folders and path.is_dir() and (inner := _inner_folder(path, split)):
        return _read(inner, split, labelled)
    return chosen.read(path, split, labelled)


def _inner_folder(folder: Path, split: Split) -> Path | None:
    """Where the data lies if this folder's subfolders are splits, or one mere wrapping, rather than classes."""
    subfolders, files = listing(folder)
    splits = [name for name in subfolders if _SPLIT_FOLDER.fullmatch(name) and split_named_in(name)]
    # One folder named train among others is a class, as in CIFAR-100.
    if len({split_named_in(name) for name in splits}) > 1 or (splits and splits == subfolders):
        return folder / of_split(folder, splits, split)[0]
    if len(subfolders) != 1 or any(map(is_image, files)):
        return None
    inner = folder / subfolders[0]
    is_class = any(map(is_image, listing(inner)[1])) and inner.name.lower() != "images"
    return None if is_class or inner.resolve() in (folder.resolve(), *folder.resolve().parents) else inner
