"""Open a segmenter: its source and weights, what input it takes, its class names, and a network to train."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.data.classes import numbered
from surefoot.data.decode import prepare
from surefoot.models.logits import ScoreFormat, find_score_format, unwrap
from surefoot.models.networks import Networks, class_names, open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import ADVICE_FOR_PIXELS, choose_preprocess, input_size, states_everything
from surefoot.models.sources.onnx_file import OnnxModule
from surefoot.models.surgery import NewHead, head_names
from surefoot.tasks.segmentation.models.segmenter import Presentation, Segmenter, classes_first
from surefoot.tasks.segmentation.options import SegmentationOptions
from surefoot.tasks.segmentation.pixels import stretches_to

_ADVICE_FOR_VOLUMES = (
    "If each volume was scaled to its own mean 0 and std 1, as is usual for MRI, give --set task.standardise=true. "
    "Otherwise give --mean and --std in the files' intensities; --mean 0 --std 1 leaves those as they are."
)


@torch.random.fork_rng(devices=[])
def open_segmenter(
    options: ModelOptions,
    module: nn.Module | None,
    task: SegmentationOptions,
    data: ImageSet,
    train_classes: tuple[str, ...] | None,
) -> Model:
    """Open `module`, or else the model that the options name. `train_classes` asks for `Model.fresh`."""
    assert data.images is not None
    shape = prepare(data.images[0], Preprocess()).shape
    if options.name.lower() in ("unet", "unet3d") and not options.channels:
        options = options.model_copy(update={"channels": options.arguments.get("channels", shape[0])})
    networks = open_networks(options, module, to_train=train_classes is not None)
    name, card = networks.name, networks.card
    preprocess, origin = _preprocess(networks, options, task, data.preprocess, is_volume=len(shape) == 4)
    presentation, example = _presentation(networks, options, task, preprocess, shape)
    scores, *others = (_scores(networks, member, example) for member in networks.members)
    if any(other != scores for other in others):
        raise InputError(f"An ensemble's members must share their classes, but {some(options.weights)} do not.")
    classes = class_names(name, options, card, scores.classes) if networks.ready else ()
    trained, fresh = networks.members if networks.ready else (), None
    if train_classes is not None:
        fresh = networks.start
        if len(train_classes) != scores.classes:
            scores = replace(scores, width=len(train_classes))
            fresh = NewHead(networks.start, head_names(networks.members[0], example), scores.width)
            with (
                as_input_error(f"{name} cannot be given {scores.width} classes. Build it with so many"),
                torch.no_grad(),
            ):
                fresh().eval()(example)
        trained = trained if classes in (train_classes, numbered(len(train_classes))) else ()
    # Volumes are adapted by the Segmenter, since decoding knows only flat images.
    flat = {"channels": None, "resize": None} if presentation.axes else {"channels": presentation.channels}
    return Model(
        name=name,
        trained=trained,
        fresh=fresh,
        wrap=partial(Segmenter, preprocess=preprocess, scores=scores, presentation=presentation),
        preprocess=replace(preprocess, **flat),
        preprocess_origin="; ".join([origin, *_described(presentation)]),
        classes=train_classes or classes,
        assumed=bool(options.weights and card.preprocess) and not (data.preprocess or states_everything(options)),
        opaque=networks.opaque,
        source_digest=digest(networks.digest, scores, presentation),
    )


def _preprocess(
    networks: Networks, options: ModelOptions, task: SegmentationOptions, from_data: Preprocess | None, is_volume: bool
) -> tuple[Preprocess, str]:
    """As for a classifier, but nothing is ever cropped, and a volume's mean and std are in its own intensities."""
    own = options.model_dump(include={"resize", *(("mean", "std") if is_volume else ())}, exclude_none=True)
    neutral = {"resize": None} | ({"mean": (0.0,) * len(own["mean"])} if "mean" in own else {})
    needs_normalisation = networks.learned and not task.standardise
    preprocess, origin = choose_preprocess(
        networks.name,
        options.model_copy(update=neutral),
        networks.card,
        from_data,
        trained=needs_normalisation,
        advice=_ADVICE_FOR_VOLUMES if is_volume else ADVICE_FOR_PIXELS,
    )
    if options.resize and options.size:
        raise InputError("A segmenter's images are never cropped. Give --size, or --resize for the shorter side.")
    whole = None if task.tile and not options.size else preprocess.crop or preprocess.resize
    return replace(replace(preprocess, resize=whole, crop=None), **own), origin


def _presentation(
    networks: Networks, options: ModelOptions, task: SegmentationOptions, preprocess: Preprocess, shape: torch.Size
) -> tuple[Presentation, Tensor]:
    """With an input that the network accepts."""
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
    return Presentation(channels, axes, size if axes else None, standardise, multiple, tile, task.overlap), example


@torch.no_grad()
def _needed_multiple(module: nn.Module, channels: int, dimensions: int) -> tuple[int, int]:
    """What the sides must be a multiple of, and a small side that works; (1, 0) if none does."""

    def output_side(side: int) -> int:
        with suppress(Exception):  # the user's own code may raise anything
            noise = _noise(channels, (side,) * dimensions)
            return classes_first(unwrap(module(noise)), noise.shape[2:]).shape[-1]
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


def _scores(networks: Networks, module: nn.Module, example: Tensor) -> ScoreFormat:
    name, size = networks.name, "×".join(map(str, example.shape[2:]))
    failure = f"State the input with --size, --channels or task.tile: {name} fails on {example.shape[1]}×{size}"
    with as_input_error(failure), torch.no_grad():
        values: Any = unwrap(module(example))
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = some(values) if isinstance(values, Mapping) else getattr(values, "dtype", type(values).__name__)
        raise InputError(f"{name} returns {found}. A segmenter returns class scores, alone or named 'logits' or 'out'.")
    values = classes_first(values, example.shape[2:])
    if values.dim() != example.dim() or len(values) != len(example) or values.shape[2:].numel() == 1:
        raise InputError(
            f"{name} returns {list(values.shape)} for 2 images of {size}, not scores for each pixel. "
            "If it is a classifier, give --set task.name=classification."
        )
    in_proportion = values.shape[1] * example.shape[3] == values.shape[2] * example.shape[2]
    if in_proportion and not stretches_to(values.shape[1:], example.shape[2:]):
        raise InputError(f"{name} returns {list(values.shape)} for 2 images of {size}. Put the classes first.")
    # Each class's extremes would not sum to 1, so the pixel that strays furthest from [0, 1] speaks for its image.
    pixels = values.flatten(2)
    furthest = (pixels - 0.5).abs().amax(1).argmax(1)
    scores = find_score_format(name, module, example, pixels[range(2), :, furthest], opaque=bool(networks.opaque))
    if scores.kind == "sigmoid" and scores.width > 1:
        raise InputError(f"{name} ends in {scores.width} sigmoids, so its classes may overlap. Judge one at a time.")
    return scores


def _described(shown: Presentation) -> list[str]:
    steps = {
        "each image standardised first": shown.standardise,
        f"{'slices' if len(shown.axes) == 2 else 'volumes'} with the axes {shown.axes}": shown.axes,
        f"resized to {'×'.join(map(str, shown.slice_size or ()))}": shown.slice_size,
        f"padded to a multiple of {shown.multiple}": shown.multiple > 1,
        f"in tiles of {'×'.join(map(str, shown.tile or ()))}": shown.tile,
    }
    return [words for words, applies in steps.items() if applies]
