"""MC dropout and ensembles, for a user's own code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from surefoot.core.copying import copy_module
from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.process import library_call
from surefoot.core.seeds import content_seeds
from surefoot.models.logits import OutputPath, ScoreFormat, output_tensors, unwrap
from surefoot.models.output_kind import decide_kind, extreme_rows, traced_kinds
from surefoot.models.weights import check_distinct
from surefoot.predictors.mixture import entropy, mix, with_absent_class
from surefoot.predictors.sampling.sampler import Sampler


@dataclass(frozen=True)
class Prediction:
    """What `MCDropout` and `Ensemble` return for each image, or for each pixel of it.

    With `multilabel`, every field is (N, labels, *spatial), and `label` is 1 where a probability is above 0.5.

    Args:
        probs: (N, classes, *spatial) probabilities, averaged over the passes or members.
        label: (N, *spatial), the likeliest class.
        confidence: (N, *spatial), the probability of that class.
        entropy: (N, *spatial), the entropy of `probs` in nats. It measures all of the uncertainty.
        mutual_information: (N, *spatial), the part of the entropy that comes from disagreement, in nats.

    Example:
        >>> prediction = Ensemble([nn.Linear(4, 3), nn.Linear(4, 3)])(torch.randn(2, 4))
        >>> prediction.label.shape
        torch.Size([2])
    """

    probs: Tensor
    label: Tensor
    confidence: Tensor
    entropy: Tensor
    mutual_information: Tensor


class MCDropout:
    """Averages several forward passes with a network's dropout on, and everything else in eval mode.

    Args:
        network: A classifier or segmenter that has dropout; `add_dropout` inserts some. It is copied as it is now.
        passes: The number of forward passes, at least 2.
        seed: An image's dropout masks depend only on this seed and the image's pixels.
        multilabel: Each output is a sigmoid of its own, and is averaged by itself.

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(12, 3))
        >>> MCDropout(network, passes=10)(torch.randn(4, 3, 2, 2)).probs.shape
        torch.Size([4, 3])
    """

    def __init__(self, network: nn.Module, passes: int = 20, seed: int = 0, *, multilabel: bool = False) -> None:
        if passes < 2:
            raise InputError(f"MC dropout needs at least 2 passes, not {passes}.")
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
            raise InputError(
                "MC dropout cannot switch on the dropout of a TorchScript module, which was fixed when it was traced "
                "or scripted. Give the PyTorch model that it was made from."
            )
        self._member, self._seed = _Member(network, multilabel, passes), seed

    @library_call()
    def __call__(self, images: Tensor) -> Prediction:
        """Predict a batch.

        Args:
            images: (N, channels, *spatial), preprocessed as the network expects. It runs on their device.
        """
        return _prediction(self._member(images, content_seeds(self._seed, images)), self._member.multilabel)


class Ensemble:
    """Averages the probabilities of several networks, each in eval mode.

    Args:
        networks: At least two classifiers or segmenters with the same classes. They are copied as they are now.
        multilabel: Each output is a sigmoid of its own, and is averaged by itself.

    Example:
        >>> members = [nn.Sequential(nn.Flatten(), nn.Linear(12, 3)) for _ in range(3)]
        >>> Ensemble(members)(torch.randn(4, 3, 2, 2)).mutual_information.shape
        torch.Size([4])
    """

    def __init__(self, networks: Sequence[nn.Module], *, multilabel: bool = False) -> None:
        keys = [digest(network) for network in networks]
        if len(keys) < 2:
            raise InputError(f"An ensemble needs at least 2 networks, not {len(keys)}.")
        check_distinct(keys, "The ensemble")
        self._members = [_Member(network, multilabel) for network in networks]

    @library_call()
    def __call__(self, images: Tensor) -> Prediction:
        """Predict a batch.

        Args:
            images: (N, channels, *spatial), preprocessed as the networks expect. They run on their device.
        """
        passes = (logits for member in self._members for logits in member(images))
        return _prediction(passes, self._members[0].multilabel)


class _Member:
    """Yields one network's passes as (passes, N, classes, *spatial) logits, whatever form its output has."""

    def __init__(self, network: nn.Module, multilabel: bool, passes: int = 1) -> None:
        self._network, self.multilabel, self._passes = copy_module(network).eval(), multilabel, passes
        self._sampler: Sampler | None = None

    def __call__(self, images: Tensor, seeds: Tensor | None = None) -> Iterator[Tensor]:
        if self._sampler is None:
            self._scores = self._output_format(images[:8])
            self._sampler = Sampler(self._network, self._passes)
            del self._network
        for raw in self._sampler(images, seeds):
            values = unwrap(raw)
            yield self._scores.to_logits(_with_classes(values.flatten(0, 1))).unflatten(0, values.shape[:2])

    @torch.inference_mode(False)
    @torch.no_grad()
    def _output_format(self, images: Tensor) -> ScoreFormat:
        """Find out whether the network returns logits, probabilities or a sigmoid."""
        network, images = self._network.to(images.device), images.clone()
        raw = network(images.clone())
        values = unwrap(raw)
        if not isinstance(values, Tensor):
            raise InputError(f"The network returns {type(values).__name__}. It should return class scores.")
        outputs = dict(output_tensors(raw))
        path = next(path for path, each in outputs.items() if each is values)
        values = _with_classes(values)
        _check_is_the_scores(path, values, outputs)
        rows = values.movedim(1, -1).flatten(0, -2).float()
        extremes = partial(extreme_rows, lambda given: _with_classes(unwrap(network(given))), images[:2], rows.shape[1])
        kind = decide_kind(rows, traced_kinds(network, images[:2]).get(path), extremes)
        if kind is None:
            raise InputError("It is unclear whether the network returns logits or probabilities. Return its logits.")
        if self.multilabel and (kind == "softmax" or values.shape[1] == 1):
            raise InputError("The network ends in a softmax or has one output, so it is not multi-label.")
        if kind == "sigmoid" and values.shape[1] > 1 and not self.multilabel:
            raise InputError(
                f"The network ends in {values.shape[1]} sigmoids, so it is a multi-label model. Pass multilabel=True."
            )
        return ScoreFormat(kind, values.shape[1], is_matrix=values.dim() == 2)


def _check_is_the_scores(path: OutputPath, values: Tensor, outputs: dict[OutputPath, Tensor]) -> None:
    """Refuse the first output of a tuple if it may be features. Without labels, nothing else can tell them apart."""
    if not path or isinstance(path[-1], str):
        return
    narrower = [each for each in outputs.values() if each.dim() == values.dim() and each.shape[1] < values.shape[1]]
    if narrower:
        raise InputError(
            f"The network returns outputs with {values.shape[1]} and {narrower[0].shape[1]} channels, and either may "
            "be its class scores. Return the scores alone, or in a dict under the key 'logits'."
        )


def _with_classes(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values


def _prediction(passes: Iterable[Tensor], multilabel: bool) -> Prediction:
    passes = _of_one_shape(passes)
    output = mix(map(with_absent_class, passes) if multilabel else passes)
    assert output.mutual_information is not None
    probs = output.logits.softmax(1).contiguous()
    confidence, label = probs.max(1)
    return Prediction(
        probs[:, 1] if multilabel else probs, label, confidence, entropy(output.logits), output.mutual_information
    )


def _of_one_shape(passes: Iterable[Tensor]) -> Iterator[Tensor]:
    shapes = set()
    for logits in passes:
        shapes.add(tuple(logits.shape[1:]))
        if len(shapes) > 1:
            raise InputError(f"The members' outputs differ in shape: {sorted(shapes)}. They must share their classes.")
        yield logits
