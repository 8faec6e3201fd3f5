"""Opening a classifier: its weights, preprocessing, output format and class names, and a network to train."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.foreign_errors import summarise
from surefoot.core.images import ImageSet, Lazy, Preprocess
from surefoot.core.model import Model
from surefoot.core.process import keeping_generators
from surefoot.data.classes import align, multi_label_error
from surefoot.data.decode import as_floats, is_unbounded, native_shape, prepare
from surefoot.data.formats.dataset import is_dataset, prepared_like
from surefoot.data.splits import shuffled_ranks
from surefoot.models.examples import Accuracy, Examples, accuracy_of, run_batches
from surefoot.models.features import early_layers, feature_layer
from surefoot.models.loaded import LoadedModel
from surefoot.models.logits import Classifier, ScoreFormat, as_rows
from surefoot.models.names import with_aliases
from surefoot.models.options import ModelOptions
from surefoot.models.output_choice import OutputChoice
from surefoot.models.preprocess import choose_preprocess, input_size, normaliser
from surefoot.models.surgery import NewHead, head_names, stem_channels
from surefoot.models.weights import saved_classes
from surefoot.tasks.classification.new_head import Headed, load_classifier, with_blank_head
from surefoot.tasks.opening import (
    choose_outputs,
    class_names,
    classes_and_trained,
    load_with_weights,
    preprocessing_warnings,
    uses_published_preprocess,
)

_IMAGES, _BATCH = 96, 8  # how many examples are taken, and how many go into a batch
_MOST_VALUES, _BATCH_VALUES = 1 << 26, 1 << 22  # large images are taken in smaller numbers

_USUAL_SIDES = (32, 28, 64, 224, 96, 128, 256, 299, 384)
_MOST_PIXELS = 4096 * 4096


@keeping_generators()
def open_classifier(
    options: ModelOptions,
    module: nn.Module | None = None,
    *,
    train_classes: tuple[str, ...] | None = None,
    data_preprocess: Preprocess | None = None,
    data: ImageSet | None = None,
    probe_data: ImageSet | None = None,
    multi_label: bool | None = None,
) -> Model:
    """Load a classifier, and try it on a few images to learn how it must be run.

    Args:
        options: The user's settings for the model.
        module: The user's module, or None to load the model that the options name.
        train_classes: The classes to train on, if the run trains. `Model.fresh` then makes a network for them.
        data_preprocess: What the user's Dataset does to its images itself, if it is one.
        data: Labelled images, which show what the model's outputs mean. Without them, noise is used.
        probe_data: Training images, whose classes a backbone without a head is given a linear probe for.
        multi_label: Whether each output is a sigmoid of its own. None reads the model as single-label, but raises a
            `MultiLabelError` if its source says otherwise.
    """
    if train_classes is not None or multi_label:
        headed = Headed(load_with_weights(options, module, to_train=train_classes is not None))
    else:
        headed = load_classifier(options, module, data, probe_data)
    loaded, name, needs_probe = headed.loaded, headed.loaded.name, bool(headed.probe_classes)
    if multi_label is None and loaded.multi_label and train_classes is None and not needs_probe:
        raise multi_label_error(f"the configuration of {name} says that it is a multi-label model", settles=True)
    first = None if data is None or data.images is None else data.images[0]
    preprocess, origin = choose_preprocess(
        loaded, options, data_preprocess, trained=loaded.trained, unbounded_files=is_unbounded(first)
    )
    images = _accepted_input(name, loaded.module, preprocess, None if first is None else native_shape(first))
    preprocess = replace(preprocess, channels=images.shape[1])
    saved = saved_classes(options.weights) if options.classes is None and not needs_probe else ()
    is_frozen = needs_probe or headed.is_zero_shot
    if needs_probe:
        loaded = with_blank_head(headed, images)

    def names_of(count: int) -> tuple[str, ...]:
        return class_names(_named_by_checkpoint(loaded, saved, count), options, count)

    examples = Examples([images], as_rows)
    if data is not None:
        sampled = SampledImages(data, preprocess)
        examples = Examples(sampled.inputs(preprocess), as_rows, partial(sampled.labels, names_of))
    examples = replace(examples, multi_label=bool(multi_label))
    if is_frozen:  # the head is surefoot's own, so there is nothing to find out about it
        scores, notes, warnings = OutputChoice(ScoreFormat("logits", len(loaded.classes), True), loaded.notes, ())
    else:
        scores, notes, warnings = choose_outputs(loaded, options, examples, to_train=train_classes is not None)
    loaded = _named_by_checkpoint(loaded, saved, scores.classes)
    arguments = {}
    if data is not None and _input_transform_is_unknown(options, loaded):
        arguments["transform_input"], note = _choose_input_transform(loaded.members, scores, examples)
        notes += (note,)
    classes, trained = classes_and_trained(loaded, options, scores.classes, train_classes)
    retrained = bool(options.weights) or (loaded.fully_trained and loaded.num_outputs not in (None, scores.width))
    last_layer, fresh = feature_layer(loaded.module, images, scores), None
    if train_classes is not None:
        scores = _with_classes(name, scores, len(train_classes))
        fresh = NewHead(loaded.new_network, head_names(loaded.module, images, scores.select), scores.width)
    classes, aliases = with_aliases(classes)
    model = Model(
        name=name,
        trained=trained,
        fresh=fresh,
        wrap=partial(Classifier, preprocess=preprocess, scores=scores),
        preprocess=preprocess,
        preprocess_origin=origin,
        classes=train_classes or classes,
        aliases=aliases,
        assumed=retrained and uses_published_preprocess(loaded, options, data_preprocess),
        opaque=loaded.opaque,
        source_digest=digest(loaded.digest, scores, *arguments.items()),
        feature_layer=last_layer,
        early_layers=early_layers(loaded.module, images) if last_layer else (),
        frozen=is_frozen,
        needs_probe=needs_probe,
        notes=notes,
        warnings=warnings,
        arguments=arguments,
    )
    if train_classes is not None or is_frozen:
        return model
    return replace(model, warnings=preprocessing_warnings(model, loaded, scores, examples) + warnings)


def _input_transform_is_unknown(options: ModelOptions, loaded: LoadedModel) -> bool:
    """Whether surefoot built GoogLeNet or Inception for the user's weights, with no `transform_input` stated."""
    built_here = options.name.lower().startswith("torchvision:") and hasattr(loaded.module, "transform_input")
    return built_here and bool(options.weights) and "transform_input" not in options.arguments


def _named_by_checkpoint(loaded: LoadedModel, saved: tuple[str, ...], count: int) -> LoadedModel:
    """Return the model with the class names that were `saved` in its checkpoint, if there are `count` of them."""
    return replace(loaded, classes=saved) if len(saved) == count else loaded


def _with_classes(name: str, scores: ScoreFormat, count: int) -> ScoreFormat:
    """Return the output format of a new head for `count` classes."""
    if count < 2:
        raise InputError(f"Training {name} needs images of at least two classes.")
    return scores if scores.classes == count else replace(scores, width=count)


class SampledImages:
    """A few random images from every class, resized and cropped but not normalised, in batches of one size."""

    def __init__(self, data: ImageSet, preprocess: Preprocess) -> None:
        if data.preprocess is not None and is_dataset(data):
            data = prepared_like(data, data, preprocess)
        self._data = data.select(_every_class_in_turn(data)[:_IMAGES].tolist())
        assert self._data.images is not None
        pixels: list[Tensor] = []
        while len(pixels) < len(self._data) and sum(each.numel() for each in pixels) < _MOST_VALUES:
            pixels.append(prepare(self._data.images[len(pixels)], preprocess).cpu())
        runs = (torch.stack(list(run)) for _, run in groupby(pixels, key=lambda image: (image.shape, image.dtype)))
        self._batches = [part for run in runs for part in run.split(min(_BATCH, 1 + _BATCH_VALUES // run[0].numel()))]

    def inputs(self, preprocess: Preprocess) -> Lazy:
        """Return the batches as the bare network takes them, normalised as this preprocessing says."""
        normalise = normaliser(preprocess)
        return Lazy(lambda batch: normalise(as_floats(batch)), self._batches)

    def labels(self, names_of: Callable[[int], tuple[str, ...]], classes: int) -> Sequence[Tensor] | None:
        """Return the labels as a model with so many classes numbers them, or None if they do not match its classes."""
        with suppress(InputError):
            targets = align(self._data, *with_aliases(names_of(classes))).targets
            assert isinstance(targets, Tensor)
            return targets.unbind()
        return None


def _every_class_in_turn(data: ImageSet) -> Tensor:
    """Return a random order in which each class gives one image before any gives a second."""
    assert isinstance(data.targets, Tensor)
    order = shuffled_ranks(data.ids, 0, "examples").argsort(stable=True)
    classes, by_class = data.targets[order].sort(stable=True)
    turn = torch.empty_like(order)
    turn[by_class] = torch.arange(len(order)) - torch.searchsorted(classes, classes)
    return order[turn.argsort(stable=True)]


def _accepted_input(
    name: str, module: nn.Module, preprocess: Preprocess, image_shape: Sequence[int] | None = None
) -> Tensor:
    """Return two normalised noise images that the module accepts. An unknown size or channel count is searched for."""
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
                module(images)
            return images
        except Exception as error:  # the user's own code may raise anything
            failures.append((shape, error))
    shape, cause = failures[0]
    raise InputError(
        f"{name} fails on images of {shape[0]} channel(s) and {shape[1]}×{shape[2]} pixels ({summarise(cause)}). "
        "State what it takes with --size and --channels (in Python or a study file: size= and channels=)."
    ) from cause


@torch.no_grad()
def _choose_input_transform(members: Sequence[Any], scores: ScoreFormat, examples: Examples) -> tuple[bool, str]:
    """Set `transform_input` on GoogLeNet or Inception v3 to fit their weights. Return it, and a note of why.

    That setting rescales the input inside the network. torchvision turns it on with its pretrained weights and leaves
    it off otherwise, and a checkpoint does not record it.
    """
    network, labels = members[0], examples.labels(scores.classes)
    batches = [examples.batches[number] for number in range(min(4, len(examples.batches)))]
    misfit: dict[bool, float] = {}
    accuracy: dict[bool, Accuracy] = {}
    for setting in (True, False):
        network.transform_input = setting
        misfit[setting] = _misfit_of_first_norm(network, batches)
        if labels is not None:
            accuracy[setting] = accuracy_of(network, scores, examples, batches, labels)
    chosen, reason = misfit[True] <= misfit[False], "the statistics in its first BatchNorm layer fit that better"
    if accuracy and accuracy[not chosen].beats(accuracy[chosen], standard_errors=2):
        chosen, reason = not chosen, "it is more accurate that way"
    for member in members:
        member.transform_input = chosen
    return chosen, (
        f"The model was run with transform_input={chosen}, because {reason}. "
        f"To overrule that, give --set model.arguments.transform_input={str(not chosen).lower()}."
    )


def _misfit_of_first_norm(network: nn.Module, batches: Sequence[Tensor]) -> float:
    """Return how far the inputs of the first BatchNorm layer lie from the mean and std that it saw in training."""
    norm: Any = next(layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
    seen: list[Tensor] = []
    with norm.register_forward_pre_hook(lambda _, given: seen.append(given[0][..., ::4, ::4].movedim(1, 0).flatten(1))):
        list(run_batches(network, batches))
    variance, mean = torch.var_mean(torch.cat(seen, 1), 1)
    std, running_std = ((each + 1e-8).sqrt() for each in (variance, norm.running_var))
    return float(((std / running_std).log().abs() + (mean - norm.running_mean).abs() / running_std).median())
