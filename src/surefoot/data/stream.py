"""From a set of images to batches on the device: decoded in threads, a step ahead, and only once."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.images import Batch, ImageSet, Preprocess
from surefoot.core.seeds import image_seeds
from surefoot.data.decode import prepare
from surefoot.data.splits import FOLDS, block_count, group_ranks, shuffled_ranks
from surefoot.data.spool import Spool

Piece = tuple[Tensor, Tensor | None, Any]  # positions, pixels as stored, and targets, of images of one size
Item, Result = TypeVar("Item"), TypeVar("Result")

_RESIDENT_BYTES = 2 << 30


@dataclass(frozen=True)
class Feed:
    """A set of images, with all that it takes to turn any of them into a batch."""

    images: ImageSet
    preprocess: Preprocess
    seed: int
    device: torch.device
    batch_size: Callable[[Sequence[int]], int]  # for an image's shape
    spool: Spool | None = None
    sample_size: int | None = None  # of the random part that `batches(sample=True)` yields
    known_folds: dict[str, int] = field(default_factory=dict)  # by id without its suffix: a copy keeps its image's fold

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def key(self) -> str:
        return digest(self.images.key, self.preprocess, self.seed, self.folds)

    @cached_property
    def _ranks(self) -> Tensor:
        return group_ranks(self.images, self.seed, "blocks")

    @cached_property
    def groups(self) -> int:
        return int(self._ranks.max()) + 1

    @cached_property
    def blocks(self) -> Tensor:
        return self._ranks % block_count(self.groups)

    @cached_property
    def folds(self) -> Tensor:
        own = self.blocks % FOLDS
        if not self.known_folds:
            return own
        pairs = zip(self.images.ids, own.tolist(), strict=True)
        return torch.tensor([self.known_folds.get(_stem(name), fold) for name, fold in pairs])

    def folds_by_id(self) -> dict[str, int]:
        return dict(zip(map(_stem, self.images.ids), self.folds.tolist(), strict=True))

    @cached_property
    def seeds(self) -> Tensor:
        return image_seeds(self.seed, self.images.ids)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the first image."""
        _, pixels, _ = self._pieces(torch.zeros(1, dtype=torch.int64))[0]
        return () if pixels is None else tuple(pixels.shape[1:])

    def in_sample(self, size: int | None) -> Tensor:
        if size is None or size >= len(self):
            return torch.ones(len(self), dtype=torch.bool)
        return shuffled_ranks(self.images.ids, self.seed, "part") < size

    def chunks(self, keep: Tensor) -> Iterator[tuple[int, Tensor]]:
        """(fold, positions). A chunk lies within one fold, so that cross-fitting is a matter of which pipeline to call."""
        for fold in range(FOLDS):
            positions = (keep & (self.folds == fold)).nonzero()[:, 0]
            if len(positions):
                yield from ((fold, chunk) for chunk in positions.tensor_split(-(-len(positions) // self._chunk_size)))

    @cached_property
    def _chunk_size(self) -> int:
        return self.batch_size(self.shape)

    @cached_property
    def _plan(self) -> tuple[list[tuple[int, Tensor]], list[tuple[int, Tensor]]]:
        sampled = self.in_sample(self.sample_size)
        return list(self.chunks(sampled)), list(self.chunks(~sampled))

    def batches(self, sample: bool = False) -> Iterator[tuple[int, Batch]]:
        """(fold, batch), the same batches each time."""
        sampled, rest = self._plan
        for fold, pieces in ahead(self._spooled, sampled if sample else sampled + rest):
            yield from ((fold, self._batch(piece)) for piece in pieces)

    def load(self, positions: Tensor) -> list[Batch]:
        """These images, in order, a batch for each run of one size."""
        return [self._batch(piece) for piece in self._pieces(positions)]

    def resident(self) -> Self:
        """The same images decoded once and held in memory, if they fit: for training, which reads them at random."""
        if isinstance(self.images.images, Tensor) and not (self.preprocess.resize or self.preprocess.crop):
            return self
        pieces, size = [], 0
        for positions in torch.arange(len(self)).split(self._chunk_size):
            pieces += self._pieces(positions)
            size = sum(pixels.nbytes for _, pixels, _ in pieces if pixels is not None)
            if size / (int(positions[-1]) + 1) * len(self) > _RESIDENT_BYTES:
                return self
        pixels, targets = (join([piece[column] for piece in pieces]) for column in (1, 2))
        return replace(self, images=replace(self.images, images=pixels, targets=targets), preprocess=Preprocess())

    def _spooled(self, chunk: tuple[int, Tensor]) -> tuple[int, list[Piece]]:
        fold, positions = chunk
        if self.spool is None or self.images.images is None or isinstance(self.images.images, Tensor):
            return fold, self._pieces(positions)
        key = self.key, positions.numpy().tobytes()
        if (pieces := self.spool.get(key)) is None:
            self.spool.put(key, pieces := self._pieces(positions))
        return fold, pieces

    def _pieces(self, positions: Tensor) -> list[Piece]:
        images = self.images.images
        if images is None or isinstance(images, Tensor):
            pixels = None if images is None else prepare(images.index_select(0, positions), self.preprocess)
            return [(positions, pixels, self._targets(positions))]
        decoded = _decoders().map(lambda position: prepare(images[position], self.preprocess), positions.tolist())
        runs = [torch.stack(list(run)) for _, run in groupby(decoded, key=lambda image: (image.shape, image.dtype))]
        parts = positions.split([len(run) for run in runs])
        return [(part, run, self._targets(part)) for part, run in zip(parts, runs, strict=True)]

    def _targets(self, positions: Tensor) -> Any:
        targets = self.images.targets
        if targets is None or isinstance(targets, Tensor):
            return None if targets is None else targets.index_select(0, positions)
        items = list(_decoders().map(targets.__getitem__, positions.tolist()))
        return join([item[None] if isinstance(item, Tensor) else [item] for item in items])

    def _batch(self, piece: Piece) -> Batch:
        positions, pixels, targets = piece
        if pixels is not None:
            pixels = pixels.to(self.device, non_blocking=True)
            pixels = pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()
        targets = targets.to(self.device) if isinstance(targets, Tensor) else targets
        columns = positions, self.blocks[positions], self.seeds[positions]
        return Batch(pixels, targets, *(column.to(self.device) for column in columns))


def join(columns: Sequence[Any]) -> Any:
    """Pieces of a column as one: a tensor if they are tensors that fit together, else a list."""
    if columns[0] is None:
        return None
    if len({(column.shape[1:], column.dtype) if isinstance(column, Tensor) else None for column in columns} | {None}) == 2:
        return torch.cat(list(columns)) if len(columns) > 1 else columns[0]
    return [item for column in columns for item in column]


def ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, working on the next item while the caller works on this one."""
    with ThreadPoolExecutor(1) as worker:
        pending = None
        for item in items:
            pending, ready = worker.submit(function, item), pending
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()


@cache
def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), thread_name_prefix="decode")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name
