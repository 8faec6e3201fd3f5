"""Try a network on made-up images, before any real ones are read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import summarise
from surefoot.core.images import Preprocess
from surefoot.models.preprocess import input_size, normaliser
from surefoot.models.surgery import stem_channels

_USUAL_SIDES = (32, 28, 64, 224, 96, 128, 256, 299, 384)
_MOST_PIXELS = 4096 * 4096


def probe(
    name: str, module: nn.Module, preprocess: Preprocess, image_shape: Sequence[int] | None = None
) -> tuple[Tensor, Any]:
    """Two normalised images that the module accepts, and its output. What is not known about them is tried out."""
    size = input_size(preprocess) or (image_shape and (image_shape[-2], image_shape[-1]))
    if size and size[0] * size[1] > _MOST_PIXELS:
        raise InputError(f"{name}: an input of {size[0]}×{size[1]} is past the limit of 4096×4096. Lower --size.")
    sizes = [size] if size else [(side, side) for side in _USUAL_SIDES]
    channels = preprocess.channels or stem_channels(module)
    own = len(preprocess.bands) if preprocess.bands else image_shape[0] if image_shape else 3
    counts = [channels] if channels else list(dict.fromkeys([own, 3, 1] if own not in (1, 3) else [3, 1]))
    failures = []
    for shape in [(count, *size) for size in sizes for count in counts]:
        images = normaliser(preprocess)(torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)))
        try:
            with torch.no_grad():
                return images, module(images)
        except Exception as error:  # the user's own code may raise anything
            failures.append((shape, error))
    shape, cause = failures[0]
    raise InputError(
        f"{name} fails on images of {shape[0]} channel(s) and {shape[1]}×{shape[2]} pixels ({summarise(cause)}). "
        "State what it takes with --size and --channels (in Python or a study file: size= and channels=)."
    ) from cause
