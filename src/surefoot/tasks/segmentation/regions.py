"""Overlapping regions, each with a sigmoid of its own. A run judges one of them, as a segmenter of two classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, some, unknown_name
from surefoot.data.classes import name_key
from surefoot.tasks.segmentation.options import SegmentationOptions

Regions = tuple[tuple[str, tuple[int, ...]], ...]  # each one's name and its values in a mask, in the outputs' order


@dataclass(frozen=True)
class Region:
    """The region that a run judges. A guard stores it, and so takes the outputs of the whole model."""

    name: str
    number: int  # its place among the model's outputs
    count: int  # how many regions the model has
    inside: tuple[int, ...] = ()  # the values in a mask that make it up; empty if masks have a channel for each region
    outside: tuple[int, ...] = ()  # the values that belong only to other regions, or to none

    @property
    def classes(self) -> tuple[str, str]:
        return "background", self.name

    def check_count(self, shape: Sequence[int], name: str) -> None:
        """Refuse one image's (channels, *spatial) outputs or mask, unless there is a channel for each region."""
        if tuple(shape[:1]) != (self.count,):
            raise InputError(
                f"{name} has the shape {list(shape)}, but there are {self.count} regions. "
                "Its first axis should have a channel for each, and none for the background."
            )

    def of_batch(self, values: Tensor, name: str) -> Tensor:
        """Return its (N, 1, *spatial) part of (N, regions, *spatial) values."""
        self.check_count(values.shape[1:], f"Each of {name}")
        return values[:, self.number, None]

    def of_mask(self, channels: NDArray[Any], name: str) -> NDArray[Any]:
        """Return its channel of one mask. A flat image's channels may come first or last."""
        if channels.ndim == 3 and len(channels) != self.count == channels.shape[2]:
            return channels[..., self.number]
        self.check_count(channels.shape, name)
        return channels[self.number]


def region_of(options: SegmentationOptions, listed: Regions = ()) -> Region | None:
    """Return the region to judge, or None if the classes exclude each other. `listed` are a dataset.json's regions."""
    stated = options.regions
    regions = tuple(stated.items()) if isinstance(stated, dict) else tuple((name, ()) for name in stated) or listed
    if not regions:
        if options.region:
            raise InputError(
                "task.region needs the model's regions, in the order of its outputs. Give each one's values in the "
                "masks, as in --set 'task.regions={whole=[1,2], core=[2]}', or for masks with a channel for each, "
                """their names, as in --set 'task.regions=["whole", "core"]'."""
            )
        return None
    names = [name for name, _ in regions]
    if not options.region and len(names) > 1:
        raise InputError(
            f"The labels are regions that may overlap ({some(names, 12)}), and a run judges one of them. "
            f"""Name it, as in --set 'task.region={names[0]}', and repeat the run for the others."""
        )
    if options.values or options.first:
        raise InputError("task.values and task.first are for classes that exclude each other. Use task.regions alone.")
    keys, wanted = list(map(name_key, names)), name_key(options.region or names[0])
    if wanted not in keys:
        raise unknown_name("region", options.region, names)
    name, inside = regions[number := keys.index(wanted)]
    outside = {0, *(value for _, values in regions for value in values)} - set(inside)
    return Region(name, number, len(regions), inside, tuple(sorted(outside)))


def channel_of(options: SegmentationOptions) -> Region | None:
    """Return the region to judge, if the options say that each mask has a channel for each region."""
    return region_of(options) if options.regions and isinstance(options.regions, tuple) else None
