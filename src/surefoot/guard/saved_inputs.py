"""From the saved outputs that a guard without a model is called with to batches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.images import Batch, Column, ImageSet
from surefoot.data.saved.logits import Kind
from surefoot.data.stream import gather
from surefoot.guard.inputs import Opened, Part
from surefoot.guard.manifest import Manifest
from surefoot.tasks.serving import Origin, Serving


@dataclass(frozen=True)
class SavedReader:
    manifest: Manifest
    serving: Serving[Any]
    device: torch.device

    def outputs(self, given: Any, kind: Kind | None) -> Opened:
        """Several files are an ensemble's members if the guard has several, and otherwise more images."""
        members, dimensions = len(self.manifest.members), len(self.manifest.inputs.shape) - 1
        listed = isinstance(given, list | tuple) and given
        several = listed and (isinstance(given[0], str | os.PathLike) or (members > 1 and len(given) == members))
        sets = [self.serving.open_outputs(each, kind, dimensions) for each in (given if several else [given])]
        if members > 1:
            sets = [_as_members(sets, members, self.serving.blank)]
        if not sum(map(len, sets)):
            raise InputError("The guard was given no outputs.")
        files = [self.serving.files_of(each, among_others=len(sets) > 1) for each in sets]
        batches = (part for pair in zip(sets, files, strict=True) for part in self._saved(*pair))
        return Opened([file for names in files for file in names], batches)

    def _saved(self, saved: ImageSet, files: list[str]) -> Iterator[Part]:
        for rows in torch.arange(len(saved)).split(self.serving.task.batch_size(())) if len(saved) else ():
            columns = (gather(column, rows) for column in saved.outputs[: len(self.manifest.members)])
            outputs = tuple(each.to(self.device) if isinstance(each, Tensor) else each for each in columns)
            positions = torch.arange(len(rows), device=self.device)
            origins = [Origin(files[row]) for row in rows.tolist()]
            yield Batch(None, None, positions, positions, positions, outputs), origins


def _as_members(sets: Sequence[ImageSet], members: int, blank: Any) -> ImageSet:
    first, names = sets[0], ", ".join(each.name for each in sets)
    if (count := sum(len(each.outputs) for each in sets)) != members:
        raise InputError(f"The guard takes the outputs of {members} members, not {count}: {names}. Give them all.")
    ids = list(dict.fromkeys(name for each in sets for name in each.ids))
    columns: list[Column] = []
    for each in sets:
        if list(each.ids) == ids:
            columns += each.outputs
        elif blank is not None:
            own = {name: each.outputs[0][row] for row, name in enumerate(each.ids)}
            columns.append([own.get(name, blank) for name in ids])
        else:
            raise InputError(f"{names} differ in their images. An ensemble's members score the same images in order.")
    return replace(first, ids=ids, outputs=tuple(columns))
