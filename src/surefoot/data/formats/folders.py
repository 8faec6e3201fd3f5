"""A folder for each class, with its images at any depth. Where no labels are needed, any folder of images."""

import re
from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import with_labels
from surefoot.data.files import Split, find_images, is_image, listing, name_as_text, of_split, split_named_in
from surefoot.data.image_sets import set_of_files
from surefoot.data.registry import Request

_SPLIT_FOLDER = re.compile(r"(final_|seg_)?[a-z]+([ _-](set|data|images))?", re.IGNORECASE)


def locate(request: Request) -> Path | None:
    path = request.path
    if path.is_dir():
        return None if inner_folder(path, request.split) else path
    return path if is_image(path.name) else None


def read(request: Request, path: Path) -> ImageSet:
    root, paths = (path, find_images(path)) if path.is_dir() else (path.parent, [path.name])
    if not paths:
        raise InputError(f"{path} holds no images. Give a folder that has a subfolder of images for each class.")
    if not request.labelled:
        return set_of_files(path, root, paths)
    if loose := [name for name in paths if "/" not in name]:
        raise InputError(
            f"{path} has images that are in no class folder, and so have no label: {some(loose)}. "
            "Move each into a subfolder named for its class, or give a CSV file with the columns file and label."
        )
    images = set_of_files(path, root, paths)
    labels = [name.partition("/")[0] for name in paths]
    if all(label.isdecimal() for label in labels):
        return with_labels(images, labels)
    classes = listing(path)[0]  # empty folders too: they keep the others' places in the order
    position = {name: number for number, name in enumerate(classes)}
    return with_labels(images, [position[label] for label in labels], list(map(name_as_text, classes)))


def inner_folder(folder: Path, split: Split) -> Path | None:
    """Return the subfolder that holds the data, if the subfolders are splits or a lone wrapper rather than classes."""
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
