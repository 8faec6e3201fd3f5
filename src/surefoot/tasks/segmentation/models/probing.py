"""Trying a segmenter out, to learn what input it takes and whether it gives maps."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import Preprocess
from surefoot.models.logits import output_tensors
from surefoot.models.networks import Networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import input_size
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.tasks.segmentation.models.segmenter import Presentation, classes_first
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import stretches_to


def find_presentation(
    networks: Networks, options: ModelOptions, task: SegmentationOptions, preprocess: Preprocess, shape: torch.Size
) -> tuple[Presentation, Tensor, bool]:
    """With an input that the network accepts, and whether it is known to take images of any size."""
    name, module, is_volume = networks.name, networks.members[0], len(shape) == 4
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    takes_volumes = any(isinstance(layer, nn.Conv3d) for layer in convolutions)
    takes_volumes |= isinstance(module, OnnxModule) and len(module.size) == 3
    if takes_volumes and not is_volume:
        raise InputError(f"{name} takes volumes, but the images are flat. Give NIfTI files.")
    axes = (task.axes or ("xyz" if takes_volumes else "xy")) if is_volume else ""
    dimensions = len(axes) or 2
    channels = preprocess.channels or (convolutions[0].in_channels if convolutions else shape[0])
    if is_volume and shape[0] not in (1, channels):
        raise InputError(f"The volumes have {shape[0]} channels, but {name} takes {channels}.")
    if dimensions == 3 and preprocess.resize:
        raise InputError(f"Volumes are not resized for {name}. For a fixed input size, give --set task.tile=SIDE.")
    tile = (task.tile,) * dimensions if isinstance(task.tile, int) else task.tile
    if tile and len(tile) != dimensions:
        raise InputError(f"task.tile should be one side, or {dimensions} of them.")
    own = tuple(shape[1 + "zyx".index(axis)] for axis in axes) or tuple(shape[1:])
    size = input_size(preprocess)
    if is_volume and isinstance(preprocess.resize, int):
        size = (preprocess.resize, preprocess.resize)
    multiple, side = (1, 0) if tile or size else _needed_multiple(module, channels, dimensions)
    example = _noise(channels, (side,) * dimensions if side else tile or size or own)
    unstated = is_volume and not (networks.learned or options.mean or options.std)
    standardise = unstated if task.standardise is None else task.standardise
    presentation = Presentation(channels, axes, size if axes else None, standardise, multiple, tile, task.overlap)
    return presentation, example, bool(side)


@torch.no_grad()
def _needed_multiple(module: nn.Module, channels: int, dimensions: int) -> tuple[int, int]:
    """What the sides must be a multiple of, and a small side that works; (1, 0) if none does."""

    def output_side(side: int) -> int:
        with suppress(Exception):  # the user's own code may raise anything
            noise = _noise(channels, (side,) * dimensions)
            maps = (as_maps(values, noise) for _, values in output_tensors(module(noise)))
            return max(each.shape[-1] for each in maps if each is not None)
        return 0

    base = 64 if dimensions == 2 else 32
    if usual := output_side(base):
        for multiple in (1 << power for power in range(base.bit_length())):
            side = output_side(base + multiple)
            if side == base + multiple or (side and usual != base):
                return multiple, base
    return 1, 0


def _noise(channels: int, size: tuple[int, ...]) -> Tensor:
    return torch.rand(2, channels, *size, generator=torch.Generator().manual_seed(0))


def check_gives_maps(name: str, module: nn.Module, example: Tensor) -> None:
    """Name the mend if the network fails on this input, or if none of its outputs is a map."""
    size = "×".join(map(str, example.shape[2:]))
    failure = f"State the input with --size, --channels or task.tile: {name} fails on {example.shape[1]}×{size}"
    with as_input_error(failure), torch.no_grad():
        outputs = [values for _, values in output_tensors(module(example)) if values.is_floating_point()]
    if not outputs or any(as_maps(values, example) is not None for values in outputs):
        return
    found = f"{name} returns {list(outputs[0].shape)} for 2 images of {size}"
    if outputs[0].dim() == example.dim() and outputs[0].shape[2:].numel() > 1 and len(outputs[0]) == len(example):
        raise InputError(f"{found}. Put the classes first.")
    raise InputError(f"{found}, not scores for each pixel. If it is a classifier, give --set task.name=classification.")


def as_maps(values: Tensor, images: Tensor) -> Tensor | None:
    """An output as (N, width, *spatial), or None if it is not a map of these images with the classes first."""
    values, size = classes_first(values, images.shape[2:]), images.shape[2:]
    if values.dim() != images.dim() or len(values) != len(images) or values.shape[2:].numel() == 1 < size.numel():
        return None
    may_have_classes_last = values.shape[1] * size[1] == values.shape[2] * size[0]
    return None if may_have_classes_last and not stretches_to(values.shape[1:], size) else values
