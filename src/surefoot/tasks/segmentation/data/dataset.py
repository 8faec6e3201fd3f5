"""The masks that a torch Dataset yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from surefoot.data.formats.dataset import is_indexable
from surefoot.tasks.segmentation.data.masks import flat_values, picture_values

_MASK_KEYS = ("mask", "masks", "label", "labels", "segmentation", "seg", "annotation", "target")


def yields_masks(source: Any) -> bool:
    if not (is_indexable(source) and len(source)):
        return False
    mask = _mask_in(source[0])
    return isinstance(mask, Image.Image) or sum(side > 4 for side in getattr(mask, "shape", ())) >= 2


@dataclass(frozen=True)
class DatasetMask:
    dataset: Any
    position: int

    def __str__(self) -> str:
        return f"The mask of item {self.position}"

    def values(self) -> NDArray[Any]:
        mask = _mask_in(self.dataset[self.position])
        if isinstance(mask, Image.Image):
            return picture_values(mask, str(self))
        return flat_values(np.asarray(mask.detach().cpu() if isinstance(mask, Tensor) else mask), str(self))


def _mask_in(item: Any) -> Any:
    if isinstance(item, Mapping):
        return next((item[key] for key in _MASK_KEYS if key in item), None)
    return item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
