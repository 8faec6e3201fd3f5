"""A folder for each class, at whatever depth the images lie inside it; or, unlabelled, any folder of images."""

from pathlib import Path

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import with_labels
from surefoot.data.files import Split, find_images, is_image, listing, name_as_text
from surefoot.data.image_sets import set_of_files


def recognises(path: Path) -> bool:
    return path.is_dir() or is_image(path.name)


def read(path: Path, split: Split, labelled: bool) -> ImageSet:
    root, paths = (path, find_images(path)) if path.is_dir() else (path.parent, [path.name])
    if not paths:
        raise InputError(f"{path} holds no images. Give a folder that has a subfolder of images for each class.")
    if not labelled:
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
