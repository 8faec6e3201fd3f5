"""The base class of the scores that read features, and the linear algebra that they share."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from surefoot.core.arrays import Void
from surefoot.core.errors import InputError
from surefoot.core.estimator import Inapplicable
from surefoot.core.estimator_arrays import ArrayStyle, labelled_rows, number_distinct
from surefoot.core.predictions import FeatureSet, LabelledPredictions, Predictions
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.arrays import read_features, read_last_layer
from surefoot.ood.score import NO_FEATURES, Inputs, Score

Tensors = Mapping[str, Tensor]

CHUNK = 4096  # so many rows at a time keep the temporaries in the processor's cache
_STRIP = 128
_FEWEST_IMAGES = 4
_FITTED: WeakKeyDictionary[FeatureSet, dict[tuple[type, str], Tensors]] = WeakKeyDictionary()


class FeatureScore(Score):
    """A score that compares an image's features with those of familiar images.

    A subclass says what to keep of one network's familiar features, and how to score others against that. Each network
    of an ensemble gets its own fit, and the members' scores are averaged.
    """

    needs = frozenset({"features", "training features"})
    main_input = "features"
    needs_fit = True
    needs_every_class = False  # whether images of a class that it was not fitted on look unfamiliar to it
    needs_last_layer = False

    @property
    def reads_features(self) -> bool:
        return True

    @abstractmethod
    def fit_features(self, reference: FeatureSet) -> Tensors:
        """Return what is to be kept of one network's features on familiar images."""

    @abstractmethod
    def score_features(self, fitted: Tensors, features: Tensor) -> Tensor:
        """Score that network's (rows, width) features, giving (rows,). Higher is more familiar."""

    def fitted(self, reference: FeatureSet) -> Tensors:
        """Call `fit_features` once for each FeatureSet, so that all folds share the tensors and store them once."""
        known, key = _FITTED.setdefault(reference, {}), (type(self), self.key)
        if key not in known:
            known[key] = self.fit_features(reference)
        return known[key]

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if not (references := held_out.familiar_features()):
            raise Inapplicable(NO_FEATURES)
        first = references[0]
        count, classes = len(first.labels), held_out.logits.shape[1]
        source = f"{count:,} {'training' if held_out.training else 'held-out'} images"
        if count < _FEWEST_IMAGES:
            raise Inapplicable(f"{source} are too few to learn what is familiar from")
        tensors: dict[str, Tensor] = {}
        for number, reference in enumerate(references):
            tensors |= prefixed(str(number), self.fitted(reference))
        missing = classes - len(first.labels.unique())
        warning = f"{missing:,} of {classes:,} classes are not among its {source}, so they may look unfamiliar."
        return self.with_state(tensors, f"features of {source}", warning if missing and self.needs_every_class else "")

    def score(self, output: Predictions) -> Tensor:
        assert output.features is not None
        networks = grouped(self.tensors)
        each = [
            self.score_features(networks[str(number)], features.flatten(0, 1)).unflatten(0, features.shape[:2])
            for number, features in enumerate(output.features.chunk(len(networks), 1))
        ]
        return torch.cat(each, 1).mean(1)

    def _predictions(self, inputs: Inputs, labels: Any = None) -> tuple[Predictions, ArrayStyle]:
        """Read only the features. The predictions' logits have no columns."""
        if "features" not in inputs:
            raise InputError(f"{type(self).__name__} needs features=: the (N, width) inputs of the last layer.")
        features = read_features(inputs["features"])
        return Predictions(features[:, :0], features=features[:, None]), ArrayStyle.of(inputs["features"])

    def _held_out(self, inputs: Inputs, labels: Any, last_layer: Any, groups: Any, void: Void) -> LabelledPredictions:
        """Labels only say which images share a class here, so they may be names, and some classes may be absent."""
        output, _ = self._predictions(inputs)
        assert output.features is not None
        features = output.features[:, 0]
        numbers = number_distinct([0] * len(features) if labels is None else labels, len(features), "labels")
        layers = (read_last_layer(last_layer, features, inputs.get("logits")),) if self.needs_last_layer else ()
        placeholder = features.new_zeros(()).expand(len(features), len(numbers.unique()))
        rows = labelled_rows(replace(output, logits=placeholder), numbers.to(features.device), groups)
        return replace(rows, last_layers=layers)


def unit(features: Tensor) -> Tensor:
    """Scale each row to length 1. A row of zeros gets a direction in which every entry is negative, as no ReLU's is."""
    length = torch.linalg.vector_norm(features, dim=-1, keepdim=True)
    return (features / length.clamp(min=1e-20)).sub_((length == 0) * features.shape[-1] ** -0.5)


def principal_axes(rows: Tensor, origin: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """Return the sum of squares along each principal axis, largest first, and the (width, axes) directions.

    Axes whose sum is lost in rounding are left out.
    """
    few = len(rows) < rows.shape[1]  # then the smaller product has the same spectrum
    chunks = [(rows - origin).T] if few else (chunk - origin for chunk in rows.split(CHUNK))
    squares, vectors = torch.linalg.eigh(_lower_product(chunks, rows.new_zeros([min(rows.shape)] * 2)).cpu().double())
    kept = squares > 1e-7 * squares[-1]
    squares, vectors = squares[kept].flip(0).to(rows), vectors[:, kept].flip(1).to(rows)
    return squares, torch.linalg.qr((rows - origin).T @ vectors).Q if few else vectors


def _lower_product(chunks: Iterable[Tensor], total: Tensor) -> Tensor:
    """Add each chunk.T @ chunk to the total, skipping most of the upper triangle, which `eigh` does not read."""
    for chunk in chunks:
        for start in range(0, len(total), _STRIP):
            strip = slice(start, start + _STRIP)
            total[start:, strip].addmm_(chunk[:, start:].T, chunk[:, strip])
    return total
