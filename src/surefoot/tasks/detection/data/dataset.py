"""A torch Dataset of (image, {"boxes": corners in pixels, "labels": numbers}), as torchvision's detectors train on.

The dict may also hold `masks`, of shape (objects, height, width).
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet
from surefoot.data.formats.dataset import is_indexable
from surefoot.data.limits import MAX_CLASSES
from surefoot.data.sources import open_images
from surefoot.data.threads import in_threads
from surefoot.tasks.detection.boxes import CROWD, Objects
from surefoot.tasks.detection.data.annotations import check_boxes
from surefoot.tasks.detection.shapes import Masks


def yields_boxes(source: Any) -> bool:
    if not (is_indexable(source) and len(source)):
        return False
    item = source[0]
    return isinstance(item, tuple | list) and len(item) > 1 and isinstance(item[1], Mapping) and "boxes" in item[1]


def read(source: Any) -> ImageSet:
    images = open_images(source, labelled=False)
    classes = tuple(map(str, getattr(source, "classes", ()))) or None

    def objects(position: int) -> Objects:
        from torchvision.ops import box_convert

        where = f"{images.name}, item {position}"
        with as_input_error(f"{where} should be an image and a dict of boxes and labels"):
            image, target = source[position][:2]
            layout = getattr(getattr(target["boxes"], "format", None), "name", "xyxy").lower()
            boxes, labels = (torch.as_tensor(target[key]).as_subclass(torch.Tensor) for key in ("boxes", "labels"))
            kinds = torch.as_tensor(target.get("iscrowd", torch.zeros_like(labels))).bool() * CROWD
            table = torch.column_stack([box_convert(boxes.double().view(-1, 4), layout, "xyxy"), labels, kinds])
            masks = Masks.of(torch.as_tensor(target["masks"]).cpu().numpy()) if "masks" in target else None
            if masks and len(masks.codes) != len(table):
                raise ValueError(f"it has {len(masks.codes)} masks for {len(table)} boxes")
        if ((labels < 0) | (labels >= (len(classes or ()) or MAX_CLASSES))).any():
            raise InputError(f"{where} has a label that is not one of its classes. Number them from 0.")
        assert images.images is not None
        shown = image if isinstance(getattr(image, "size", None), tuple) else images.images[position]
        size = (shown.shape[-1], shown.shape[-2]) if isinstance(shown, torch.Tensor) else shown.size
        return Objects(check_boxes(table, Path(where)), size, shapes=masks and masks.scaled(*size))

    return replace(images, targets=in_threads(objects, range(len(images))), classes=classes)
