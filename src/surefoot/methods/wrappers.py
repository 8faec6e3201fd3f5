"""MC dropout and ensembles, for a user's own code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.seeds import image_seeds
from surefoot.methods.mixture import entropy, mix
from surefoot.methods.sampler import Sampler
from surefoot.models.logits import unwrap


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
        self._sampler, self._seed = Sampler(network, passes), seed

    def __call__(self, images: Tensor) -> Prediction:
        return _prediction(self._sampler(images, image_seeds(self._seed, map(digest, images))))


class Ensemble:
    """The mean of several networks' probabilities. It runs copies of them as they are now, in evaluation mode."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        keys = [digest(repr(network), network.state_dict()) for network in networks]
        if len(keys) < 2:
            raise InputError(f"An ensemble needs at least 2 networks, not {len(keys)}.")
        check_distinct(keys, "The ensemble")
        self._samplers = [Sampler(network) for network in networks]

    def __call__(self, images: Tensor) -> Prediction:
        return _prediction(raw for sampler in self._samplers for raw in sampler(images))


def check_distinct(keys: Sequence[str], name: str) -> None:
    if len(set(keys)) < len(keys):
        raise InputError(f"{name}: two members are identical, and their agreement would read as certainty. Drop one.")


def _prediction(passes: Iterable[Any]) -> Prediction:
    output = mix(_logits(passes))
    assert output.mutual_information is not None
    probs = output.logits.softmax(1).contiguous()
    confidence, label = probs.max(1)
    return Prediction(probs, label, confidence, entropy(output.logits), output.mutual_information)


def _logits(passes: Iterable[Any]) -> Iterator[Tensor]:
    """(passes, N, classes, *spatial), one sigmoid logit as two classes."""
    shapes = set()
    for raw in passes:
        logits = unwrap(raw)
        if not isinstance(logits, Tensor):
            raise InputError(f"The network returns {type(logits).__name__}. It should return logits.")
        logits = logits[..., None] if logits.dim() == 2 else logits
        shapes.add(tuple(logits.shape[1:]))
        if len(shapes) > 1:
            raise InputError(f"The members' outputs differ in shape: {sorted(shapes)}. They must share their classes.")
        yield torch.cat([torch.zeros_like(logits), logits], 2) if logits.shape[2] == 1 else logits
