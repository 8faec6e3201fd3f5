"""Turning the images that a guard is called with into batches: in order, and a few at a time."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, reading
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Batch, Column, ImageSet, Lazy, Preprocess
from surefoot.core.seeds import image_seeds
from surefoot.data.batching import decode_and_stack, make_batch, prefetched
from surefoot.data.decode import prepare, read_image
from surefoot.data.files import existing_path
from surefoot.data.fingerprints import fingerprints
from surefoot.data.image_sets import deferring_checks, paths_of
from surefoot.guard.arrays import Axes as Axes
from surefoot.guard.arrays import checked_pixels, is_finite
from surefoot.guard.manifest import Manifest
from surefoot.guard.unreadable import Unreadable
from surefoot.models.preprocess import input_size
from surefoot.tasks.postprocessor import Origin, Postprocessor

Part = tuple[Batch, list[Origin]]

_GZIP = b"\x1f\x8b"


class Opened(NamedTuple):
    """A guard's inputs, which have been listed but are read only as `batches` is iterated."""

    files: list[str]  # what the answers call each image
    batches: Iterator[Part | Unreadable]
    sources: Sequence[Path] = ()  # the files that are read
    images: Column | None = None  # reads any image again, at its own size; None for saved outputs
    # Finds the fingerprints that the inputs have in a labelled set. An input that is a file of its own needs none.
    fingerprints: Callable[[], Sequence[int | None]] = list
    blurs_novelty: bool = False  # they are saved probabilities, rounded too coarsely to compare their novelty


class _Item(NamedTuple):
    file: str
    id: str | None  # seeds its dropout masks, as in the run; if it is None, its pixels do
    read: Callable[[], Any]
    source: Path | None = None  # the file that it is read from
    row: int | None = None  # its place in that file, if the file holds many images


@dataclass(frozen=True)
class Reader:
    """Reads images for a guard that has a model."""

    manifest: Manifest
    postprocessor: Postprocessor[Any]
    device: torch.device
    axes: Axes | None = None  # of volumes that come as tensors

    def images(self, given: Any, normalised: bool | None) -> Opened:
        """List the images in a tensor, an array, a PIL image, a path, bytes or an open file, or in a list of those."""
        if isinstance(given, Tensor | np.ndarray):
            pixels = checked_pixels(given, self.manifest.inputs, normalised, self.axes)
            files = list(map(str, range(len(pixels))))
            return Opened(files, self._slices(pixels, files), images=pixels)
        sources = given if isinstance(given, list | tuple) else [given]
        items = [item for position, each in enumerate(sources) for item in self._items(each, position, normalised)]
        if not items:
            raise InputError("The guard was given no images.")
        step = self.postprocessor.task.batch_size(self.manifest.inputs.shape)
        chunks = [items[start : start + step] for start in range(0, len(items), step)]
        decoded = prefetched(self._decoded, chunks)
        read = list(dict.fromkeys(item.source for item in items if item.source))
        again = Lazy(lambda item: item.read(), items, file_of=lambda item: Path(item.file if item.source else ""))
        batches = (part for parts in decoded for part in parts)
        return Opened([item.file for item in items], batches, read, again, partial(self._packed_fingerprints, items))

    def _open(self, path: Path) -> ImageSet:
        takes_volumes = len(self.manifest.inputs.shape) == 4
        with reading(path):
            return (self.postprocessor.open_volumes if takes_volumes else self.postprocessor.open_images)(path)

    def _packed_fingerprints(self, items: Sequence[_Item]) -> list[int | None]:
        found: dict[Path | None, dict[int | None, int]] = {}
        for path in {item.source for item in items if item.source and item.row is not None}:
            with suppress(InputError):  # No run or check has counted a file that holds an unreadable image.
                found[path] = dict(enumerate(fingerprints(self._open(path)).tolist()))
        return [found.get(item.source, {}).get(item.row) for item in items]

    def _items(self, source: Any, position: int, normalised: bool | None) -> list[_Item]:
        takes_volumes = len(self.manifest.inputs.shape) == 4
        if isinstance(source, str | os.PathLike):
            path = existing_path(source)
            with deferring_checks():
                found = self._open(path)
            assert found.images is not None
            pairs = enumerate(zip(paths_of(found, path), found.ids, strict=True))
            read, packed = found.images.__getitem__, getattr(found.images, "file_of", None) is None
            return [
                _Item(file, name, partial(read, row), path if packed else Path(file), row if packed else None)
                for row, (file, name) in pairs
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
        if isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
            file = _name_of(source)
            name, decode = file or f"Input {position}", self._read_nifti if takes_volumes else read_image
            return [_Item(file or str(position), None, partial(decode, _content(source, name), name))]
        raise InputError(
            "A guard takes paths, bytes, open files, PIL images, tensors or arrays, or a list of them, "
            f"not {type(source).__name__}."
        )

    def _read_nifti(self, content: bytes, name: str) -> Any:
        """Read a volume's bytes just as its file would be read.

        Only NIfTI is taken, because the header of an NRRD or MetaImage upload could name any file on the server.
        """
        with TemporaryDirectory() as folder:
            path = Path(folder) / ("volume.nii.gz" if content.startswith(_GZIP) else "volume.nii")
            path.write_bytes(content)
            try:
                volumes = self.postprocessor.open_volumes(path.parent).images
                assert volumes is not None
                return volumes[0]
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from error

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
        if not self.manifest.is_sampled:
            return batch
        assert batch.images is not None
        names = [digest(image) if name is None else name for name, image in zip(ids, batch.images, strict=True)]
        return replace(batch, seeds=image_seeds(self.manifest.seed, names).to(self.device))


def _name_of(source: Any) -> str:
    """The name of an upload or an open file, or "" if it has none."""
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def _content(source: Any, name: str) -> bytes:
    """Read a file object at once, since its owner may close it. Like Pillow, start from its beginning."""
    if not hasattr(source, "read"):
        return bytes(source)
    if inspect.iscoroutinefunction(source.read):
        raise InputError(f"{name} is read asynchronously. Give the guard its bytes: await upload.read().")
    with as_input_error(f"{name} cannot be read as a binary file"):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        content = source.read()
    if isinstance(content, str):
        raise InputError(f'{name} is open as text. Open it with the mode "rb".')
    return bytes(content)


def _raise(error: InputError) -> NoReturn:
    raise error


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image
