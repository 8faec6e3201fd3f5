"""Opening images that have a class label each, or no label at all."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from surefoot.core.errors import InputError, reading
from surefoot.core.images import ImageSet
from surefoot.data.files import Split, existing_path, find_entry, is_image, listing
from surefoot.data.formats import cifar, dataset, folders, idx, manifest, parquet, signs
from surefoot.data.registry import FORMATS, Format, Request, TargetKind, find_format, holds, require_format
from surefoot.data.tables.files import read_table

CLASS_LABELS = TargetKind(
    missing=lambda request: "is in no known format",
    in_dataset=dataset.is_indexable,
    inner_folder=lambda request, depth: folders.inner_folder(request.path, request.split),
)

FORMATS.register("idx", Format(CLASS_LABELS, "IDX files", idx.locate, idx.read))
FORMATS.register("cifar", Format(CLASS_LABELS, "CIFAR batches", cifar.locate, cifar.read))
FORMATS.register("parquet", Format(CLASS_LABELS, "Parquet files", parquet.locate, parquet.read))
FORMATS.register("signs", Format(CLASS_LABELS, "", signs.locate, signs.read))
FORMATS.register("manifest", Format(CLASS_LABELS, "a CSV file that lists the images", manifest.locate, manifest.read))
# Any folder can pass for class folders, so this line stays last.
FORMATS.register(
    "folders", Format(CLASS_LABELS, "class folders (unpack an archive first)", folders.locate, folders.read)
)

FOLDERS_OF_IMAGES = {"image", "images", "img", "imgs", "jpegimages", "pngimages"}  # unlikely names for a class


def open_images(
    source: str | Path | Dataset[Any], split: Split = "test", labelled: bool = True, label_separator: str | None = None
) -> ImageSet:
    """Open a set of images, and check and hash each of them.

    Args:
        source: A path in any format that has class labels, or a torch Dataset.
        split: The split to take, if the path holds several.
        labelled: Whether to read the labels. If not, the set's `targets` is None.
        label_separator: If given, an image may have any number of labels. The formats that can hold those then give
            (images, labels) booleans as targets. It separates the labels in a text; "" infers what does.
    """
    with reading(source):
        if isinstance(source, str | Path):
            request = Request(existing_path(source), split, labelled, {"label_separator": label_separator})
            images = require_format(CLASS_LABELS, request).read()
        else:
            images = dataset.read(source, labelled, label_separator)
    if not len(images):
        raise InputError(f"{images.name} holds no images. Give a set that has some.")
    return images


def in_no_known_layout(source: Any) -> bool:
    """Say whether a path exists, but looks like no task's data. Only the model can then tell which task is meant."""
    if not isinstance(source, str | PathLike) or not (path := Path(source).expanduser()).exists():
        return False
    try:
        located = find_format(CLASS_LABELS, Request(path))
    except InputError:  # it has splits, but no test split
        return False
    if located and (located.format is not FORMATS["folders"] or _has_class_folders(located.location)):
        return False
    return not any(holds(kind, path) for kind in {each.kind for each in FORMATS.values()} - {CLASS_LABELS})


def has_class_labels(source: Any) -> bool:
    """Say whether a path that is annotated with objects also has labels for whole images."""
    if not isinstance(source, str | PathLike):
        return False
    try:
        located = find_format(CLASS_LABELS, Request(Path(source).expanduser()))
    except InputError:  # it has splits, but no test split
        return False
    if located is None or located.format is not FORMATS["folders"]:
        is_table = located is not None and located.format is FORMATS["manifest"]
        return located is not None and not (is_table and len(read_table(located.location).columns) == 1)
    return _has_class_folders(located.location) and not find_entry(located.location, "annotations", "labels")


def _has_class_folders(path: Path) -> bool:
    subfolders, files = listing(path) if path.is_dir() else ([], [])
    names = {name.lower() for name in subfolders}
    return len(names) > 1 and not names & FOLDERS_OF_IMAGES and not any(map(is_image, files))
