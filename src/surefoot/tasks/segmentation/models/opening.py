"""Open a segmenter: its source and weights, what input it takes, its class names, and a network to train."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.data.decode import is_unbounded, native_shape
from surefoot.models.examples import Examples, accuracy_of
from surefoot.models.logits import ScoreFormat
from surefoot.models.networks import Networks, class_names, open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import ADVICE_FOR_PIXELS, choose_preprocess
from surefoot.models.surgery import NewHead, head_names
from surefoot.tasks.opening import (
    choose_outputs,
    classes_and_trained,
    preprocess_is_the_sources,
    with_preprocessing_checked,
)
from surefoot.tasks.segmentation.models.examples import SampledCases
from surefoot.tasks.segmentation.models.probing import check_gives_maps, find_presentation
from surefoot.tasks.segmentation.models.segmenter import Presentation, Segmenter
from surefoot.tasks.segmentation.options import SegmentationOptions

_ADVICE_FOR_VOLUMES = (
    "If each volume was scaled to its own mean 0 and std 1, as is usual for MRI, give --set task.standardise=true. "
    "Otherwise give --mean and --std in the files' intensities; --mean 0 --std 1 leaves those as they are."
)


@dataclass(frozen=True)
class SegmenterModel(Model):
    first: int | None = None  # the value of its first class in a mask, where its source says so and the user did not


@torch.random.fork_rng(devices=[])
def open_segmenter(
    options: ModelOptions,
    module: nn.Module | None,
    task: SegmentationOptions,
    data: ImageSet,
    train_classes: tuple[str, ...] | None,
) -> SegmenterModel:
    """Open `module`, or else the model that the options name. `train_classes` asks for `Model.fresh`."""
    assert data.images is not None
    shape = native_shape(data.images[0])
    if options.name.lower() in ("unet", "unet3d") and not options.channels:
        options = options.model_copy(
            update={"channels": options.arguments.get("channels", len(options.bands or ()) or shape[0])}
        )
    networks = open_networks(options, module, to_train=train_classes is not None)
    preprocess, origin = _preprocess(networks, options, task, data, is_volume=len(shape) == 4)
    presentation, example, any_size = find_presentation(networks, options, task, preprocess, shape)
    for member in networks.members:
        check_gives_maps(networks.name, member, example)
    # Volumes are adapted by the Segmenter, since decoding knows only flat images.
    flat = {"channels": None, "resize": None} if presentation.axes else {"channels": presentation.channels}
    decoding = replace(preprocess, **flat)
    cases = SampledCases(data, preprocess, decoding, presentation, any_size)

    def examples_from(first: int | None) -> Examples:
        reading = task if first is None else task.model_copy(update={"first": first})
        return cases.examples(partial(class_names, networks.name, options, networks.card), reading)

    is_stated = task.values or "first" in task.model_fields_set
    first = 1 if networks.card.reduces_labels and train_classes is None and not is_stated else None
    scores, notes, warnings = choose_outputs(networks, options, examples_from(first), train_classes is not None)
    if first:
        first, note = _first_value(networks.members[0], scores, examples_from(1), examples_from(0))
        notes += (note,)
    classes, trained = classes_and_trained(networks, options, scores.classes, train_classes)
    fresh = None if train_classes is None else networks.start
    if len(classes) != scores.classes:
        scores = replace(scores, width=len(classes))
        fresh = NewHead(networks.start, head_names(networks.members[0], example, scores.select), scores.width)
        failure = f"{networks.name} cannot be given {scores.width} classes. Build it with so many"
        with as_input_error(failure), torch.no_grad():
            fresh().eval()(example)
    model = SegmenterModel(
        name=networks.name,
        trained=trained,
        fresh=fresh,
        wrap=partial(Segmenter, preprocess=preprocess, scores=scores, presentation=presentation),
        preprocess=decoding,
        preprocess_origin="; ".join([origin, *_described(presentation)]),
        classes=classes,
        assumed=bool(options.weights) and preprocess_is_the_sources(networks, options, data.preprocess),
        opaque=networks.opaque,
        source_digest=digest(networks.digest, scores, presentation),
        notes=notes,
        warnings=warnings,
        first=first,
    )
    if train_classes is not None or presentation.axes or presentation.standardise:
        return model
    return replace(model, warnings=with_preprocessing_checked(model, networks, scores, examples_from(first)).warnings)


def _first_value(module: nn.Module, scores: ScoreFormat, reduced: Examples, plain: Examples) -> tuple[int, str]:
    """For a model that was trained with `do_reduce_labels`: 1, unless these masks were evidently reduced already.

    It returns the value of the first class, and a note on that.
    """
    labels = [each.labels(scores.classes) for each in (reduced, plain)]
    fits_plainly = labels[1] is not None
    if labels[0] is not None and labels[1] is not None:
        inputs = [plain.batches[number] for number in range(len(plain.batches))]
        from_one, from_zero = (accuracy_of(module, scores, plain, inputs, each or ()) for each in labels)
        fits_plainly = from_zero.value > from_one.value + 0.1 and from_zero.beats(from_one, 2)
    said = "The model's image processor has do_reduce_labels"
    if fits_plainly:
        return 0, f"{said}, but the masks match its answers as they are, so they were not shifted. See task.first."
    return 1, f"{said}, so 0 in a mask is void and the classes start at 1. To overrule that, give --set task.first=0."


def _preprocess(
    networks: Networks, options: ModelOptions, task: SegmentationOptions, data: ImageSet, is_volume: bool
) -> tuple[Preprocess, str]:
    """As for a classifier, but nothing is ever cropped, and a volume's mean and std are in its own intensities."""
    own = options.model_dump(include={"resize", *(("mean", "std") if is_volume else ())}, exclude_none=True)
    neutral = {"resize": None} | ({"mean": (0.0,) * len(own["mean"])} if "mean" in own else {})
    needs_normalisation = networks.learned and not task.standardise
    preprocess, origin = choose_preprocess(
        networks.name,
        options.model_copy(update=neutral),
        networks.card,
        data.preprocess,
        trained=needs_normalisation,
        unbounded_files=data.images is not None and is_unbounded(data.images[0]),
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
