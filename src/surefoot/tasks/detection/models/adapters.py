"""Wrappers that give every kind of detector one interface: images in [0, 1] in, and its heads out."""

import inspect
from collections.abc import Mapping
from typing import Any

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
from surefoot.tasks.detection.unsupported import oriented_error

_CONTRACT = "A detector returns, for each image, a dict or tuple of boxes (x1, y1, x2, y2 in pixels), scores and labels"


class Adapter(nn.Module):
    """Holds a bare detector, without copying it, and the normalisation of its input."""

    def __init__(self, module: nn.Module, preprocess: Preprocess) -> None:
        super().__init__()
        self.module: Any = module
        self.normalise = normaliser(preprocess)


class SsdAdapter(Adapter):
    """torchvision's SSD and SSDlite, stopped before their score cut-off and NMS."""

    def forward(self, images: Tensor) -> Anchored:
        width, height = self.module.transform.fixed_size
        images = self.normalise(functional.interpolate(images, (height, width), mode="bilinear"))
        maps = self.module.backbone(images)
        maps = list(maps.values()) if isinstance(maps, Mapping) else [maps]
        heads = self.module.head(maps)
        anchors = self.module.anchor_generator._grid_default_boxes([each.shape[-2:] for each in maps], [height, width])
        anchors = to_device(anchors, images.device).expand(len(images), -1, -1)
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
    """Any detector that returns finished boxes. The `most` best of each image are kept."""

    def __init__(self, module: nn.Module, preprocess: Preprocess, most: int) -> None:
        super().__init__(module, preprocess)
        self.most = most

    def forward(self, images: Tensor) -> FinishedBoxes:
        tables = read_boxes(self.module(self.normalise(images)), len(images))
        padded = torch.full((len(images), self.most, 6), -1.0)
        for into, table in zip(padded, tables, strict=True):
            best = table[table[:, 5].argsort(descending=True, stable=True)[: self.most]]
            into[: len(best)] = best
        height, width = images.shape[-2:]
        return FinishedBoxes(padded[..., :4] / torch.tensor([width, height] * 2), padded[..., 4], padded[..., 5])


def read_boxes(output: Any, images: int) -> list[Tensor]:
    """Check a detector's finished output, and return a (boxes, 6) tensor of corners, label and score an image."""
    if not isinstance(output, list | tuple) or len(output) != images:
        raise InputError(f"{_CONTRACT}, but this one returned a {type(output).__name__} for {images} image(s).")
    tables = []
    for found in to_cpu(output):
        try:
            parts = [found[key] for key in ("boxes", "scores", "labels")] if isinstance(found, Mapping) else found
            boxes, scores, labels = (torch.as_tensor(part).detach().cpu().float() for part in parts)
            if boxes.shape[1:] in ((5,), (8,), (4, 2)):
                raise oriented_error(f"The detector gave {boxes.shape[1:].numel()} numbers a box, so it seems to give")
            table = torch.cat([boxes.reshape(len(scores), 4), labels[:, None], scores[:, None]], dim=1)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{_CONTRACT}, but this one's cannot be read so ({error}).") from error
        if not (table.isfinite().all() and ((scores >= 0) & (scores <= 1)).all()):
            raise InputError(f"{_CONTRACT}, but this one gave NaN, or a score outside [0, 1].")
        if (table[:, 2:4] < table[:, :2]).any():
            raise InputError(f"{_CONTRACT}, but this one gave a box with x2 < x1 or y2 < y1. Are those its sizes?")
        tables.append(table)
    return tables
