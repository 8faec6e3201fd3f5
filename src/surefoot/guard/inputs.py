"""From the images that a guard is called with to batches, in order, a few at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, reading
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch, Preprocess
from surefoot.core.seeds import image_seeds
from surefoot.data.checking import deferring_checks
from surefoot.data.decode import as_floats, prepare
from surefoot.data.files import existing_path
from surefoot.data.image_sets import paths_of
from surefoot.data.threads import ahead, in_threads
from surefoot.guard.manifest import Manifest
from surefoot.guard.tensor_inputs import Axes, checked_pixels, is_finite
from surefoot.guard.unreadable import Unreadable
from surefoot.models.preprocess import input_size
from surefoot.tasks.postprocessor import Origin, Postprocessor

Part = tuple[Batch, list[Origin]]


class Opened(NamedTuple):
    files: list[str]  # what the answers call each image
    batches: Iterator[Part | Unreadable]
    sources: Sequence[Path] = ()  # the files that are read


class _Item(NamedTuple):
    file: str
    id: str | None  # its dropout masks derive from this, as in the run; failing that, from its pixels
    read: Callable[[], Any]
    source: Path | None = None  # the file that it is read from


@dataclass(frozen=True)
class Reader:
    manifest: Manifest
    postprocessor: Postprocessor[Any]
    device: torch.device
    axes: Axes | None = None  # of volumes that come as tensors

    def images(self, given: Any, normalised: bool | None) -> Opened:
        if isinstance(given, Tensor | np.ndarray):
            pixels = checked_pixels(given, self.manifest.inputs, normalised, self.axes)
            files = list(map(str, range(len(pixels))))
            return Opened(files, self._slices(pixels, files))
        sources = given if isinstance(given, list | tuple) else [given]
        items = [item for position, each in enumerate(sources) for item in self._items(each, position, normalised)]
        if not items:
            raise InputError("The guard was given no images.")
        step = self.postprocessor.task.batch_size(self.manifest.inputs.shape)
        chunks = [items[start : start + step] for start in range(0, len(items), step)]
        decoded = (ahead if len(chunks) > 1 else map)(self._decoded, chunks)
        read = list(dict.fromkeys(item.source for item in items if item.source))
        return Opened([item.file for item in items], (part for parts in decoded for part in parts), read)

    def _items(self, source: Any, position: int, normalised: bool | None) -> list[_Item]:
        if isinstance(source, str | os.PathLike):
            path = existing_path(source)
            with reading(path), deferring_checks():
                found = self.postprocessor.open_images(path)
            assert found.images is not None
            pairs = enumerate(zip(paths_of(found, path), found.ids, strict=True))
            read, packed = found.images.__getitem__, getattr(found.images, "file_of", None) is None
            return [
                _Item(file, name, partial(read, row), path if packed else Path(file)) for row, (file, name) in pairs
            ]
        if isinstance(source, Image.Image):
            file = os.fsdecode(getattr(source, "filename", "") or str(position))
            try:
                with as_input_error(f"The image {file} cannot be read"):
                    source.load()  # here, since two threads cannot load one image
            except InputError as error:
                return [_Item(file, None, partial(_raise, error))]
            return [_Item(file, None, partial(_upright, source))]
        if isinstance(source, Tensor | np.ndarray):
            pixels = checked_pixels(source, self.manifest.inputs, normalised, self.axes)
            return [_Item(str(position), None, each.cpu) for each in pixels]
        raise InputError(f"A guard takes tensors, PIL images or paths, or a list of them, not {type(source).__name__}.")

    def _decoded(self, items: Sequence[_Item]) -> list[Part | Unreadable]:
        parts: list[Part | Unreadable] = []
        for layout, run in groupby(in_threads(self._decode, items), key=_layout):
            decoded: list[Any] = list(run)
            if layout is None:
                parts += decoded
                continue
            pixels, origins, ids = zip(*decoded, strict=True)
            parts.append((self.batch(torch.stack(pixels), ids), list(origins)))
        return parts

    def _decode(self, item: _Item) -> tuple[Tensor, Origin, str | None] | Unreadable:
        try:
            with reading(item.file):
                image = item.read()
            if isinstance(image, Tensor) and not is_finite(image):
                raise InputError(f"The image {item.file} holds NaN or infinity. Mend or remove it.")
            size = tuple(image.shape[1:]) if isinstance(image, Tensor) else (image.height, image.width)
            return self._prepared(image, item.file, given=item.id is None), Origin(item.file, size), item.id
        except InputError as error:
            return Unreadable(item.file, error)

    def _slices(self, pixels: Tensor, files: list[str]) -> Iterator[Part | Unreadable]:
        size = tuple(pixels.shape[2:])
        step = max(64, self.postprocessor.task.batch_size(self.manifest.inputs.shape))
        for start in range(0, len(files), step):
            part, names = pixels[start : start + step], files[start : start + step]
            if not is_finite(part):
                yield from self._decoded([_Item(name, None, each.cpu) for name, each in zip(names, part, strict=True)])
                continue
            part = self._prepared(part, "The tensor", given=True)
            yield self.batch(part, [None] * len(part)), [Origin(name, size) for name in names]

    def _prepared(self, image: Any, name: str, given: bool) -> Tensor:
        """Floats that are handed over at the network's size have been through a transform already."""
        inputs = self.manifest.inputs
        preprocess, dimensions = inputs.preprocess, len(inputs.shape) - 1
        if given and isinstance(image, Tensor):
            if image.is_floating_point() and image.shape[-2:] == input_size(preprocess):
                preprocess = Preprocess(channels=preprocess.channels)
        elif (image.dim() - 1 if isinstance(image, Tensor) else 2) != dimensions:
            raise InputError(f"{name}: this guard takes {'NIfTI volumes' if dimensions == 3 else 'flat images'}.")
        pixels = prepare(image, preprocess)
        if inputs.one_size and pixels.shape[-dimensions:] != inputs.shape[1:]:
            raise InputError(
                f"{name} is {list(pixels.shape[-dimensions:])}, but the run's Dataset made all images "
                f"{list(inputs.shape[1:])}. Apply its transform first, or audit again with size=."
            )
        return pixels

    def batch(self, pixels: Tensor, ids: Sequence[str | None]) -> Batch:
        images = as_floats(pixels.to(self.device))
        positions = torch.arange(len(ids), device=self.device)
        seeds = positions
        if any(member.passes > 1 for member in self.manifest.members):
            names = [digest(image) if name is None else name for name, image in zip(ids, images, strict=True)]
            seeds = image_seeds(self.manifest.seed, names).to(self.device)
        return Batch(images, None, positions, positions, seeds)


def _layout(decoded: tuple[Tensor, Origin, str | None] | Unreadable) -> tuple[torch.Size, torch.dtype] | None:
    """Neighbours with the same layout share a batch."""
    return None if isinstance(decoded, Unreadable) else (decoded[0].shape, decoded[0].dtype)


def _raise(error: InputError) -> NoReturn:
    raise error


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image
