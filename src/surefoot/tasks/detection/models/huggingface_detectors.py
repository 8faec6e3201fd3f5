"""Hugging Face's detectors, and how their processors prepare an image."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from surefoot.models.sources.huggingface import find_processor, huggingface_card
from surefoot.models.sources.source import Card


@dataclass(frozen=True)
class Framing:
    """A resize and a padding that depend on the image's shape."""

    rule: Literal["edges", "within", "exactly"]
    sides: tuple[int, int]  # the shorter side and the longest, for edges; otherwise a height and a width
    step: int = 1  # each side is cut down to a multiple of this
    canvas: tuple[int, int] | None = None  # the image lies in its top left corner

    def describe(self) -> str:
        wording = {
            "edges": "a shorter side of {} and a longer of at most {}",
            "within": "fit {}×{}",
            "exactly": "{}×{}",
        }
        padding = ", and padded to {}×{}".format(*self.canvas) if self.canvas else ""
        return f"resized to {wording[self.rule].format(*self.sides)}{padding}"

    def resized(self, images: Tensor) -> Tensor:
        """To the very pixels of the processor, which works in 8 bits."""
        from torchvision.transforms.v2.functional import resize
        from transformers.image_transforms import get_size_with_aspect_ratio

        (height, width), size = images.shape[-2:], self.sides
        if self.rule == "edges":
            size = get_size_with_aspect_ratio((height, width), *self.sides)
        elif self.rule == "within":
            scale = min(self.sides[0] / height, self.sides[1] / width)
            size = int(height * scale), int(width * scale)
        stepped = [max(self.step, side - side % self.step) for side in size]
        return resize((images * 255).round().clamp(0, 255).byte(), stepped) / 255


def framing_of(config: Any) -> Framing | None:
    """None where a plain resize does it all, or the model was saved without a processor."""
    if (processor := find_processor(config)) is None or not processor.do_resize:
        return None
    size, padded = dict(processor.size), processor.pad_size if processor.do_pad else None
    canvas = (padded["height"], padded["width"]) if padded else None
    if size.get("shortest_edge"):
        sides = size["shortest_edge"], size.get("longest_edge") or 1333
        return Framing("edges", sides, 16 if config.model_type == "yolos" else 1, canvas)
    if size.get("max_height"):
        return Framing("within", (size["max_height"], size["max_width"]), canvas=canvas)
    sides = size["height"], size["width"]
    return None if canvas in (None, sides) else Framing("exactly", sides, canvas=canvas)


def is_huggingface(module: Any) -> bool:
    return any(kind.__name__.endswith("ForObjectDetection") for kind in type(module).__mro__)


def huggingface_detector_card(config: Any) -> Card:
    card, framing = huggingface_card(config), framing_of(config)
    if card.preprocess is None or framing is None:
        return card
    origin = f"{card.origin}, then {framing.describe()}"
    return replace(card, origin=origin, preprocess=replace(card.preprocess, resize=None, crop=None))
