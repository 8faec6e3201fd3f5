"""The adapter for YOLO: it letterboxes the images, and gives the heads back in shares of each image."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from surefoot.core.devices import constant
from surefoot.core.images import Preprocess
from surefoot.models.letterbox import Letterbox, Window
from surefoot.tasks.detection.models.adapters import Adapter
from surefoot.tasks.detection.models.heads import Cells, EndToEndCells
from surefoot.tasks.detection.models.instances import Corners, Prototypes, ShapedHeads
from surefoot.tasks.detection.shapes import Shape

SHAPES: dict[str, Shape] = {"segment": "mask", "obb": "oriented"}  # by the name of the task in Ultralytics

_CORNER_SIGNS = ((1, 1), (1, -1), (-1, -1), (-1, 1))


class YoloAdapter(Adapter):
    """A `YoloNetwork`. With `masks` off, a segmentation model gives only its boxes."""

    def __init__(self, module: nn.Module, preprocess: Preprocess, letterbox: Letterbox, masks: bool) -> None:
        super().__init__(module, preprocess)
        self.letterbox, self.masks = letterbox, masks

    @property
    def gives(self) -> Shape:
        return SHAPES.get(self.module.design.kind, "box")

    def forward(self, images: Tensor) -> Cells | EndToEndCells | ShapedHeads:
        canvas, window = self.letterbox(images)
        output = self.module(self.normalise(canvas))
        boxes, shapes = in_shares(output, window, self.masks)
        heads = (EndToEndCells if self.module.design.end_to_end else Cells)(output["logits"], boxes)
        return heads if shapes is None else ShapedHeads(heads, shapes)


def in_shares(output: Mapping[str, Tensor], window: Window, masks: bool) -> tuple[Tensor, Corners | Prototypes | None]:
    """Return the upright boxes, as centres and sizes, and any masks or oriented boxes, all in shares of the image.

    Args:
        output: The `boxes` and any `angles`, `coefficients` and `prototypes`, as a `YoloNetwork` gives them.
        window: Where the image lies on the canvas that the network was given.
        masks: Whether masks are wanted.
    """
    boxes = output["boxes"]
    sizes = boxes[..., 2:].clamp(min=0)  # YOLO26 can give a weak box a negative side
    origin, sides = constant([window.left, window.top], boxes), constant([window.width, window.height], boxes)
    centres = (boxes[..., :2] - origin) / sides
    if "angles" in output:
        along, across = (sizes[..., None, :] / 2 * constant(_CORNER_SIGNS, boxes)).unbind(-1)
        cos, sin = output["angles"].cos(), output["angles"].sin()
        reach = torch.stack([along * cos - across * sin, along * sin + across * cos], -1) / sides
        return torch.cat([centres, 2 * reach.amax(-2)], -1), Corners(centres[..., None, :] + reach)
    shares = torch.cat([centres, sizes / sides], -1)
    if not masks or "prototypes" not in output:
        return shares, None
    region = constant(window.region, boxes).repeat(boxes.shape[0], 1)
    return shares, Prototypes(output["coefficients"], output["prototypes"], region)
