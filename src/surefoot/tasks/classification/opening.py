"""Open a classifier: its source and weights, its preprocessing, its class names, and a network to train."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import ImageSet, Preprocess
from surefoot.core.model import Model
from surefoot.data.decode import is_unbounded, native_shape
from surefoot.models.channel_stds import early_layers
from surefoot.models.examples import Examples
from surefoot.models.features import feature_layer
from surefoot.models.input_transform import choose_input_transform
from surefoot.models.logits import Classifier, ScoreFormat, as_rows
from surefoot.models.names import with_aliases
from surefoot.models.networks import Networks, class_names, open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import choose_preprocess
from surefoot.models.probe import probe
from surefoot.models.surgery import NewHead, head_names
from surefoot.models.weights import saved_classes
from surefoot.tasks.classification.examples import SampledImages
from surefoot.tasks.opening import (
    choose_outputs,
    classes_and_trained,
    preprocess_is_the_sources,
    with_preprocessing_checked,
)


@torch.random.fork_rng(devices=[])
def open_classifier(
    options: ModelOptions,
    module: nn.Module | None = None,
    *,
    train_classes: tuple[str, ...] | None = None,
    data_preprocess: Preprocess | None = None,
    data: ImageSet | None = None,
) -> Model:
    """Open `module`, or else the model that the options name.

    `train_classes` asks for `Model.fresh`, with a head for them. `data_preprocess` is what a dataset did itself.
    `data` holds labelled images, by which the model's outputs are understood. Without it, noise has to do.
    """
    networks = open_networks(options, module, to_train=train_classes is not None)
    name, card = networks.name, networks.card
    first = None if data is None or data.images is None else data.images[0]
    preprocess, origin = choose_preprocess(
        name, options, card, data_preprocess, trained=networks.learned, unbounded_files=is_unbounded(first)
    )
    images, _ = probe(name, networks.members[0], preprocess, None if first is None else native_shape(first))
    preprocess = replace(preprocess, channels=images.shape[1])
    saved = saved_classes(options.weights) if options.classes is None else ()

    def names_of(count: int) -> tuple[str, ...]:
        return class_names(name, options, _named_by_checkpoint(networks, saved, count).card, count)

    examples = Examples([images], as_rows)
    if data is not None:
        sampled = SampledImages(data, preprocess)
        examples = Examples(sampled.inputs(preprocess), as_rows, partial(sampled.labels, names_of))
    scores, notes, warnings = choose_outputs(networks, options, examples, to_train=train_classes is not None)
    networks = _named_by_checkpoint(networks, saved, scores.classes)
    arguments = {}
    if data is not None and _input_transform_is_unknown(options, networks):
        arguments["transform_input"], note = choose_input_transform(networks.members, scores, examples)
        notes += (note,)
    classes, trained = classes_and_trained(networks, options, scores.classes, train_classes)
    retrained = bool(options.weights) or (networks.ready and card.outputs not in (None, scores.width))
    last_layer, fresh = feature_layer(networks.members[0], images, scores), None
    if train_classes is not None:
        scores = _with_classes(name, scores, len(train_classes))
        fresh = NewHead(networks.start, head_names(networks.members[0], images, scores.select), scores.width)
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
        assumed=retrained and preprocess_is_the_sources(networks, options, data_preprocess),
        opaque=networks.opaque,
        source_digest=digest(networks.digest, scores, *arguments.items()),
        feature_layer=last_layer,
        early_layers=early_layers(networks.members[0], images) if last_layer else (),
        notes=notes,
        warnings=warnings,
        arguments=arguments,
    )
    return with_preprocessing_checked(model, networks, scores, examples) if train_classes is None else model


def _input_transform_is_unknown(options: ModelOptions, networks: Networks) -> bool:
    """Where surefoot built GoogLeNet or Inception for the user's weights. Their own code sets it as in training."""
    built_here = options.name.lower().startswith("torchvision:") and hasattr(networks.members[0], "transform_input")
    return built_here and bool(options.weights) and "transform_input" not in options.arguments


def _named_by_checkpoint(networks: Networks, saved: tuple[str, ...], count: int) -> Networks:
    """With the class names that were saved beside the weights, if there are as many as the model has classes."""
    return replace(networks, card=replace(networks.card, classes=saved)) if len(saved) == count else networks


def _with_classes(name: str, scores: ScoreFormat, count: int) -> ScoreFormat:
    if count < 2:
        raise InputError(f"Training {name} needs images of at least two classes.")
    return scores if scores.classes == count else replace(scores, width=count)
