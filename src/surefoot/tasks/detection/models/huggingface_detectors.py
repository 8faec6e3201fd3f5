"""Hugging Face's detectors, and how their processors prepare an image."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.models.sources.huggingface import find_processor, huggingface_card
from surefoot.models.sources.source import Card

_INTERPOLATIONS = ("bilinear", "bicubic", "nearest-exact", "nearest", "lanczos")


@dataclass(frozen=True)
class Framing:
    """A resize and a padding that depend on the image's shape."""

    rule: Literal["edges", "within", "exactly"]
    sides: tuple[int, int]  # the shorter side and the longest, for edges; otherwise a height and a width
    step: int = 1  # each side is cut down to a multiple of this
    canvas: tuple[int, int] | None = None  # the image lies in its top left corner
    interpolation: str = "bilinear"  # a value of torchvision's InterpolationMode
    antialias: bool = True
    in_bytes: bool = True  # most processors resize 8-bit pixels, and some resize floats

    def describe(self) -> str:
        wording = {
            "edges": "a shorter side of {} and a longer of at most {}",
            "within": "fit {}×{}",
            "exactly": "{}×{}",
        }
        padding = ", and padded to {}×{}".format(*self.canvas) if self.canvas else ""
        return f"resized to {wording[self.rule].format(*self.sides)}{padding}"

    def resized(self, images: Tensor) -> Tensor:
        """To the very pixels of the processor."""
        from torchvision.transforms import InterpolationMode
        from torchvision.transforms.v2.functional import resize
        from transformers.image_transforms import get_size_with_aspect_ratio

        (height, width), size = images.shape[-2:], self.sides
        if self.rule == "edges":
            size = get_size_with_aspect_ratio((height, width), *self.sides)
        elif self.rule == "within":
            scale = min(self.sides[0] / height, self.sides[1] / width)
            size = int(height * scale), int(width * scale)
        stepped = [max(self.step, side - side % self.step) for side in size]
        mode = InterpolationMode(self.interpolation)
        if mode == InterpolationMode.LANCZOS and not images.is_cpu:  # only a CPU has it, so the processor does the same
            mode = InterpolationMode.BICUBIC
        if not self.in_bytes:
            return resize(images, stepped, mode, antialias=self.antialias)
        return resize((images * 255).round().clamp(0, 255).byte(), stepped, mode, antialias=self.antialias) / 255


def framing_of(config: Any) -> Framing | None:
    """None where the processor does not resize, or the model was saved without one."""
    if (processor := find_processor(config)) is None or not processor.do_resize:
        return None
    return _resampling_like(processor, _geometry(processor, config))


def _geometry(processor: Any, config: Any) -> Framing:
    size, padded = dict(processor.size), processor.pad_size if processor.do_pad else None
    canvas = (padded["height"], padded["width"]) if padded else None
    if size.get("shortest_edge"):
        sides = size["shortest_edge"], size.get("longest_edge") or 1333
        return Framing("edges", sides, 16 if config.model_type == "yolos" else 1, canvas)
    if size.get("max_height"):
        return Framing("within", (size["max_height"], size["max_width"]), canvas=canvas)
    return Framing("exactly", (size["height"], size["width"]), canvas=canvas)


def _resampling_like(processor: Any, framing: Framing) -> Framing:
    """A processor's settings do not say whether it antialiases, so each way is compared with what it does to noise."""
    side = min(framing.sides)
    noise = torch.randint(256, (3, side * 5 // 4, side * 7 // 4), generator=torch.Generator().manual_seed(0)).byte()
    plain = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": False, "do_pad": False}
    theirs = processor(Image.fromarray(noise.permute(1, 2, 0).numpy()), return_tensors="pt", **plain).pixel_values
    for interpolation, antialias, in_bytes in product(_INTERPOLATIONS, (True, False), (True, False)):
        candidate = replace(framing, interpolation=interpolation, antialias=antialias, in_bytes=in_bytes)
        with suppress(RuntimeError, ValueError):  # torchvision lacks some of these combinations
            if torch.allclose(candidate.resized(noise[None] / 255), theirs, atol=1e-5):
                return candidate
    raise InputError(
        f"{type(processor).__name__} resizes the images in a way of its own. Wrap the processor and the model in a "
        "function that returns boxes, and name it as file.py:factory."
    )


def is_huggingface(module: Any) -> bool:
    return any(kind.__name__.endswith("ForObjectDetection") for kind in type(module).__mro__)


def huggingface_detector_card(config: Any) -> Card:
    card, framing = huggingface_card(config), framing_of(config)
    if card.preprocess is None or framing is None:
        return card
    origin = f"{card.origin}, then {framing.describe()}"
    return replace(card, origin=origin, preprocess=replace(card.preprocess, resize=None, crop=None))
