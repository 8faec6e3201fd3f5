"""Class names: ImageNet's, and the other names by which a folder may call a class."""

import re
from collections import Counter
from functools import cache

from surefoot.data.classes import numbered

_IMAGENET_CLASSES = 1000


def imagenet_names(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """Return ImageNet's class names, each the first of its synonyms."""
    return tuple(synonyms.partition(",")[0] for _, synonyms in _synsets(subset))


def imagenet_name_of(name: str) -> str:
    """Turn one of ImageNet's WordNet ids, such as n02099601, into its name. Any other text is returned as it is."""
    if not re.fullmatch(r"n\d{8}", name):
        return name
    return dict(_synsets("imagenet-1k")).get(name, name).partition(",")[0]


def with_aliases(names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[tuple[str, ...], ...]]:
    """Return the class names made distinct, and each class's aliases.

    Only ImageNet's classes have aliases: their WordNet ids, and those synonyms that belong to one class only.
    """
    synsets = _matching_synsets(names)
    tags = [wordnet_id for wordnet_id, _ in synsets] or numbered(len(names))
    uses = Counter(name.casefold() for name in names)  # ImageNet has two cranes
    distinct = tuple(
        f"{name} ({tag})" if uses[name.casefold()] > 1 else name for name, tag in zip(names, tags, strict=True)
    )
    others = [dict.fromkeys([wordnet_id, synonyms, *synonyms.split(", ")]) for wordnet_id, synonyms in synsets]
    uses.update(other.casefold() for group in others for other in group)
    return distinct, tuple(tuple(other for other in group if uses[other.casefold()] == 1) for group in others)


def _matching_synsets(names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """Return each class's WordNet id and synonyms if the names are ImageNet's, in order. Bare numbers count too."""
    if len(names) < _IMAGENET_CLASSES:
        return ()
    from timm.data import infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": len(names)})
    synsets = _synsets(subset) if subset else ()
    agreeing = sum(
        name in (str(number), wordnet_id) or name.replace("_", " ").casefold() in synonyms.casefold()
        for number, (name, (wordnet_id, synonyms)) in enumerate(zip(names, synsets, strict=False))
    )
    return synsets if agreeing > 0.9 * len(names) else ()  # lists in circulation reword a few names


@cache
def _synsets(subset: str) -> tuple[tuple[str, str], ...]:
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo(subset).label_descriptions(as_dict=True).items())
