"""Open a classifier: its source and weights, its preprocessing, its class names, and a network to train."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.images import Preprocess
from surefoot.core.model import Model
from surefoot.models.features import feature_layer
from surefoot.models.logits import Classifier, ScoreFormat, find_score_format
from surefoot.models.names import with_aliases
from surefoot.models.networks import open_networks
from surefoot.models.options import ModelOptions
from surefoot.models.preprocess import choose_preprocess
from surefoot.models.probe import probe
from surefoot.models.spreads import early_layers
from surefoot.models.surgery import NewHead, head_names
from surefoot.models.weights import saved_classes
from surefoot.tasks.opening import classes_and_trained, preprocess_is_the_sources, shared_format


@torch.random.fork_rng(devices=[])
def open_classifier(
    options: ModelOptions,
    module: nn.Module | None = None,
    *,
    train_classes: tuple[str, ...] | None = None,
    data_preprocess: Preprocess | None = None,
    image_size: tuple[int, int] | None = None,
) -> Model:
    """Open `module`, or else the model that the options name.

    `train_classes` asks for `Model.fresh`, with a head for them. `data_preprocess` is what a dataset did itself.
    `image_size` is that of the data, to try the model on where the preprocessing fixes none.
    """
    networks = open_networks(options, module, to_train=train_classes is not None)
    name, card = networks.name, networks.card
    preprocess, origin = choose_preprocess(name, options, card, data_preprocess, trained=networks.learned)
    probes = [probe(name, member, preprocess, image_size) for member in networks.members]
    formats = [
        find_score_format(name, member, *probed, opaque=bool(networks.opaque))
        for member, probed in zip(networks.members, probes, strict=True)
    ]
    scores, images = shared_format(options, formats), probes[0][0]
    preprocess = replace(preprocess, channels=images.shape[1])
    if options.classes is None and len(saved := saved_classes(options.weights)) == scores.classes:
        networks = replace(networks, card=replace(card, classes=saved))
    classes, trained = classes_and_trained(networks, options, scores.classes, train_classes)
    retrained = bool(options.weights) or (networks.ready and card.outputs not in (None, scores.width))
    last_layer, fresh = feature_layer(networks.members[0], images, scores.width), None
    if train_classes is not None:
        scores = _with_classes(name, scores, len(train_classes))
        fresh = NewHead(networks.start, head_names(networks.members[0], images), scores.width)
    classes, aliases = with_aliases(classes)
    return Model(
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
        source_digest=digest(networks.digest, scores),
        feature_layer=last_layer,
        early_layers=early_layers(networks.members[0], images) if last_layer else (),
    )


def _with_classes(name: str, scores: ScoreFormat, count: int) -> ScoreFormat:
    if count < 2:
        raise InputError(f"Training {name} needs images of at least two classes.")
    return scores if scores.classes == count else replace(scores, width=count)
