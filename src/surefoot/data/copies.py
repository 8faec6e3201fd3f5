"""Identical images are one piece of evidence, so they count as one group, together with any groups they belong to."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from surefoot.core.digest import digest
from surefoot.core.images import ImageSet

# An image that this many groups share is filler, such as a blank slice, if few of the distinct images are like that.
_FILLER_GROUPS, _FILLER_SHARE = 5, 0.05


def repeated(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of each key that occurs more than once."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return [each for each in positions.values() if len(each) > 1]


def copies_among(digests: Sequence[bytes]) -> list[list[int]]:
    """The positions of each image that occurs more than once."""
    return [] if len(set(digests)) == len(digests) else repeated(digests)


def filler_among(groups: Sequence[str], digests: Sequence[bytes]) -> list[list[int]]:
    """The copies that many groups share. They do not show that those groups are one, and must not join them all."""
    shared = [each for each in copies_among(digests) if len({groups[position] for position in each}) >= _FILLER_GROUPS]
    return shared if len(shared) <= _FILLER_SHARE * len(set(digests)) else []


def linked_groups(groups: Sequence[str], digests: Sequence[bytes], ignore_filler: bool) -> Sequence[str]:
    """Each image's group, where groups that share an image have become one and go by the first of their names.

    Args:
        groups: Each image's group, or its id if it has none.
        digests: Each image's digest, or nothing if they are not known.
        ignore_filler: Whether to pass over the copies that `filler_among` finds. This is for groups that a user gave.
    """
    if not (copies := copies_among(digests)):
        return groups
    filler = {each[0] for each in filler_among(groups, digests)} if ignore_filler else set()
    parents = {name: name for name in groups}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for positions in copies:
        if positions[0] not in filler:
            roots = {root(groups[position]) for position in positions}
            parents |= dict.fromkeys(roots, min(roots))
    return [root(name) for name in groups]


def groups_of(images: ImageSet) -> Sequence[str]:
    """The independent unit that each image belongs to. Splits, folds, intervals and promises all count these."""
    return linked_groups(images.groups or images.ids, images.digests, ignore_filler=bool(images.groups))


def labels_at(images: ImageSet, positions: Sequence[int]) -> list[str]:
    """A digest of the class, mask or boxes of each of these images."""
    return [] if images.targets is None else [digest(images.targets[position]) for position in positions]
