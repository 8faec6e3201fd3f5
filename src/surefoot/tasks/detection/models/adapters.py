"""Wrappers that give every kind of detector one interface: images in [0, 1] in, and its heads out."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.core.devices import constant, to_cpu, to_device
from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.models.preprocess import normaliser
from surefoot.models.sources.huggingface import (
    Framing,
)
from surefoot.tasks.detection.models.heads import Anchored, FinishedBoxes, Queries, SigmoidQueries
from surefoot.tasks.detection.models.instances import Corners, FinishedInstances, MaskCrops, PackedMasks, RawShapes
from surefoot.tasks.detection.shapes import Shape

_CONTRACT = "A detector returns, for each image, a dict or tuple of boxes (x1, y1, x2, y2 in pixels), scores and labels"


class Detections(NamedTuple):
    """What a detector returned for one image, on the CPU."""

    table: Tensor  # (boxes, 6): upright corners, label and score
    shape: Shape
    details: Tensor  # (boxes, height, width) masks, or the (boxes, 4, 2) corners of oriented boxes

    def masks(self, rows: Iterable[int]) -> Iterator[Tensor]:
        """Yield some of the masks as booleans. They are read as logits if any value is negative."""
        cut = 0 if self.details.numel() and self.details.min() < 0 else 0.5
        return (self.details[row] > cut for row in rows)


class Adapter(nn.Module):
    """Holds a bare detector, without copying it, and the normalisation of its input."""

    def __init__(self, module: nn.Module, preprocess: Preprocess) -> None:
        super().__init__()
        self.module: Any = module
        self.normalise = normaliser(preprocess)

    @property
    def gives(self) -> Shape:
        """What the detector is known to give, before it has been run."""
        return "box"


class SsdAdapter(Adapter):
    """torchvision's SSD and SSDlite, stopped before their score cut-off and NMS."""

    def forward(self, images: Tensor) -> Anchored:
        width, height = self.module.transform.fixed_size
        images = self.normalise(functional.interpolate(images, (height, width), mode="bilinear"))
        maps = self.module.backbone(images)
        maps = list(maps.values()) if isinstance(maps, Mapping) else [maps]
        heads = self.module.head(maps)
        anchors = self.module.anchor_generator._grid_default_boxes([each.shape[-2:] for each in maps], [height, width])
        anchors = to_device(anchors, images.device).expand(images.shape[0], -1, -1)
        return Anchored(heads["cls_logits"], heads["bbox_regression"], anchors)


class TransformerAdapter(Adapter):
    """A Hugging Face detector, with the resizing and padding of its image processor."""

    def __init__(self, module: nn.Module, preprocess: Preprocess, framing: Framing | None) -> None:
        super().__init__(module, preprocess)
        self.framing = framing

    def forward(self, images: Tensor) -> Queries | SigmoidQueries:
        pixels = self.normalise(self.framing.resized(images) if self.framing else images)
        if self.framing and self.framing.canvas:
            logits, boxes = self._on_canvas(pixels, *self.framing.canvas)
        else:
            output = self.module(pixel_values=pixels)
            logits, boxes = output.logits, output.pred_boxes
        spare = logits.shape[-1] - self.module.config.num_labels  # the logit for no object
        if spare not in (0, 1):
            raise InputError("The weights are for another number of classes. State it: model.arguments.num_labels.")
        return (Queries if spare else SigmoidQueries)(logits, boxes)

    def _on_canvas(self, pixels: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Run on images that are padded to a canvas, and rescale the boxes from shares of the canvas to the image."""
        count, _, own_height, own_width = pixels.shape
        margins = 0, width - own_width, 0, height - own_height
        inputs = {"pixel_values": functional.pad(pixels, margins)}
        if "pixel_mask" in inspect.signature(self.module.forward).parameters:
            inputs["pixel_mask"] = functional.pad(pixels.new_ones(count, own_height, own_width).long(), margins)
        output = self.module(**inputs)
        return output.logits, output.pred_boxes * constant([width / own_width, height / own_height] * 2, pixels)


class BlackBoxAdapter(Adapter):
    """Any detector that returns finished boxes. The `most` best of each image are kept.

    `shape` is what it is known to give. With None, its upright boxes are taken whatever else it gives.
    """

    def __init__(self, module: nn.Module, preprocess: Preprocess, most: int, shape: Shape | None = None) -> None:
        super().__init__(module, preprocess)
        self.most, self.shape = most, shape

    def forward(self, images: Tensor) -> FinishedBoxes | FinishedInstances:
        found = read_detections(self.detect(images), len(images))
        if any(len(each.table) and self.shape not in (None, each.shape) for each in found):
            raise InputError(
                "The detector gives masks or oriented boxes for only some images. Return them for every image, as "
                "empty arrays of the same shape where it finds nothing."
            )
        best = [each.table[:, 5].argsort(descending=True, stable=True)[: self.most] for each in found]
        padded = self._padded([each.table[rows] for each, rows in zip(found, best, strict=True)], (6,), -1)
        height, width = images.shape[-2:]
        boxes = FinishedBoxes(padded[..., :4] / torch.tensor([width, height] * 2), padded[..., 4], padded[..., 5])
        if self.shape == "oriented":
            corners = self._padded([each.details[rows] for each, rows in zip(found, best, strict=True)], (4, 2))
            return FinishedInstances(boxes, Corners(corners / torch.tensor([width, height])))
        return FinishedInstances(boxes, self._masks(found, best, height, width)) if self.shape == "mask" else boxes

    def detect(self, images: Tensor) -> Any:
        """Return the detector's own output."""
        return self.module(self.normalise(images))

    def _masks(self, found: Sequence[Detections], best: Sequence[Tensor], height: int, width: int) -> RawShapes:
        bits = torch.zeros(len(found), self.most, width, math.ceil(height / 8), dtype=torch.uint8)
        for into, each, rows in zip(bits, found, best, strict=True):
            if len(rows) and each.details.shape[1:] != (height, width):
                raise InputError(
                    f"The detector gave masks of {'×'.join(map(str, each.details.shape[1:]))} for an image of "
                    f"{height}×{width}. Return them at the image's size (in Ultralytics, retina_masks=True)."
                )
            for place, mask in enumerate(each.masks(rows.tolist())):
                into[place] = PackedMasks.packed(mask)
        return PackedMasks(bits, torch.full((len(found),), height))

    def _padded(self, parts: Sequence[Tensor], shape: Sequence[int], filling: float = 0) -> Tensor:
        padded = torch.full((len(parts), self.most, *shape), float(filling))
        for into, part in zip(padded, parts, strict=True):
            into[: len(part)] = part.view(-1, *shape)
        return padded


class MaskRcnnAdapter(BlackBoxAdapter):
    """torchvision's Mask R-CNN, stopped before it pastes each of its small masks into an image of floats."""

    def detect(self, images: Tensor) -> Any:
        def hide_masks(module: nn.Module, inputs: Any, output: Any) -> None:
            for found in output[0]:
                found["crops"] = found.pop("masks")

        with self.module.roi_heads.register_forward_hook(hide_masks):
            return [found | {"masks": found["crops"]} for found in super().detect(images)]

    def _masks(self, found: Sequence[Detections], best: Sequence[Tensor], height: int, width: int) -> RawShapes:
        crops = [each.details[rows] for each, rows in zip(found, best, strict=True)]
        return MaskCrops(self._padded(crops, crops[0].shape[1:]))


def read_detections(output: Any, images: int) -> list[Detections]:
    """Check a detector's finished output, and return that of each image."""
    if not isinstance(output, list | tuple) or len(output) != images:
        raise InputError(f"{_CONTRACT}, but this one returned a {type(output).__name__} for {images} image(s).")
    read = []
    for found in to_cpu(output):
        try:
            read.append(_detections(found))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{_CONTRACT}, but this one's cannot be read so ({error}).") from error
        table = read[-1].table
        if not (table.isfinite().all() and ((table[:, 5] >= 0) & (table[:, 5] <= 1)).all()):
            raise InputError(f"{_CONTRACT}, but this one gave NaN, or a score outside [0, 1].")
        if (table[:, 2:4] < table[:, :2]).any():
            raise InputError(f"{_CONTRACT}, but this one gave a box with x2 < x1 or y2 < y1. Are those its sizes?")
    return read


def _detections(found: Any) -> Detections:
    if isinstance(found, Mapping):
        found = found["boxes"], found["scores"], found["labels"], found.get("masks")
    *parts, masks = found if len(found) == 4 else (*found, None)
    boxes, scores, labels = (torch.as_tensor(part).detach().cpu().float() for part in parts)
    shape: Shape = "box"
    details = boxes[:0]
    if boxes.shape[1:] == (5,):
        raise InputError(
            "The detector gave 5 numbers a box, so it seems to give oriented (rotated) boxes, whose angles libraries "
            "measure in different ways. Return each one's four corners, as (boxes, 4, 2)."
        )
    if boxes.shape[1:] in ((8,), (4, 2)):
        shape, details = "oriented", boxes.reshape(-1, 4, 2)
        boxes = torch.cat(details.aminmax(dim=1), dim=1)
    elif masks is not None:
        shape, details = "mask", torch.as_tensor(masks).detach()
        details = details.reshape(len(scores), *details.shape[-2:]) if details.dim() > 1 else details
        if len(scores) and details.dim() < 3:
            raise ValueError("masks should be (boxes, height, width)")
    table = torch.cat([boxes.reshape(len(scores), 4), labels[:, None], scores[:, None]], dim=1)
    return Detections(table, shape, details)
