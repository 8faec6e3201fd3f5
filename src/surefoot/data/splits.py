"""Dividing a set by group: into blocks and folds, a held-out share, or a random sample.

The division depends on the images' ids and the seed, never on the order of the images.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from surefoot.core.images import ImageSet
from surefoot.core.seeds import image_seeds
from surefoot.data.copies import groups_of, linked_groups

MOST_BLOCKS = 200  # resampling this many blocks estimates a standard error to within 5%


def block_count(groups: int) -> int:
    return min(groups, MOST_BLOCKS)


def shuffled_ranks(names: Sequence[str], seed: int, purpose: str) -> Tensor:
    """Return each name's place in a random order of the distinct names. Each `purpose` has its own order."""
    return torch.from_numpy(np.unique(image_seeds(seed, names, purpose).numpy(), return_inverse=True)[1])


def group_ranks(images: ImageSet, seed: int, purpose: str) -> Tensor:
    """Return the place of each image's group in a random order of the groups. Identical images share a group."""
    if (seed, purpose) not in images.group_orders:
        images.group_orders[seed, purpose] = shuffled_ranks(groups_of(images), seed, purpose)
    return images.group_orders[seed, purpose].clone()


def has_stated_groups(images: ImageSet) -> bool:
    """Say whether the user put several images into one group. Copies of an image that were found do not count."""
    return images.groups is not None and 0 < len(set(images.groups)) < len(images)


def hold_out(images: ImageSet, share: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """Split off about `share` of the groups, and return (the rest, those). Each side gets a group if there are two."""
    ranks = group_ranks(images, seed, "hold out")
    groups = int(ranks.max()) + 1
    held = ranks < min(max(1, round(share * groups)), groups - 1)
    return subset(images, ~held), subset(images, held)


def sample(images: ImageSet, most: int | None, seed: int) -> ImageSet:
    """Take at most so many images at random. The first ones would not do, since files are often sorted by class."""
    if most is None or len(images) <= most:
        return images
    order = shuffled_ranks([without_suffix(name) for name in images.ids], seed, "sample").argsort(stable=True)
    return images.select(sorted(order[:most].tolist()))


def without_suffix(name: str) -> str:
    """Remove the file suffix from an id, so that a copy in another format has the same one."""
    return re.sub(r"\.[A-Za-z]\w{1,3}$", "", name)


def found_in(images: ImageSet, other: ImageSet) -> Tensor:
    """Say which images overlap with the other set: by content, by group, or by a copy within their group."""
    digests, groups = set(other.digests), set(other.groups or ())
    found = torch.zeros(len(images), dtype=torch.bool)
    for column, seen in ((images.digests, digests), (images.groups, groups)):
        if column:
            found |= torch.tensor([item in seen for item in column])
    if images.groups and images.digests and other.digests and found.any():
        names = [*images.groups, *(other.groups or [f"\0{name}" for name in other.ids])]
        linked = linked_groups(names, [*images.digests, *other.digests], ignore_filler=True)
        theirs = set(linked[len(images) :])
        found |= torch.tensor([name in theirs for name in linked[: len(images)]])
    return found


def namesakes(images: ImageSet, other: ImageSet) -> list[int | None]:
    """For each image, the position in the other set of the one with its name, which it may be a shifted copy of.

    The format may differ. So may the folders, as long as what is left of the path names one image in each set.
    """
    exact = {name: position for position, name in enumerate(other.ids)}
    ours, theirs = (list(map(without_suffix, each.ids)) for each in (images, other))
    position_of = {name: position for position, name in enumerate(theirs)}
    found = [exact.get(name, position_of.get(bare)) for name, bare in zip(images.ids, ours, strict=True)]
    for parts in (2, 1) if any("/" in name for name in (*ours, *theirs)) else ():
        ours, theirs = (["/".join(name.split("/")[-parts:]) for name in each] for each in (ours, theirs))
        uses = Counter(ours) | Counter(theirs)
        position_of = {name: position for position, name in enumerate(theirs) if uses[name] == 1}
        found = [position_of.get(name) if each is None else each for name, each in zip(ours, found, strict=True)]
    return found


def same_names(images: ImageSet, other: ImageSet) -> Tensor:
    """Say which images have the name of one in the other set, as a shifted copy of it would."""
    return torch.tensor([position is not None for position in namesakes(images, other)])


def with_groups_of(images: ImageSet, originals: ImageSet) -> ImageSet:
    """Give shifted copies that have no groups those of their originals, since they show the same patients, say.

    Row numbers count as names only between sets of one size.
    """
    if images.groups or not originals.groups or (images.ids[0] == "0" and len(images) != len(originals)):
        return images
    pairs = zip(images.ids, namesakes(images, originals), strict=True)
    groups = [name if position is None else originals.groups[position] for name, position in pairs]
    return images if groups == list(images.ids) else replace(images, groups=groups)


def subset(images: ImageSet, keep: Tensor) -> ImageSet:
    """Return the images for which the (N,) booleans `keep` are true."""
    return images if keep.all() else images.select(keep.nonzero()[:, 0].tolist())
