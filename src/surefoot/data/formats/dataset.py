"""A torch Dataset.

One that yields floats has done its own preprocessing. Its normalisation is undone here, since shifts act on [0, 1].
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.data.classes import multi_label_error, with_labels
from surefoot.data.decode import prepare
from surefoot.data.image_sets import content_digest
from surefoot.data.label_sets import parse_label_sets, with_label_sets
from surefoot.data.tables.table import LABEL, find_column
from surefoot.data.threads import in_threads

_IMAGE_KEYS = ("pixelvalues", "image", "img", "images", "input", "inputs", "x", "data")
_ROUNDING = 1e-3


@dataclass(frozen=True)
class _Reader:
    """Reads a Dataset's image by its position, and undoes the normalisation `undone`."""

    dataset: Any
    undone: Preprocess | None = None

    def __call__(self, position: int) -> Image.Image | Tensor:
        image = _parts(self.dataset[position])[0]
        if self.undone is None or not isinstance(image, Tensor):
            return image
        return self.undone.unnormalised(image)


@dataclass(frozen=True)
class _Seen:
    """What the first pass over a Dataset notes about an item."""

    digest: bytes
    label: Any
    extremes: Tensor | None  # (2, channels): the least and greatest values of an image that came as floats


def read(dataset: Any, labelled: bool, label_separator: str | None = None) -> ImageSet:
    """Read a Dataset. `open_images` describes the arguments."""
    name = f"The {type(dataset).__name__}"
    if isinstance(dataset, IterableDataset) or not is_indexable(dataset):
        raise InputError(
            f"{name} cannot be indexed. Give a path, or a Dataset with __len__ and __getitem__, such as loader.dataset."
        )
    positions = range(len(dataset))
    one_class = labelled and label_separator is None
    seen = in_threads(lambda position: _look(dataset[position], f"{name}, item {position}", one_class), positions)
    base = dataset
    while isinstance(base, Subset):
        base = base.dataset
    extremes = [item.extremes for item in seen if item.extremes is not None]
    if extremes and (len(extremes) < len(seen) or len({item.shape for item in extremes}) > 1):
        raise InputError(f"{name} yields images that differ in type or in channels. Convert them all alike.")
    preprocess = _normalisation(base, torch.cat(extremes)) if extremes else None
    ids, digests = [str(position) for position in positions], [item.digest for item in seen]
    origins = in_threads(lambda position: _stored_digest(dataset, position) or digests[position], positions)
    images = ImageSet(name, ids, Lazy(_Reader(dataset, preprocess), positions), None, origins, preprocess=preprocess)
    images = replace(images, target_digest=digest(b"".join(digests)))
    if not labelled:
        return images
    labels, names = [item.label for item in seen], _class_names(base)
    if label_separator is None:
        return with_labels(images, labels, names)
    return with_label_sets(images, parse_label_sets(labels, name, names, label_separator))


def prepared_like(images: ImageSet, reference: ImageSet, final: Preprocess) -> ImageSet:
    """Adapt a set so that it can be used beside `reference`, a Dataset that does its own preprocessing.

    If that Dataset normalises, the network gets exactly the floats that each Dataset yields.

    Args:
        images: Another set of the same run.
        reference: The set from which the preprocessing was taken.
        final: The preprocessing that the run applies to both.
    """
    assert reference.preprocess is not None and reference.images is not None and images.images is not None
    if images.preprocess is not None and isinstance(images.images, Lazy) and isinstance(images.images.read, _Reader):
        undone = final if reference.preprocess.normalises else reference.preprocess
        reader = replace(images.images.read, undone=undone)
        return replace(images, images=replace(images.images, read=reader), preprocess=undone)
    own, expected = (tuple(prepare(each[0], final).shape[1:]) for each in (images.images, reference.images))
    if own != expected:
        raise InputError(
            f"{images.name} has images of {own}, where {reference.name} yields {expected} by a transform of its own. "
            "Give it as a Dataset with the same transform, or state size= (and resize= for a centre crop)."
        )
    return images


def is_indexable(source: Any) -> bool:
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def is_dataset(images: ImageSet) -> bool:
    """Say whether a set is read from a Dataset. If so, reading an image twice may give two augmentations of it."""
    return isinstance(images.images, Lazy) and isinstance(images.images.read, _Reader)


def _stored_digest(dataset: Any, position: int) -> bytes | None:
    """Hash the file or array behind an item of a torchvision Dataset, which is the same under any transform."""
    if isinstance(dataset, Subset):
        return _stored_digest(dataset.dataset, int(dataset.indices[position]))
    if isinstance(dataset, _torchvision_kind("DatasetFolder")):
        return content_digest(Path(dataset.samples[position][0]).read_bytes())
    stored = getattr(dataset, "data", None)
    if isinstance(dataset, _torchvision_kind("VisionDataset")) and isinstance(stored, Tensor | np.ndarray):
        return content_digest(_channels_first(stored[position]).contiguous().numpy().data)
    return None


def _torchvision_kind(name: str) -> Any:
    return getattr(sys.modules.get("torchvision.datasets"), name, ())  # not imported, so not in use


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = [key for key in item if isinstance(key, str)]
        image, label = (item.get(find_column(keys, names)) for names in (_IMAGE_KEYS, LABEL))
    elif isinstance(item, tuple | list):
        image, label = [*item, None, None][:2]
    else:
        image, label = item, None
    return (_channels_first(image) if isinstance(image, Tensor | np.ndarray) else image), label


def _channels_first(array: Any) -> Tensor:
    image = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
    if image.ndim == 2:
        image = image[None]
    elif image.ndim == 3 and image.shape[0] not in (1, 3):
        many_bands_last = isinstance(array, np.ndarray) and image.shape[2] < min(image.shape[:2])
        image = image.permute(2, 0, 1) if image.shape[2] in (1, 3, 4) or many_bands_last else image
    if image.dtype == torch.uint16:
        return image.float() / 65535
    return image.float() if image.is_floating_point() else image


def _look(item: Any, where: str, one_class: bool) -> _Seen:
    image, label = _parts(item)
    pixels = prepare(image, Preprocess()) if isinstance(image, Image.Image) else image
    if not isinstance(pixels, Tensor) or pixels.ndim != 3 or pixels.dtype not in (torch.uint8, torch.float32):
        raise InputError(f"{where} holds no image. Yield a PIL image, or (channels, height, width) in uint8 or floats.")
    extremes = None
    if pixels is image and pixels.is_floating_point():
        extremes = torch.stack([pixels.amin((1, 2)), pixels.amax((1, 2))])
        if not extremes.isfinite().all():
            raise InputError(f"{where} has pixels that are NaN or infinite. Mend or remove it.")
    return _Seen(bytes.fromhex(digest(pixels)), _one_label(label, where) if one_class else label, extremes)


def _one_label(label: Any, where: str) -> Any:
    values = np.ravel(label.tolist() if isinstance(label, Tensor) else label).tolist()
    if len(values) > 1 and values.count(1) == 1 and values.count(0) == len(values) - 1:
        return values.index(1)
    if len(values) > 1 and values.count(1) > 1 and values.count(0) + values.count(1) == len(values):
        raise multi_label_error(f"{where} has {values.count(1)} labels set")
    if len(values) != 1 or not isinstance(values[0], int | float | str):
        raise InputError(
            f"{where} has no single class as its label. Yield (image, label) pairs, in which the label is a class, or "
            "else one-hot or multi-hot."
        )
    return values[0]


def _normalisation(dataset: Any, extremes: Tensor) -> Preprocess:
    """Find the normalisation that the Dataset applied, given each image's extreme values.

    It is the Dataset's own Normalize if undoing that leads into [0, 1], and none if the values lie there already.
    Otherwise each channel's range over the set stands in for it.
    """
    low, high = extremes.amin(0), extremes.amax(0)
    stated = [step for step in _steps(getattr(dataset, "transform", None)) if hasattr(step, "std")]
    for pair in [*((getattr(step, "mean", 0), step.std) for step in stated[-1:]), (0, 1)]:
        mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in pair)
        fits = {len(mean), len(std)} <= {1, len(low)}
        if fits and (low * std + mean).min() >= -_ROUNDING and (high * std + mean).max() <= 1 + _ROUNDING:
            break
    else:
        std = 1 / (high - low).double().clamp_min(1)
        mean = -low * std
    return Preprocess(channels=len(low), mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _steps(transform: Any) -> list[Any]:
    inner = transform if isinstance(transform, nn.Sequential) else getattr(transform, "transforms", None)
    return [transform] if inner is None else [step for part in inner for step in _steps(part)]


def _class_names(dataset: Any) -> list[str] | None:
    if getattr(dataset, "target_transform", None) is not None:  # the labels no longer index `classes`
        return None
    features = getattr(dataset, "features", None)
    feature = features.get("label", features.get("labels")) if isinstance(features, Mapping) else None
    names = getattr(getattr(feature, "feature", feature), "names", None)  # a list of labels has its own inside
    names = getattr(dataset, "classes", names)
    return None if names is None else [", ".join(name) if isinstance(name, tuple) else str(name) for name in names]
