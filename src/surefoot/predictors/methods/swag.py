"""SWAG: a Gaussian over all the weights, fitted to the path of the optimiser (Maddox et al. 2019).

The usual network is trained further at a constant learning rate, and snapshots of its weights are taken on the way.
They give a mean, a variance for each weight, and the deviations D of the last K snapshots from the running mean. With
standard normal z1 and z2, a network is drawn as

    swag-diagonal:  mean + sqrt(variance) z1
    swag:           mean + sqrt(variance / 2) z1 + D z2 / sqrt(2 (K - 1))

Each drawn network gets BatchNorm statistics of its own. The networks are drawn once, and then used as an ensemble.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from surefoot.core.copying import copy_module
from surefoot.core.errors import InputError
from surefoot.core.options import Options
from surefoot.core.seeds import derive
from surefoot.core.storage import Entry
from surefoot.predictors.method import BaseMethod, Costs, Resources, Training
from surefoot.predictors.network import Network, NetworkPredictor
from surefoot.predictors.training import State, TrainingOptions, freeze


class SwagOptions(Options):
    """The [swag] table of a study file, which swag-diagonal reads too."""

    epochs: int | None = Field(None, ge=1)  # unless given, those of finetuning
    learning_rate: float | None = Field(None, gt=0)  # unless given, that of finetuning
    snapshots: int = Field(20, ge=2)  # evenly spaced over those epochs
    rank: int = Field(20, ge=2)  # K
    samples: int = Field(10, ge=2, le=100)
    scale: float = Field(1.0, gt=0)  # multiplies the covariance
    batchnorm_images: int = Field(5000, ge=1)  # training images on which each drawn network's statistics are measured


@dataclass(frozen=True)
class Snapshots:
    """The training callback that gathers the moments of the weights.

    It collects their `count`, their `mean`, the sum of their `squares` about it, and the last `rank` of their
    deviations as `deviation.0`, `deviation.1` and so on.
    """

    count: int
    rank: int

    def after_step(self, module: nn.Module, collected: State, step: int, steps: int) -> None:
        if step * self.count // steps == (step - 1) * self.count // steps:
            return
        weights = torch.cat([each.detach().reshape(-1).float() for each in module.parameters()]).cpu()
        if not collected:
            collected.update(count=torch.tensor(0), mean=weights.clone(), squares=torch.zeros_like(weights))
        taken = int(collected["count"].add_(1))
        # Welford's update, since the mean square less the squared mean would lose a small variance to rounding.
        before = weights - collected["mean"]
        deviation = weights - collected["mean"].add_(before, alpha=1 / taken)
        collected["squares"].addcmul_(before, deviation)
        collected[f"deviation.{(taken - 1) % self.rank}"] = deviation


def draw_weights(moments: State, seed: int, low_rank: bool, scale: float = 1.0) -> Tensor:
    """One sample of all the weights, as a vector in the order of `parameters()`.

    Args:
        moments: As `Snapshots` collects them.
        seed: Decides the sample, on any machine.
        low_rank: Whether half of the covariance comes from the deviations, or all of it from the variances.
        scale: Multiplies the covariance.
    """
    generator = torch.Generator().manual_seed(seed)
    variance = (moments["squares"] / moments["count"]).clamp_(min=0)
    noise = torch.randn(len(variance), generator=generator).mul_(variance.sqrt_())
    if low_rank:
        rank = sum(name.startswith("deviation.") for name in moments)
        for column, factor in enumerate(torch.randn(rank, generator=generator).tolist()):
            noise.add_(moments[f"deviation.{column}"], alpha=factor / math.sqrt(rank - 1))
        noise /= math.sqrt(2)
    return moments["mean"].add(noise, alpha=math.sqrt(scale))


@torch.no_grad()
def refresh_statistics(network: nn.Module, norms: Sequence[Any], batches: Iterable[Any]) -> None:
    """Set the running statistics of these normalisation layers to their means over some batches of images.

    The rest of the network stays in evaluation mode, as it will be when it answers.
    """
    network.eval()
    momenta = [norm.momentum for norm in norms]
    for count, images in enumerate(batches, 1):
        for norm in norms:
            norm.training, norm.momentum = True, 1 / count
        network(images)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm.momentum = False, momentum


@dataclass(frozen=True)
class _Exploration(Training):
    def options(self, run: Resources) -> TrainingOptions:
        stated = run.options(SwagOptions).model_dump(include={"epochs", "learning_rate"}, exclude_none=True)
        return super().options(run).model_copy(update={"schedule": "constant", **stated})

    def callback(self, run: Resources) -> Snapshots:
        options = run.options(SwagOptions)
        return Snapshots(options.snapshots, options.rank)


class Swag(BaseMethod):
    name = "swag"
    description = "the mean of networks drawn from a Gaussian around the optimiser's path"
    tables = MappingProxyType({"swag": SwagOptions})
    training = _Exploration("swag", continues=True)
    needs = ("model", "layers")
    ensemble = True
    low_rank: ClassVar[bool] = True

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        moments = run.trained(self.training).collected
        if moments["count"] < 2:
            raise InputError(f"{self.name} needs two training steps or more, and had one. Raise swag.epochs.")
        if not moments["squares"].isfinite().all():
            raise InputError(f"Training diverged while {self.name} took its snapshots. Lower swag.learning_rate.")
        return [run.predictor(self._drawn(run, number)) for number in range(run.options(SwagOptions).samples)]

    def costs(self, run: Resources, images: int) -> Costs:
        options = run.options(SwagOptions)
        has_norms = bool(_norms(run.start().module))
        refreshed = has_norms * min(options.batchnorm_images, len(run.training_images or ()))
        seconds = options.samples * (images + refreshed) * run.seconds_per_image()
        return {self.name: (seconds, seconds)}

    def _drawn(self, run: Resources, number: int) -> Network:
        options, trained, training = run.options(SwagOptions), run.trained(self.training), self.training.options(run)
        weights = draw_weights(trained.collected, derive(run.seed, "swag", number), self.low_rank, options.scale)
        module = copy_module(trained.network.module)
        parameters = list(module.parameters())
        for parameter, values in zip(parameters, weights.split([each.numel() for each in parameters]), strict=True):
            parameter.detach().copy_(values.view(parameter.shape))
        frozen = {norm for part in freeze(module, training.freeze) for norm in _norms(part)}
        norms = nn.ModuleList(norm for norm in _norms(module) if norm not in frozen)

        def measure() -> Entry:
            title = f"Measuring BatchNorm for network {number + 1} ({self.name})"
            batches = (batch.images for batch in run.training_batches(title, training, options.batchnorm_images))
            refresh_statistics(trained.network.wrap(module).to(run.device), list(norms), batches)
            module.cpu()
            return Entry(dict(norms.named_buffers()))

        if norms:
            key = self.name, trained.key, number, options.scale, options.batchnorm_images
            measured = run.cached(key, measure).tensors
            for name, buffer in norms.named_buffers():
                buffer.copy_(measured[name])
        return replace(trained.network, module=module)


class DiagonalSwag(Swag):
    name = "swag-diagonal"
    description = "the mean of networks drawn from a diagonal Gaussian around the optimiser's path"
    low_rank = False


METHODS = Swag(), DiagonalSwag()


def _norms(module: nn.Module) -> list[nn.Module]:
    """The normalisation layers that keep running statistics."""
    return [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
