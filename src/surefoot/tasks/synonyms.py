"""The classes that VOC and COCO name differently."""

from collections.abc import Collection, Sequence

from surefoot.data.classes import join_names, name_key

BACKGROUND_NAMES = {"background", "bg"}
_SYNONYMS = (
    BACKGROUND_NAMES,
    {"aeroplane", "airplane"},
    {"motorbike", "motorcycle"},
    {"sofa", "couch"},
    {"tvmonitor", "tv", "tv/monitor"},
)


def join_classes(
    names: Sequence[str], classes: Sequence[str], source: str, used: Collection[int] = ()
) -> tuple[list[int], tuple[str, ...]]:
    """Match names to classes as `join_names` does, allowing these synonyms. Only the names at `used` must match."""
    synonyms = [tuple(other for group in _SYNONYMS if name_key(name) in group for other in group) for name in classes]
    return join_names(names, classes, synonyms, source, used)
