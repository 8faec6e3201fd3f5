"""A set of images, how they are prepared for a network, and a batch of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.devices import to_device
from surefoot.core.digest import OPTIONAL, checksums, digest

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


@dataclass(frozen=True)
class Preprocess:
    """The steps from a decoded image to a network's input: resize, centre crop and, after any shift, normalise."""

    resize: int | tuple[int, int] | None = None  # the shorter side, or (height, width)
    crop: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    channels: int | None = None  # None keeps each image's own
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bands: tuple[int, ...] | None = field(default=None, metadata=OPTIONAL)  # the file's bands to take, counted from 1
    # Whether half of an odd crop margin is rounded down. If not, it is rounded to even, as torchvision does.
    crop_rounds_down: bool = field(default=False, metadata=OPTIONAL)
    any_range: bool = field(default=False, metadata=OPTIONAL)  # files of floats may hold values outside [0, 1]
    bgr: bool = field(default=False, metadata=OPTIONAL)  # red and blue are swapped last, so `mean` and `std` are RGB
    # Where `resize` is the shorter side: the most that the longer side may be, and what both are then rounded up to.
    longest_side: int | None = field(default=None, metadata=OPTIONAL)
    side_multiple: int = field(default=1, metadata=OPTIONAL)

    @property
    def normalises(self) -> bool:
        return set(self.mean) != {0} or set(self.std) != {1}

    @property
    def changes_size(self) -> bool:
        return bool(self.resize or self.crop)

    def unnormalised(self, images: Tensor) -> Tensor:
        """Undo the normalisation of (..., channels, height, width) images."""
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return torch.addcmul(mean, images, std)

    def describe(self) -> str:
        """List the steps in words, for the report."""
        steps = [f"bands {', '.join(map(str, self.bands))}"] if self.bands else []
        if isinstance(self.resize, int):
            steps.append(f"shorter side resized to {self.resize} ({self.interpolation})")
            steps += [f"longer side at most {self.longest_side}"] if self.longest_side else []
            steps += [f"both stretched to a multiple of {self.side_multiple}"] if self.side_multiple > 1 else []
        elif self.resize:
            steps.append(f"resized to {self.resize[0]}×{self.resize[1]} ({self.interpolation})")
        if self.crop:
            steps.append(f"centre crop of {self.crop[0]}×{self.crop[1]}")
        mean, std = ("/".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        steps.append(f"mean {mean}, std {std}" if self.normalises else "no fixed mean and std")
        return ", ".join([*steps, "then from RGB to BGR"] if self.bgr else steps)


def in_network_order(images: Tensor, bgr: bool) -> Tensor:
    """Swap red and blue if `bgr` is set, and leave any further bands in place. Applying it twice changes nothing."""
    return torch.cat([images[..., :3, :, :].flip(-3), images[..., 3:, :, :]], -3) if bgr else images


@dataclass(frozen=True)
class Lazy:
    """A sequence whose items are read when asked for, from any thread. `read` should be picklable."""

    read: Callable[[Any], Any]
    keys: Sequence[Any]
    slow: bool = False  # the items are saved outputs that take long to read, so they are cached in the scratch file
    file_of: Callable[[Any], Path] | None = None  # gives a key's file, if each item has a file of its own
    map_shape: tuple[int, ...] = ()  # (classes, *spatial), if the items are saved maps that all have this shape

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Any:
        return self.read(self.keys[position])


Column = Tensor | Lazy | Sequence[Any]


@dataclass(frozen=True, eq=False)
class Metadata:
    """The columns of a user's table that describe each image, such as its site. `--by` makes slices from them."""

    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # each is (N,) numbers or text
    unused: tuple[str, ...] = ()  # the columns that were not read as ids, labels, groups or outputs

    def select(self, positions: Sequence[int] | NDArray[Any]) -> Self:
        return replace(self, columns={name: values.take(positions) for name, values in self.columns.items()})

    def __or__(self, other: "Metadata") -> "Metadata":
        return Metadata({**self.columns, **other.columns}, tuple(dict.fromkeys((*self.unused, *other.unused))))


@dataclass(frozen=True)
class ImageSet:
    """Images with what is known about them. Every column has one entry for each image."""

    name: str  # how messages refer to it: usually its path
    ids: Sequence[str]  # unique, and the same wherever the set is stored
    images: Column | None  # PIL images, Bands, or (channels, *spatial) tensors; None beside saved outputs
    targets: Column | None  # only the task knows what these are; None when unlabelled
    digests: Sequence[bytes]  # equal for copies of an image; empty where that cannot be known
    classes: tuple[str, ...] | None = None  # what the targets' class numbers mean; None if they are bare numbers
    groups: Sequence[str] | None = None  # images of one group (a patient, say) are never split apart
    target_digest: str = ""  # hashes what `digests` does not: lazy targets and outputs, a Dataset's transform
    preprocess: Preprocess | None = None  # set where the data itself says how it is prepared, as a Dataset does
    kinds: Sequence[str] | None = None  # the labels of out-of-distribution images, used only in the report
    outputs: tuple[Column, ...] = ()  # saved by one model or several, in place of the images
    metadata: Metadata = field(default_factory=Metadata, compare=False)  # not in `key`, since no network sees it
    # What a guard found out on opening a classifier's saved outputs: their `precision`, and the `floor` that it gave
    # them. `blurs_novelty` says that rounding has changed their novelty, which the drift test then leaves out.
    reading: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def key(self) -> str:
        """The set's key in the cache. It changes whenever an image, target, id or group does."""
        outputs = [checksums(column) if isinstance(column, Tensor) else column for column in self.outputs]
        loaded = [column for column in (self.targets, *outputs) if not isinstance(column, Lazy)]
        names = ["\0".join(column) for column in (self.ids, self.groups or ())]
        return digest(names, b"".join(self.digests), loaded, self.target_digest)

    @cached_property
    def group_orders(self) -> dict[tuple[int, str], Tensor]:
        """What `group_ranks` has found for this set, by its seed and purpose. Hashing every name again is slow."""
        return {}

    def select(self, positions: Sequence[int]) -> Self:
        """Return the images at these positions as a set of their own."""
        columns = ("ids", "images", "targets", "digests", "groups", "kinds")
        outputs = tuple(_take(column, positions) for column in self.outputs)
        taken = {name: _take(getattr(self, name), positions) for name in columns}
        return replace(self, outputs=outputs, metadata=self.metadata.select(positions), **taken)


def map_shape(columns: Iterable[Column]) -> tuple[int, ...]:
    """Return the (classes, *spatial) of all the saved maps in these columns, or () if they differ or are no maps."""

    def of(column: Column) -> tuple[int, ...]:
        if isinstance(column, Tensor):
            return tuple(column.shape[1:]) if column.dim() > 2 else ()
        return column.map_shape if isinstance(column, Lazy) else ()

    shapes = set(map(of, columns))
    return shapes.pop() if len(shapes) == 1 else ()


def _take(column: Column | None, positions: Sequence[int]) -> Any:
    if column is None or len(column) == 0:
        return column
    if isinstance(column, Tensor):
        return column.index_select(0, torch.as_tensor(positions, dtype=torch.int64, device=column.device))
    if isinstance(column, Lazy):
        return replace(column, keys=_take(column.keys, positions))
    return [column[position] for position in positions]


@dataclass(frozen=True)
class Batch:
    """Images of one size, on the device. A set of mixed sizes simply yields more batches.

    Positions stay on the CPU, and so do targets such as masks and boxes, so that reading them never waits for a GPU.
    """

    images: Tensor | None  # (N, channels, *spatial) floats, not yet normalised; None beside saved outputs
    targets: Any  # stacked where they are tensors of one shape, else a list; None when unlabelled
    positions: Tensor  # of the images in their ImageSet
    blocks: Tensor  # each image's block; the bootstrap resamples whole blocks, and a group is never split
    seeds: Tensor  # one for each image, from which all its random numbers derive
    outputs: tuple[Any, ...] | None = None  # each model's saved outputs, stacked as the targets are
    on_host: Tensor | None = None  # (N, 2): a copy of the blocks and the seeds
    areas: Tensor | None = None  # on the CPU: each image's pixels before any resizing, where it was decoded by itself
    autocast: torch.dtype | None = None  # networks and encoders may compute in it, but they still return float32

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def places(self) -> tuple[Tensor, Tensor]:
        """The positions and the blocks, both on the device, as a task's outcomes need them."""
        return to_device(self.positions, self.blocks.device), self.blocks

    def on_device_of(self, answers: Tensor) -> Self:
        """Return the batch with its blocks and seeds on the device of `answers`.

        A detector's boxes are on the CPU even when its network is on a GPU.
        """
        if self.on_host is None or not answers.is_cpu:
            return self
        return replace(self, blocks=self.on_host[:, 0], seeds=self.on_host[:, 1])

    def select(self, places: Tensor) -> Self:
        """Return the images at these places in the batch, which are given on the CPU."""

        def taken(column: Any) -> Any:
            if isinstance(column, Tensor):
                return column.index_select(0, to_device(places, column.device))
            return _take(column, places.tolist())

        columns = {name: taken(column) for name, column in vars(self).items() if name not in ("outputs", "autocast")}
        return replace(self, outputs=self.outputs and tuple(map(taken, self.outputs)), **columns)

    def in_blocks(self, blocks: Tensor) -> Self:
        """Return the batch with other blocks, which are given on the CPU."""
        on_host = None if self.on_host is None else torch.column_stack([blocks, self.on_host[:, 1]])
        return replace(self, blocks=to_device(blocks, self.blocks.device), on_host=on_host)

    def __getitem__(self, part: slice) -> Self:
        assert self.outputs is None  # only training cuts batches
        return replace(self, **{name: value[part] for name, value in vars(self).items() if value is not None})
