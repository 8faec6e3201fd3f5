"""What VOC and COCO call each other's classes."""

from collections.abc import Sequence

from surefoot.data.classes import name_key

BACKGROUND_NAMES = {"background", "bg"}
_SYNONYMS = (
    BACKGROUND_NAMES,
    {"aeroplane", "airplane"},
    {"motorbike", "motorcycle"},
    {"sofa", "couch"},
    {"tvmonitor", "tv", "tv/monitor"},
)


def synonyms(classes: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(other for group in _SYNONYMS if name_key(name) in group for other in group) for name in classes]
