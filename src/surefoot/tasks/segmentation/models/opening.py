"""Open a segmenter: its source and weights, what input it takes, its class names, and a network to train."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.data.decode import prepare
from surefoot.models.networks import Networks, open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import ADVICE_FOR_PIXELS, choose_preprocess
from surefoot.models.surgery import NewHead, head_names
from surefoot.tasks.opening import classes_and_trained, preprocess_is_the_sources, shared_format
from surefoot.tasks.segmentation.models.probing import find_pixel_format, find_presentation
from surefoot.tasks.segmentation.models.segmenter import Presentation, Segmenter
from surefoot.tasks.segmentation.options import SegmentationOptions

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
    preprocess, origin = _preprocess(networks, options, task, data.preprocess, is_volume=len(shape) == 4)
    presentation, example = find_presentation(networks, options, task, preprocess, shape)
    scores = shared_format(options, [find_pixel_format(networks, member, example) for member in networks.members])
    classes, trained = classes_and_trained(networks, options, scores.classes, train_classes)
    fresh = None if train_classes is None else networks.start
    if len(classes) != scores.classes:
        scores = replace(scores, width=len(classes))
        fresh = NewHead(networks.start, head_names(networks.members[0], example), scores.width)
        failure = f"{networks.name} cannot be given {scores.width} classes. Build it with so many"
        with as_input_error(failure), torch.no_grad():
            fresh().eval()(example)
    # Volumes are adapted by the Segmenter, since decoding knows only flat images.
    flat = {"channels": None, "resize": None} if presentation.axes else {"channels": presentation.channels}
    return Model(
        name=networks.name,
        trained=trained,
        fresh=fresh,
        wrap=partial(Segmenter, preprocess=preprocess, scores=scores, presentation=presentation),
        preprocess=replace(preprocess, **flat),
        preprocess_origin="; ".join([origin, *_described(presentation)]),
        classes=classes,
        assumed=bool(options.weights) and preprocess_is_the_sources(networks, options, data.preprocess),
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


def _described(presentation: Presentation) -> list[str]:
    axes, size, tile = presentation.axes, presentation.slice_size, presentation.tile
    steps = {
        "each image standardised first": presentation.standardise,
        f"{'slices' if len(axes) == 2 else 'volumes'} with the axes {axes}": axes,
        f"resized to {'×'.join(map(str, size or ()))}": size,
        f"padded to a multiple of {presentation.multiple}": presentation.multiple > 1,
        f"in tiles of {'×'.join(map(str, tile or ()))}": tile,
    }
    return [words for words, applies in steps.items() if applies]
