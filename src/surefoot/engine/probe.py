"""Fitting the linear probe of a backbone, before the run compares anything."""

from dataclasses import replace

import torch

from surefoot.core.columns import join_on_host
from surefoot.core.digest import digest
from surefoot.core.images import ImageSet
from surefoot.core.model import Model
from surefoot.core.pipeline import Pipeline
from surefoot.core.predictions import FeatureSet, LastLayer
from surefoot.core.process import keeping_generators
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.engine.held_out import TRAINING_IMAGES
from surefoot.models.backbones import set_head
from surefoot.predictors.network import Network, NetworkPredictor
from surefoot.predictors.probe import fit_probe

_MOST_IMAGES = 100_000


@keeping_generators()
def with_fitted_probe(context: RunContext, model: Model, train: ImageSet) -> tuple[Model, str]:
    """Fit the model's blank last layer on the training images, in place. Return the model, and a note on that."""
    (module,) = model.trained
    blank, loader = Network(model, module), context.loader(train, model.preprocess).random_part(_MOST_IMAGES)
    key = digest("linear probe", blank.key, loader.key, context.settings.seed, context.settings.tf32)
    entry = context.cache.get_or_make(key, lambda: context.within_memory(lambda: _fit(context, blank, loader)))
    weight, bias, features, labels = (entry.tensors[name] for name in ("weight", "bias", "features", "labels"))
    set_head(blank.last_layer, weight, bias)
    # Scores for unknown inputs want the same features, which would otherwise take a second pass.
    features, labels, weight, bias = (each.to(context.device) for each in (features, labels, weight, bias))
    context.training_features[Network(model, module).key] = FeatureSet(features, labels, LastLayer(weight, bias))
    note = f"The backbone was frozen, and its head is a linear probe, fitted on {len(loader):,} training images."
    return replace(model, needs_probe=False), note


def _fit(context: RunContext, blank: Network, loader: Loader) -> Entry:
    pipeline, parts = Pipeline((NetworkPredictor(blank),), context.task.merge_with_members), []
    with context.progress.step("Training images, for the linear probe", len(loader)) as advance, torch.inference_mode():
        for found in context.store.predict(loader, advance):
            features, batch = found.checked(found.uncalibrated(pipeline)).features, found.batch
            assert features is not None
            parts.append(
                {"features": features[:, 0], "labels": batch.targets, "blocks": batch.blocks, "seeds": batch.seeds}
            )
    rows = join_on_host(parts)
    order = rows.pop("seeds").argsort()  # so that neither the fit nor the sample depends on the batches
    features, labels, blocks = (each[order] for each in rows.values())
    has_bias = blank.last_layer.bias is not None
    weight, bias = fit_probe(features, labels, blocks, len(context.task.classes), has_bias)
    sample = {"features": features[:TRAINING_IMAGES].clone(), "labels": labels[:TRAINING_IMAGES].clone()}
    return Entry({"weight": weight, "bias": bias, **sample})
