"""The masks that a torch Dataset yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.data.formats.dataset import is_indexable
from surefoot.tasks.segmentation.data.encoding import colour_codes
from surefoot.tasks.segmentation.data.masks import picture_values, whole_numbers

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
        values = np.asarray(mask.detach().cpu() if isinstance(mask, Tensor) else mask)
        if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
            values = values[0] if len(values) == 1 else values[..., 0]
        if values.ndim == 3 and values.shape[2] == 3 and values.dtype == np.uint8:
            return colour_codes(values)
        if values.ndim != 2:
            raise InputError(f"{self} has the shape {list(values.shape)}. Yield (image, mask), a class for each pixel.")
        return whole_numbers(values, str(self))


def _mask_in(item: Any) -> Any:
    if isinstance(item, Mapping):
        return next((item[key] for key in _MASK_KEYS if key in item), None)
    return item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
