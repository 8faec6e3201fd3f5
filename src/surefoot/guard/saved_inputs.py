"""Turning the saved outputs that a guard without a model is called with into batches."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from surefoot.core.errors import InputError, reading
from surefoot.core.images import Column, ImageSet, Lazy, map_shape
from surefoot.data.batching import gather, make_batch
from surefoot.data.decode import as_floats, prepare
from surefoot.data.files import listing
from surefoot.data.fingerprints import fingerprints
from surefoot.data.image_sets import deferring_checks
from surefoot.data.saved.logits import Kind
from surefoot.data.saved_images import with_images
from surefoot.data.tables.files import is_frame
from surefoot.data.threads import in_threads
from surefoot.guard.inputs import Opened, Part
from surefoot.guard.manifest import Manifest
from surefoot.guard.unreadable import Unreadable
from surefoot.tasks.postprocessor import Origin, Postprocessor

_IMAGES_OPTION = "--images (in Python, with_images=)"


class _SavedImage(NamedTuple):
    """One image of a folder of outputs."""

    id: str
    file: str
    source: tuple[Column, int] | InputError  # where its output is, or why it cannot be read


@dataclass(frozen=True)
class SavedReader:
    """Opens outputs with the task's reader, and isolates those that cannot be read, so that the rest are answered."""

    manifest: Manifest
    postprocessor: Postprocessor[Any]
    device: torch.device
    kind: Kind | None = None
    images: Any = None  # where the outputs' images are, for a guard with a second opinion

    def outputs(self, given: Any) -> Opened:
        """List the outputs. Several files are an ensemble's members if the guard has several, and else more images."""
        members = len(self.manifest.members)
        listed = isinstance(given, list | tuple) and given
        several = listed and (isinstance(given[0], str | os.PathLike) or (members > 1 and len(given) == members))
        sources = list(given) if several else [given]
        opened = [self._open(each, among_others=members == 1 and len(sources) > 1) for each in sources]
        for saved, _ in opened:
            self.postprocessor.check_outputs(_readable(saved))
        blurs_novelty = any(saved.reading.get("blurs_novelty") for saved, _ in opened)
        if members > 1:
            joined = _as_members([saved for saved, _ in opened], members, self.postprocessor.blank)
            names = {name: file for saved, files in opened[::-1] for name, file in zip(saved.ids, files, strict=True)}
            opened = [(joined, [names[name] for name in joined.ids])]
        if not (files := [file for _, names in opened for file in names]):
            raise InputError("The guard was given no outputs.")
        if self.manifest.encoder is not None:
            with deferring_checks():
                opened = [(with_images(saved, self.images, _IMAGES_OPTION), names) for saved, names in opened]
        paths = (Path(each).expanduser() for each in sources if isinstance(each, str | os.PathLike))
        read = [file for path in paths for file in self._files_at(path)]
        batches = (part for pair in opened for part in self._batches(*pair))

        def keys() -> list[int | None]:
            return [key for saved, _ in opened for key in _fingerprints(saved)]

        return Opened(files, batches, read, None, keys, blurs_novelty)

    def _open(self, source: Any, among_others: bool) -> tuple[ImageSet, list[str]]:
        """Open one source, and return it with what the answers call each of its images."""
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path is not None and (folders := self._folders_in(path)):
            named = among_others or len(folders) > 1
            return _as_set(path, [entry for folder in folders for entry in self._entries(folder, path, named)])
        try:
            saved = self._read(source)
        except InputError as error:
            if path is None and (entries := self._entries_around_nan(source)):
                return _as_set("The outputs", entries)
            if path is None or not (among_others and path.is_file()):
                raise
            return _as_set(path, [_SavedImage(path.name, str(path), error)])
        return saved, self.postprocessor.files_of(saved, among_others)

    def _read(self, source: Any) -> ImageSet:
        with deferring_checks():
            return self.postprocessor.open_outputs(source, self.kind, len(self.manifest.inputs.shape) - 1)

    def _entries_around_nan(self, outputs: Any) -> list[_SavedImage]:
        """Read outputs in memory without the images that hold NaN. Return [] if none does, or all do."""
        if is_frame(outputs) or not (isinstance(outputs, list) or getattr(outputs, "ndim", 0) > 0):
            return []
        good = [position for position, each in enumerate(outputs) if not _holds_nan(each)]
        if not 0 < len(good) < len(outputs):
            return []
        saved = self._read([outputs[position] for position in good])
        if len(saved) != len(good) or len(saved.outputs) != 1:  # the entries were not images after all
            return []
        found = {position: (saved.outputs[0], row) for row, position in enumerate(good)}
        return [
            _SavedImage(
                str(at), str(at), found.get(at) or InputError(f"The outputs for image {at} hold NaN or infinity.")
            )
            for at in range(len(outputs))
        ]

    def _folders_in(self, path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        """List the folders that hold outputs, at any depth. Links are followed, except those to a folder above."""
        if not path.is_dir() or path.resolve() in above:
            return []
        with reading(path):
            own, inner = [path] if self.postprocessor.output_files(path) else [], listing(path)[0]
        return own + [found for name in inner for found in self._folders_in(path / name, (*above, path.resolve()))]

    def _files_at(self, path: Path) -> list[Path]:
        return [file for folder in self._folders_in(path) for file in self.postprocessor.output_files(folder)] or [path]

    def _entries(self, folder: Path, root: Path, among_others: bool) -> list[_SavedImage]:
        """List a folder's images. If it cannot be read as a whole, each file is read alone to find those at fault."""
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"

        def entries_of(source: Path) -> list[_SavedImage]:
            saved = replace(self._read(source), name=str(folder))
            named = enumerate(zip(saved.ids, self.postprocessor.files_of(saved, among_others), strict=True))
            return [_SavedImage(prefix + name, file, (saved.outputs[0], row)) for row, (name, file) in named]

        try:
            return entries_of(folder)
        except InputError:
            entries = []
            for file in self.postprocessor.output_files(folder):
                try:
                    entries += entries_of(file)
                except InputError as error:
                    entries.append(_SavedImage(prefix + Path(file.name.removesuffix(".gz")).stem, str(file), error))
            faulty = [isinstance(entry.source, InputError) for entry in entries]
            if not any(faulty) or (all(faulty) and not among_others):
                raise
            return entries

    def _batches(self, saved: ImageSet, files: list[str]) -> Iterator[Part | Unreadable]:
        size = self.postprocessor.task.batch_size(self._image_shape or map_shape(saved.outputs))
        for rows in torch.arange(len(saved)).split(size) if len(saved) else ():
            yield from self._gathered(saved, files, rows)

    def _gathered(self, saved: ImageSet, files: list[str], rows: Tensor) -> list[Part | Unreadable]:
        try:
            columns = [gather(column, rows) for column in saved.outputs[: len(self.manifest.members)]]
            pixels = None if saved.images is None else self._pixels(saved.images, rows)
        except InputError as error:
            if len(rows) == 1:
                return [Unreadable(files[int(rows)], error)]
            return [part for row in rows.split(1) for part in self._gathered(saved, files, row)]
        positions = torch.arange(len(rows), device=self.device)
        origins = [Origin(files[row]) for row in rows.tolist()]
        return [(make_batch(self.device, positions, positions, positions, pixels=pixels, outputs=columns), origins)]

    @property
    def _image_shape(self) -> tuple[int, ...]:
        """That of the images that come with the outputs, which is () if the guard takes none."""
        return () if self.manifest.encoder is None else (3, *self.manifest.encoder.size)

    def _pixels(self, images: Column, rows: Tensor) -> Tensor:
        preprocess = self.manifest.inputs.preprocess
        return torch.stack(in_threads(lambda row: as_floats(prepare(images[row], preprocess)), rows.tolist()))

    def made_up(self, spatial: Sequence[int]) -> Part:
        """Make up one image's outputs for each member, to try the guard's stages on."""
        column: Column = [self.postprocessor.blank]
        if self.postprocessor.blank is None:
            logits = torch.linspace(-2, 2, self.postprocessor.output_width).view(1, -1, *[1] * len(spatial))
            column = replace(self, kind="logits")._read(logits.repeat(1, 1, *spatial)).outputs[0]
        images = None if self.manifest.encoder is None else torch.zeros(1, *self._image_shape)
        saved = ImageSet("Made-up outputs", ["0"], images, None, (), outputs=(column,) * len(self.manifest.members))
        (part,) = self._batches(saved, [saved.name])
        assert not isinstance(part, Unreadable)
        return part


def _as_set(path: Path | str, entries: Sequence[_SavedImage]) -> tuple[ImageSet, list[str]]:
    ids, sources = [entry.id for entry in entries], [entry.source for entry in entries]
    column = Lazy(_output_of, sources, map_shape=map_shape(each[0] for each in sources if isinstance(each, tuple)))
    return ImageSet(str(path), ids, None, None, (), outputs=(column,)), [entry.file for entry in entries]


def _holds_nan(outputs: Any) -> bool:
    """Say whether there is a NaN or plus infinity. A logit of minus infinity is fine: it is a probability of 0."""
    numbers = (each for each in tree_leaves(outputs) if isinstance(each, Tensor | np.ndarray | np.floating | float))
    return not all(torch.as_tensor(each < math.inf).all() for each in numbers)


def _fingerprints(saved: ImageSet) -> Sequence[int | None]:
    """Masks and boxes in files are known by their truth as well, which a guard does not have."""
    return fingerprints(saved).tolist() if isinstance(saved.outputs[0], Tensor) else [None] * len(saved)


def _readable(saved: ImageSet) -> ImageSet:
    """Return the set without the files that could not be opened."""
    if not isinstance(column := saved.outputs[0], Lazy):
        return saved
    return saved.select([row for row, source in enumerate(column.keys) if not isinstance(source, InputError)])


def _output_of(source: tuple[Column, int] | InputError) -> Any:
    if isinstance(source, InputError):
        raise source
    column, row = source
    return column[row]


def _as_members(sets: Sequence[ImageSet], members: int, blank: Any) -> ImageSet:
    """Join the members' outputs into one set. `blank` fills in for an image that a member's file leaves out."""
    first, names = sets[0], ", ".join(each.name for each in sets)
    if (count := sum(len(each.outputs) for each in sets)) != members:
        raise InputError(f"The guard takes the outputs of {members} members, not {count}: {names}. Give them all.")
    ids = list(dict.fromkeys(name for each in sets for name in each.ids))
    columns: list[Column] = []
    for each in sets:
        if list(each.ids) == ids:
            columns += each.outputs
        elif blank is not None:
            own = {name: (each.outputs[0], row) for row, name in enumerate(each.ids)}
            columns.append(Lazy(_output_of, [own.get(name, ([blank], 0)) for name in ids]))
        else:
            raise InputError(f"{names} differ in their images. An ensemble's members score the same images in order.")
    return replace(first, ids=ids, outputs=tuple(columns))
