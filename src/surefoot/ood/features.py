"""What the scores of features share: one fit for each network, and the mean over members."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from surefoot.core.estimator import Inapplicable
from surefoot.core.predictions import FeatureSet, LabelledPredictions, Predictions
from surefoot.core.storage import grouped, prefixed
from surefoot.ood.score import Score

Tensors = Mapping[str, Tensor]

CHUNK = 4096  # rows, whose temporaries stay in the processor's cache
_STRIP = 128
_FEWEST_IMAGES = 4
_FITTED: WeakKeyDictionary[FeatureSet, dict[str, Tensors]] = WeakKeyDictionary()


class FeatureScore(Score):
    """A subclass says what to keep of one network's familiar features, and how to measure others against that."""

    needs = frozenset({"features", "training features"})
    needs_every_class = False

    @staticmethod
    @abstractmethod
    def fit_features(reference: FeatureSet) -> Tensors: ...

    @staticmethod
    @abstractmethod
    def score_features(fitted: Tensors, features: Tensor) -> Tensor:
        """(rows, width) features of that network to (rows,). Higher is more familiar."""

    @classmethod
    def fitted(cls, reference: FeatureSet) -> Tensors:
        """Call `fit_features` once for each FeatureSet, so that all folds share the tensors and store them once."""
        known = _FITTED.setdefault(reference, {})
        if cls.name not in known:
            known[cls.name] = cls.fit_features(reference)
        return known[cls.name]

    def fitted_to(self, held_out: LabelledPredictions) -> Self:
        if not (references := held_out.familiar_features()):
            raise Inapplicable(
                "it needs an image's features, which only a PyTorch classifier with a linear last layer has "
                "(saved outputs, ONNX and TorchScript files, pixels and boxes have none)"
            )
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


def unit(features: Tensor) -> Tensor:
    """At length 1. All zeros have no direction, and get the one opposite to whatever a ReLU gives."""
    length = torch.linalg.vector_norm(features, dim=-1, keepdim=True)
    return (features / length.clamp(min=1e-20)).sub_((length == 0) * features.shape[-1] ** -0.5)


def principal_axes(rows: Tensor, origin: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """The sums of squares along each, falling, and the (width, axes) directions, but for those lost in rounding."""
    few = len(rows) < rows.shape[1]  # then the smaller product has the same spectrum
    chunks = [(rows - origin).T] if few else (chunk - origin for chunk in rows.split(CHUNK))
    squares, vectors = torch.linalg.eigh(_lower_product(chunks, rows.new_zeros([min(rows.shape)] * 2)).cpu().double())
    kept = squares > 1e-7 * squares[-1]
    squares, vectors = squares[kept].flip(0).to(rows), vectors[:, kept].flip(1).to(rows)
    return squares, torch.linalg.qr((rows - origin).T @ vectors).Q if few else vectors


def _lower_product(chunks: Iterable[Tensor], total: Tensor) -> Tensor:
    """Adds up each chunk.T @ chunk, but for most of the upper triangle, which `eigh` does not read."""
    for chunk in chunks:
        for start in range(0, len(total), _STRIP):
            strip = slice(start, start + _STRIP)
            total[start:, strip].addmm_(chunk[:, start:].T, chunk[:, strip])
    return total
