"""Turning the images that a guard is called with into batches: in order, and a few at a time.

The layout and range of a tensor are easily mistaken, so they are checked here too.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, reading
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch, Preprocess
from surefoot.core.seeds import image_seeds
from surefoot.data.batching import decode_and_stack, make_batch, prefetched
from surefoot.data.decode import prepare
from surefoot.data.files import existing_path
from surefoot.data.image_sets import deferring_checks, paths_of
from surefoot.guard.manifest import Inputs, Manifest
from surefoot.guard.unreadable import Unreadable
from surefoot.models.preprocess import input_size
from surefoot.tasks.postprocessor import Origin, Postprocessor

Part = tuple[Batch, list[Origin]]

Axes = Literal["xyz", "zyx"]

_ROUNDING = 0.01  # resizing may overshoot [0, 1] by a little


class Opened(NamedTuple):
    """A guard's inputs, which have been listed but are read only as `batches` is iterated."""

    files: list[str]  # what the answers call each image
    batches: Iterator[Part | Unreadable]
    sources: Sequence[Path] = ()  # the files that are read


class _Item(NamedTuple):
    file: str
    id: str | None  # seeds its dropout masks, as in the run; if it is None, its pixels do
    read: Callable[[], Any]
    source: Path | None = None  # the file that it is read from


@dataclass(frozen=True)
class Reader:
    """Reads images for a guard that has a model."""

    manifest: Manifest
    postprocessor: Postprocessor[Any]
    device: torch.device
    axes: Axes | None = None  # of volumes that come as tensors

    def images(self, given: Any, normalised: bool | None) -> Opened:
        """List the images in a tensor, an array, a PIL image or a path, or in a list of those."""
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
        decoded = prefetched(self._decoded, chunks)
        read = list(dict.fromkeys(item.source for item in items if item.source))
        return Opened([item.file for item in items], (part for parts in decoded for part in parts), read)

    def _items(self, source: Any, position: int, normalised: bool | None) -> list[_Item]:
        if isinstance(source, str | os.PathLike):
            path = existing_path(source)
            with reading(path), deferring_checks():
                takes_volumes = len(self.manifest.inputs.shape) == 4
                found = (self.postprocessor.open_volumes if takes_volumes else self.postprocessor.open_images)(path)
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
        origins: dict[int, Origin] = {}

        def decode(position: int) -> Tensor:
            pixels, origins[position] = self._decode(items[position])
            return pixels

        parts: list[Part | Unreadable] = []
        for positions, pixels in decode_and_stack(decode, range(len(items))):
            if isinstance(pixels, InputError):
                parts.append(Unreadable(items[positions[0]].file, pixels))
            else:
                batch = self.batch(pixels, [items[at].id for at in positions])
                parts.append((batch, [origins[at] for at in positions]))
        return parts

    def _decode(self, item: _Item) -> tuple[Tensor, Origin]:
        with reading(item.file):
            image = item.read()
        if isinstance(image, Tensor) and not is_finite(image):
            raise InputError(f"The image {item.file} holds NaN or infinity. Mend or remove it.")
        size = tuple(image.shape[1:]) if isinstance(image, Tensor) else (image.height, image.width)
        return self._prepared(image, item.file, given=item.id is None), Origin(item.file, size)

    def _slices(self, pixels: Tensor, files: list[str]) -> Iterator[Part | Unreadable]:
        """Cut one tensor into batches. In a batch that holds NaN, each image is checked by itself."""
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
        """Resize and crop an image, unless it was `given` as floats at the network's size: those are ready already."""
        inputs = self.manifest.inputs
        preprocess, dimensions = inputs.preprocess, len(inputs.shape) - 1
        if given and isinstance(image, Tensor):
            if image.is_floating_point() and image.shape[-2:] == input_size(preprocess):
                preprocess = Preprocess(channels=preprocess.channels)
        elif (image.dim() - 1 if isinstance(image, Tensor) else 2) != dimensions:
            raise InputError(f"{name}: this guard takes {'volumes' if dimensions == 3 else 'flat images'}.")
        pixels = prepare(image, preprocess)
        if inputs.one_size and pixels.shape[-dimensions:] != inputs.shape[1:]:
            raise InputError(
                f"{name} is {list(pixels.shape[-dimensions:])}, but the run's Dataset made all images "
                f"{list(inputs.shape[1:])}. Apply its transform first, or audit again with size=."
            )
        return pixels

    def batch(self, pixels: Tensor, ids: Sequence[str | None]) -> Batch:
        """Make a batch of prepared pixels. Each image's seed derives from its id, or else from its pixels."""
        positions = torch.arange(len(ids), device=self.device)
        batch = make_batch(self.device, positions, positions, positions, pixels=pixels)
        if all(member.passes <= 1 for member in self.manifest.members):  # nothing is sampled, so no seed is read
            return batch
        assert batch.images is not None
        names = [digest(image) if name is None else name for name, image in zip(ids, batch.images, strict=True)]
        return replace(batch, seeds=image_seeds(self.manifest.seed, names).to(self.device))


def _raise(error: InputError) -> NoReturn:
    raise error


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image


def checked_pixels(given: Any, inputs: Inputs, normalised: bool | None, axes: Axes | None) -> Tensor:
    """Check a caller's tensor or array, and return it as (N, channels, *spatial), not normalised."""
    pixels = torch.from_numpy(np.array(given)) if isinstance(given, np.ndarray) else given
    wanted = inputs.shape
    pixels = pixels.detach()[None] if pixels.dim() == len(wanted) else pixels.detach()
    if pixels.dim() != len(wanted) + 1 or not pixels.numel() or pixels.shape[1] > max(4, wanted[0]):
        sides = f"{', '.join(axes or 'xyz')})" if len(wanted) == 4 else "height, width), colours as RGB"
        raise InputError(f"The tensor has the shape {list(given.shape)}. Give (N, channels, {sides}.")
    if len(wanted) == 4:  # a volume has its own intensities
        if axes is None:  # either order would run, and the wrong one gives a wrong mask
            raise InputError('Say how this volume lies: axes="xyz" if it is from nibabel, or "zyx" from SimpleITK.')
        return pixels.float().transpose(2, 4) if axes == "xyz" else pixels.float()
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"The tensor holds {pixels.dtype}. Give uint8, or floats in [0, 1].")
    return _in_unit_range(pixels, inputs, normalised)


def is_finite(pixels: Tensor) -> bool:
    return not pixels.is_floating_point() or bool(torch.stack(pixels.aminmax()).isfinite().all())


def _in_unit_range(pixels: Tensor, inputs: Inputs, normalised: bool | None) -> Tensor:
    low, high = map(float, pixels.aminmax())
    if not high - low < torch.inf:  # the images that hold NaN or infinity will be referred, and say nothing of the rest
        if not len(others := pixels[pixels.isfinite().flatten(1).all(1)]):
            return pixels
        low, high = map(float, others.aminmax())
    within = low >= -_ROUNDING and high <= 1 + _ROUNDING
    if normalised is None and inputs.normalised and within:
        raise InputError(
            "The tensor lies in [0, 1], but the run's Dataset yielded normalised ones. "
            "Say which this is: normalised=False for plain pixels, or normalised=True."
        )
    if inputs.normalised if normalised is None else normalised:
        return inputs.preprocess.unnormalised(pixels)
    if not within:
        raise InputError(
            f"The tensor runs from {low:.3g} to {high:.3g}. Give uint8 or floats in [0, 1], which the guard "
            "normalises itself; if yours is normalised already, say normalised=True."
        )
    return pixels
