"""MC dropout and ensembles, for a user's own code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.seeds import content_seeds
from surefoot.methods.mixture import entropy, mix
from surefoot.methods.sampling.sampler import Sampler
from surefoot.models.logits import ScoreFormat, kind_of, unwrap
from surefoot.models.members import check_distinct


@dataclass(frozen=True)
class Prediction:
    """For each image, or each pixel of it. Entropy and mutual information are in nats."""

    probs: Tensor  # (N, classes, *spatial): the mean over passes or members
    label: Tensor
    confidence: Tensor
    entropy: Tensor  # of `probs`: all the uncertainty
    mutual_information: Tensor  # the part of it that comes from disagreement


class MCDropout:
    """Several passes with a network's dropout on, and all else as in evaluation.

    It runs a copy of the network as it is now. An image's masks depend only on its pixels and the seed.
    """

    def __init__(self, network: nn.Module, passes: int = 20, seed: int = 0) -> None:
        if passes < 2:
            raise InputError(f"MC dropout needs at least 2 passes, not {passes}.")
        self._member, self._seed = _Member(network, passes), seed

    def __call__(self, images: Tensor) -> Prediction:
        return _prediction(self._member(images, content_seeds(self._seed, images)))


class Ensemble:
    """The mean of several networks' probabilities. It runs copies of them as they are now, in evaluation mode."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        keys = [digest(network) for network in networks]
        if len(keys) < 2:
            raise InputError(f"An ensemble needs at least 2 networks, not {len(keys)}.")
        check_distinct(keys, "The ensemble")
        self._members = [_Member(network) for network in networks]

    def __call__(self, images: Tensor) -> Prediction:
        return _prediction(logits for member in self._members for logits in member(images))


class _Member:
    """A network's passes as (passes, N, classes, *spatial) logits. What it returns is settled on the first batch."""

    def __init__(self, network: nn.Module, passes: int = 1) -> None:
        self._network, self._passes = copy_module(network).eval(), passes
        self._sampler: Sampler | None = None

    def __call__(self, images: Tensor, seeds: Tensor | None = None) -> Iterator[Tensor]:
        if self._sampler is None:
            self._scores = self._settle(images[:2])
            self._sampler = Sampler(self._network, self._passes)
            del self._network
        for raw in self._sampler(images, seeds):
            values = unwrap(raw)
            yield self._scores.to_logits(_with_classes(values.flatten(0, 1))).unflatten(0, values.shape[:2])

    @torch.inference_mode(False)
    @torch.no_grad()
    def _settle(self, images: Tensor) -> ScoreFormat:
        values = unwrap(self._network.to(images.device)(images.clone()))
        if not isinstance(values, Tensor):
            raise InputError(f"The network returns {type(values).__name__}. It should return class scores.")
        values = _with_classes(values)
        return ScoreFormat(kind_of(self._network, images.clone(), values), values.shape[1], is_matrix=values.dim() == 2)


def _with_classes(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values


def _prediction(passes: Iterable[Tensor]) -> Prediction:
    output = mix(_alike(passes))
    assert output.mutual_information is not None
    probs = output.logits.softmax(1).contiguous()
    confidence, label = probs.max(1)
    return Prediction(probs, label, confidence, entropy(output.logits), output.mutual_information)


def _alike(passes: Iterable[Tensor]) -> Iterator[Tensor]:
    shapes = set()
    for logits in passes:
        shapes.add(tuple(logits.shape[1:]))
        if len(shapes) > 1:
            raise InputError(f"The members' outputs differ in shape: {sorted(shapes)}. They must share their classes.")
        yield logits
