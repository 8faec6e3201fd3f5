"""Turning a set of images into batches for a run, and assigning each image its fold, block and seed."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.allocator import releasing_memory_between
from surefoot.core.columns import join
from surefoot.core.devices import memory_of
from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.images import Batch, Column, ImageSet, Lazy, Preprocess, map_shape
from surefoot.core.predictions import FOLDS, Predictions
from surefoot.core.seeds import image_seeds, reseed
from surefoot.data.batching import decode_and_stack, gather, make_batch, prefetched
from surefoot.data.copies import copies_among
from surefoot.data.decode import prepare
from surefoot.data.formats.dataset import is_dataset
from surefoot.data.splits import block_count, group_ranks, namesakes, subset
from surefoot.data.spool import Spool

# The positions, pixels, targets and original areas of images of one size, on the CPU.
Piece = tuple[Tensor, Tensor | None, Any, Tensor | None]

_RESIDENT_BYTES = 2 << 30
_SMALL_MAP = 1 << 18  # values


class NanCheck:
    """Finds outputs that are NaN or infinite, without waiting for the GPU after each batch."""

    def __init__(self, images: ImageSet) -> None:
        self._images = images
        self._noted: list[tuple[Tensor, Tensor]] = []  # positions, and whether each is faulty

    def checked(self, output: Predictions, batch: Batch) -> Predictions:
        """Check a batch's output.

        On the CPU, a fault raises at once. On a GPU it is only noted, and the faulty numbers are replaced so that later
        steps can run. `settle` then raises.
        """
        logits = output.logits
        if not logits.numel() or (logits.is_cpu and logits.amax() < torch.inf):
            return output
        faulty = ~(logits.flatten(1).amax(1) < torch.inf)
        self._noted.append((batch.positions, faulty if len(faulty) == len(batch) else faulty.any().expand(len(batch))))
        if logits.is_cpu:
            self.settle()
        score = None if output.score is None else output.score.nan_to_num(0)
        return replace(output, logits=logits.nan_to_num(0, 0, -torch.inf), score=score)

    def settle(self) -> None:
        """Raise an InputError that names the images whose outputs were noted as faulty, if there are any."""
        noted, self._noted = self._noted, []
        if not noted:
            return
        positions, faulty = (torch.cat(column).cpu() for column in zip(*noted, strict=True))
        if faulty.any():
            names = some(self._images.ids[position] for position in positions[faulty].unique().tolist())
            raise InputError(f"{self._images.name}: the model's outputs are NaN or infinite. Try it on {names}.")


@dataclass(frozen=True)
class Loader:
    """A set of images, with all that it takes to turn any of them into a batch.

    Each group of images is dealt at random into a block, which is the unit that the bootstrap resamples. Each block
    belongs to one of the folds of cross-fitting.
    """

    images: ImageSet
    preprocess: Preprocess
    seed: int
    device: torch.device
    batch_size: Callable[[Sequence[int]], int]  # gives the batch size for images of a shape
    spool: Spool | None = None  # a scratch file, which keeps decoded images for later passes
    given_folds: Tensor | None = None  # overrides the folds, so that they agree with another set's
    # A set may also be used as two separate parts. No batch then mixes the parts, so that the whole set and its
    # parts have the same batches, and predictions on one serve the others.
    second_part: frozenset[str] = frozenset()  # on the whole set: the ids of its second part
    whole: str = ""  # on a part: the key of the whole set

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def key(self) -> str:
        return digest(self.images.key, self.preprocess, self.seed, self.folds)

    @cached_property
    def group_numbers(self) -> Tensor:
        """The group of each image. Groups are numbered from 0, in a random order."""
        return group_ranks(self.images, self.seed, "blocks")

    @cached_property
    def groups(self) -> int:
        """The number of independent groups."""
        return int(self.group_numbers.max()) + 1

    @cached_property
    def blocks(self) -> Tensor:
        return self.group_numbers % block_count(self.groups)

    @cached_property
    def folds(self) -> Tensor:
        return self.blocks % FOLDS if self.given_folds is None else self.given_folds

    @cached_property
    def seeds(self) -> Tensor:
        return image_seeds(self.seed, self.images.ids)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The first image's (channels, *spatial) after preprocessing, or () beside saved outputs."""
        pixels = self.first().images
        return () if pixels is None else tuple(pixels.shape[1:])

    @cached_property
    def nan_check(self) -> NanCheck:
        """The check on the model's outputs. `batches` raises its faults at the end, before anything is stored."""
        return NanCheck(self.images)

    def random_part(self, most: int) -> Self:
        """Return a loader of at most so many random images, each of which keeps its fold."""
        if len(self) <= most:
            return self
        return self.part(reseed(self.seeds, "part").unique(return_inverse=True)[1] < most)

    def part(self, keep: Tensor) -> Self:
        """Return a loader of the images that these (N,) booleans mark, each of which keeps its fold."""
        return replace(self, images=subset(self.images, keep), given_folds=self.folds[keep])

    def own_part(self, images: ImageSet) -> Self:
        """Return a loader of `images`, which are the first or the second part of this set."""
        fold_of = dict(zip(self.images.ids, self.folds.tolist(), strict=True))
        return replace(
            self, images=images, given_folds=torch.tensor([fold_of[name] for name in images.ids]), whole=self.key
        )

    def with_same_folds(self, images: ImageSet) -> Self:
        """Return a loader of another set. Groups and images that are in both, by content or id, keep their folds."""
        other = replace(self, images=images, given_folds=None, whole="")
        folds = self.folds.tolist()
        pairs = zip(namesakes(images, self.images), other.folds.tolist(), strict=True)
        given = [own if position is None else folds[position] for position, own in pairs]
        for ours, theirs in ((self.images.groups, images.groups), (self.images.digests, images.digests)):
            if ours and theirs:
                fold_of: dict[object, int] = dict(zip(ours, folds, strict=True))
                given = [fold_of.get(mark, fold) for mark, fold in zip(theirs, given, strict=True)]
        if not images.groups:  # copies that differ in name must still share a fold
            for first, *later in copies_among(images.digests):
                for position in later:
                    given[position] = given[first]
        return replace(other, given_folds=torch.tensor(given))

    def batches(self, only: Tensor | None = None) -> Iterator[tuple[int, Batch]]:
        """Yield (fold, batch) pairs, which are the same each time. A batch never mixes folds.

        Args:
            only: (N,) booleans that select the images. By default, all are taken.
        """
        for fold, pieces in releasing_memory_between(prefetched(self._spooled, self.chunks(only), self._is_lazy)):
            yield from ((fold, self._batch(piece)) for piece in pieces)
        self.nan_check.settle()

    def chunks(self, only: Tensor | None = None) -> list[tuple[int, Tensor]]:
        """Return the fold and the positions of the images that `batches` loads at a time."""
        cells = self.folds
        if self.second_part:
            cells = cells + FOLDS * torch.tensor([name in self.second_part for name in self.images.ids])
        if only is not None:
            cells = cells.where(only, -1)
        size = self.batch_size(self.shape or map_shape(self.images.outputs))
        return [
            (cell % FOLDS, chunk)
            for cell, positions in enumerate((cells == cell).nonzero()[:, 0] for cell in range(2 * FOLDS))
            if len(positions)
            for chunk in positions.tensor_split(math.ceil(len(positions) / size))
        ]

    def first(self) -> Batch:
        """Return a batch of the first image alone."""
        return self.load(torch.zeros(1, dtype=torch.int64))[0]

    def load(self, positions: Tensor) -> list[Batch]:
        """Load these images in order. A new batch starts wherever the size changes."""
        return [self._batch(piece) for piece in self._pieces(positions)]

    @cached_property
    def resident(self) -> Self:
        """A loader of the same images for training, which reads them at random.

        If they fit, they are decoded once and kept on the device.
        """
        loader = self._decoded()
        columns = {name: getattr(loader.images, name) for name in ("images", "targets")}
        tensors = {name: column for name, column in columns.items() if isinstance(column, Tensor)}
        if "images" not in tensors or loader.preprocess.changes_size:
            return loader
        if sum(each.nbytes for each in tensors.values()) > memory_of(self.device) / 8:
            return loader
        moved: dict[str, Any] = {name: each.to(self.device) for name, each in tensors.items()}
        return replace(loader, images=replace(loader.images, **moved))

    def _decoded(self) -> Self:
        ready = isinstance(self.images.images, Tensor) and not self.preprocess.changes_size
        if ready or is_dataset(self.images):
            return self
        pieces = []
        for positions in torch.arange(len(self)).split(self.batch_size(self.shape)):
            pieces += self._pieces(positions)
            size = sum(pixels.nbytes for _, pixels, *_ in pieces if pixels is not None)
            if size / (int(positions[-1]) + 1) * len(self) > _RESIDENT_BYTES:
                return self
        pixels, targets = (join([piece[column] for piece in pieces]) for column in (1, 2))
        return replace(self, images=replace(self.images, images=pixels, targets=targets), preprocess=Preprocess())

    @property
    def _is_lazy(self) -> bool:
        return not isinstance(self.images.images, Tensor | None)

    def _spooled(self, chunk: tuple[int, Tensor]) -> tuple[int, list[Piece]]:
        fold, positions = chunk
        if self.spool is None or not self._is_lazy:
            return fold, self._pieces(positions)
        key = self.key, positions.numpy().tobytes()
        if (pieces := self.spool.get(key)) is None:
            self.spool.put(key, pieces := self._pieces(positions))
        return fold, pieces

    def _pieces(self, positions: Tensor) -> list[Piece]:
        images, targets = self.images.images, self.images.targets
        if images is None or isinstance(images, Tensor):
            stacked = None if images is None else prepare(gather(images, positions), self.preprocess)
            return [(positions, stacked, self._gathered(targets, "targets", positions), None)]
        pieces: list[Piece] = []
        areas: dict[int, int] = {}

        def decode(position: int) -> Tensor:
            image = images[position]
            areas[position] = image.shape[1:].numel() if isinstance(image, Tensor) else image.width * image.height
            return prepare(image, self.preprocess)

        for places, pixels in decode_and_stack(decode, positions.tolist()):
            if isinstance(pixels, InputError):
                raise pixels
            part = positions.new_tensor(places)
            pieces.append((part, pixels, gather(targets, part), torch.tensor([areas[at] for at in places])))
        return pieces

    def _gathered(self, column: Column | None, name: Hashable, positions: Tensor) -> Any:
        """Gather a column. Small saved maps and their masks are slow to open one by one, so their batches are kept."""
        are_small = (shape := map_shape(self.images.outputs)) and math.prod(shape) <= _SMALL_MAP
        if self.spool is None or not (are_small and isinstance(column, Lazy) and len(positions) > 1):
            return gather(column, positions)
        key = self.key, name, positions.numpy().tobytes()
        if (values := self.spool.get(key)) is None:
            self.spool.put(key, values := gather(column, positions))
        return values

    def _batch(self, piece: Piece) -> Batch:
        positions, pixels, targets, areas = piece
        blocks, seeds = self.blocks[positions], self.seeds[positions]
        outputs = [self._gathered(column, member, positions) for member, column in enumerate(self.images.outputs)]
        batch = make_batch(self.device, positions, blocks, seeds, pixels=pixels, outputs=outputs, targets=targets)
        return replace(batch, on_host=torch.column_stack([blocks, seeds]), areas=areas)
