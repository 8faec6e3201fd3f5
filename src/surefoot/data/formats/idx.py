"""IDX, the format of MNIST and Fashion-MNIST: a file of images, with a file of labels beside it."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.classes import read_class_names, with_labels
from surefoot.data.files import listing, of_split
from surefoot.data.image_sets import set_of_pixels
from surefoot.data.limits import MAX_UNPACKED_BYTES
from surefoot.data.registry import Request

_IMAGES = re.compile(r"(.*)images([-._])idx3([-._]ubyte)(\.gz)?", re.IGNORECASE)


def locate(request: Request) -> Path | None:
    path = request.path
    names = listing(path)[1] if path.is_dir() else [path.name]
    return path if any(map(_IMAGES.fullmatch, names)) else None


def read(request: Request, path: Path) -> ImageSet:
    if path.is_dir():
        names = of_split(path, [name for name in listing(path)[1] if _IMAGES.fullmatch(name)], request.split)
        if len({name.removesuffix(".gz") for name in names}) > 1:
            raise InputError(f"{path} holds several sets of images: {some(names)}. Give the path of one.")
        path /= names[0]
    images = set_of_pixels(path, _read_array(path, dimensions=3)[:, None])
    if not request.labelled:
        return images
    expected = _IMAGES.sub(r"\1labels\2idx1\3", path.name)
    beside = [name for name in listing(path.parent)[1] if name.lower().removesuffix(".gz") == expected.lower()]
    if not beside:
        raise InputError(f"{path} has no labels. Put {expected} or {expected}.gz beside it.")
    names_file = path.with_name("classes.txt")
    classes = read_class_names(names_file) if names_file.exists() else None
    return with_labels(images, _read_array(path.with_name(beside[0]), dimensions=1).numpy(), classes)


def _read_array(path: Path, dimensions: int) -> Tensor:
    """Read the array of bytes in an IDX file, compressed or not."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise ValueError(f"it is not a {dimensions}-dimensional array of bytes")
            if not 0 < math.prod(shape) <= MAX_UNPACKED_BYTES:
                raise ValueError(f"it claims {math.prod(shape):,} bytes, not 1 to {MAX_UNPACKED_BYTES:,}")
            values = np.empty(math.prod(shape), np.uint8)
            if file.readinto(values.data) != len(values) or file.read(1):
                raise ValueError("its length is not what its header says")
    except (OSError, EOFError, ValueError, MemoryError, struct.error, zlib.error) as error:
        raise InputError(f"{path} cannot be read as IDX ({error}). Download or write it again.") from error
    return torch.from_numpy(values).view(shape)
