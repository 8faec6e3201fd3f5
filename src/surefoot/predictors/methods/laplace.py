"""The last-layer Laplace approximation (Kristiadi et al. 2020; Daxberger et al. 2021).

The last layer turns features f into logits z = W f + b. Its weights get a Gaussian posterior, centred on the trained
ones, whose precision is the generalised Gauss-Newton matrix (GGN) plus the prior's precision times the identity. For
one linear layer the GGN is the exact Hessian of the summed cross-entropy:

    the sum over images of (diag(p) - p p') ⊗ f f', with p = softmax(z)

It is approximated by its diagonal, or by the Kronecker product of the sum of the first factor and the mean of the
second, with the biases as a block of their own. Each logit then has a variance v, and the probit approximation gives
the probabilities without sampling: softmax(z / sqrt(1 + pi v / 8)). A segmenter's pixels take the place of images.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from surefoot.core.copying import copy_module
from surefoot.core.errors import InputError
from surefoot.core.options import Options
from surefoot.core.pipeline import Raw
from surefoot.core.predictions import FOLDS
from surefoot.core.storage import Entry
from surefoot.data.loader import Loader
from surefoot.models.surgery import LAYERS, layer_calls
from surefoot.predictors.method import PLAIN, BaseMethod, Costs, Resources
from surefoot.predictors.network import DerivedPredictor, Forward, Network, NetworkPredictor

Structure = Literal["kronecker", "diagonal"]
Tensors = Mapping[str, Tensor]

_WIDEST_KRONECKER = 4096  # features or classes, beyond which a factor takes too long to decompose
_PRIOR_RANGE = (1e-6, 1e9)
_NO_LAYER = "the model's class scores do not come straight from one linear layer or 1×1 convolution"
_BUFFER = "laplace_"  # the prefix of the posterior's tensors on a segmenter's last layer


class LaplaceOptions(Options):
    """The [laplace] table of a study file."""

    structure: Structure | None = None  # unless given, Kronecker-factored where the layer is small enough
    prior_precision: float | None = Field(None, gt=0)  # unless given, the one with the highest marginal likelihood
    images: int = Field(10_000, ge=1)  # the most that are read; their sums are scaled up to the whole set


def curvature_sums(features: Tensor, outputs: Tensor, structure: Structure) -> dict[str, Tensor]:
    """The sums from which the GGN is approximated. Those of several batches add up. They need no labels.

    Args:
        features: (rows, width) inputs of the last layer.
        outputs: Its (rows, classes) outputs. A single column is the logit of the second of two classes.
        structure: The approximation that they are for.
    """
    probs = _two_sided(outputs).softmax(1)
    sums = {"rows": features.new_full((), len(features))}
    if structure == "kronecker":
        return sums | {"features": features.T @ features, "probs": probs.T @ probs}
    curvature = (probs * (1 - probs))[:, -outputs.shape[1] :]
    return sums | {"weights": curvature.T @ features.square(), "biases": curvature.sum(0)}


def fit_posterior(sums: Tensors, layer: Any, prior_precision: float | None = None) -> tuple[dict[str, Tensor], float]:
    """The tensors from which `logit_variances` works, and the prior's precision.

    Args:
        sums: From `curvature_sums`, on the CPU.
        layer: The last layer.
        prior_precision: By default, the one that maximises the marginal likelihood.
    """
    sums, classes = {name: each.double() for name, each in sums.items()}, len(layer.weight)
    posterior, shares = {}, None
    if "features" in sums:
        # Each row of diag(p) - p p' sums to 0. Taking the diagonal from that avoids cancellation where p is near 1.
        between = sums["probs"].clone().fill_diagonal_(0)
        of_biases, class_basis = _eigen((between.sum(1).diag() - between)[-classes:, -classes:])
        of_features, posterior["basis"] = _eigen(sums["features"] / sums["rows"])
        of_weights, shares = of_biases.outer(of_features), class_basis.square()
    else:
        of_weights, of_biases = sums["weights"], sums["biases"]
    eigenvalues = of_weights if layer.bias is None else torch.column_stack([of_weights, of_biases])
    if prior_precision is None:
        squared_norm = sum(float(each.detach().double().square().sum()) for each in layer.parameters())
        prior_precision = _likeliest_prior(eigenvalues, squared_norm)
    variances = 1 / (eigenvalues + prior_precision)
    variances = variances if shares is None else shares @ variances
    posterior["weight_variances"] = variances[:, : of_weights.shape[1]]
    posterior["bias_variances"] = variances[:, of_weights.shape[1] :].sum(1)  # 0 for a layer without biases
    return {name: each.float().contiguous() for name, each in posterior.items()}, prior_precision


def logit_variances(features: Tensor, posterior: Tensors) -> Tensor:
    """The (..., classes) variances of the last layer's outputs, for (..., width) features."""
    rotated = features @ posterior["basis"] if "basis" in posterior else features
    return functional.linear(rotated * rotated, posterior["weight_variances"], posterior["bias_variances"])


def _probit(outputs: Tensor, features: Tensor, posterior: Tensors) -> Tensor:
    """The layer's outputs, shrunk by the probit approximation. Classes and features are on the last axis."""
    return outputs / (1 + math.pi / 8 * logit_variances(features.float(), posterior)).sqrt()


def _likeliest_prior(eigenvalues: Tensor, squared_norm: float) -> float:
    """The marginal likelihood has its one maximum where prior × squared norm = sum e / (e + prior) (MacKay 1992)."""
    low, high = _PRIOR_RANGE
    for _ in range(30):
        middle = math.sqrt(low * high)
        is_high = middle * squared_norm > float((eigenvalues / (eigenvalues + middle)).sum())
        low, high = (low, middle) if is_high else (middle, high)
    return math.sqrt(low * high)


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp(min=0), vectors


def _two_sided(outputs: Tensor) -> Tensor:
    """Logits with the classes last. A single one becomes the second of two."""
    return torch.cat([torch.zeros_like(outputs), outputs], -1) if outputs.shape[-1] == 1 else outputs


class LaplacePredictor(DerivedPredictor):
    """Shrinks each logit of its network by that logit's variance.

    A classifier's plain pass gives its features, so that pass is shared with other methods. A segmenter tiles, resizes
    or crops after its last layer, so a copy of it is run with a hook on that layer.
    """

    name = "laplace"

    @cached_property
    def runner(self) -> NetworkPredictor:
        if self.network.model.feature_layer:
            return self.plain
        module = copy_module(self.network.module)
        layer = module.get_submodule(self.settings["layer"])
        for name, tensor in self.tensors.items():  # as buffers, they move to the device with the layer
            layer.register_buffer(_BUFFER + name, tensor)
        layer.register_forward_hook(_shrink_maps)
        return NetworkPredictor(replace(self.network, module=module))

    def outputs(self, forward: Forward, images: Tensor) -> Iterable[Raw]:
        raw = forward(images)
        if not self.network.model.feature_layer:
            return [raw]
        # The layer's outputs are computed again, since the network may have put them through a softmax.
        features, tensors = raw["features"].float(), self.tensors_on(images.device)
        outputs = functional.linear(features, tensors["weight"], tensors.get("bias"))
        return [raw | {"logits": _two_sided(_probit(outputs, features, tensors))}]


def _shrink_maps(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    posterior = {name.removeprefix(_BUFFER): each for name, each in layer.named_buffers()}
    axis = _channel_axis(layer)
    return _probit(outputs.movedim(axis, -1), inputs[0].movedim(axis, -1), posterior).movedim(-1, axis)


def _channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear) else 1


class Laplace(BaseMethod):
    name = "laplace"
    description = "with a Gaussian posterior on its last layer"
    tables = MappingProxyType({"laplace": LaplaceOptions})
    needs = ("model", "layers", "class scores", "held-out images")
    stored = (LaplacePredictor,)

    def why_unavailable(self, run: Resources) -> str:
        if _layer_name(run, run.start()) is None:
            return _NO_LAYER
        if run.training_images is None and len(run.held_out.folds.unique()) < 2:
            return "there are too few images, or groups of them, to fit on some and judge on others. Give --train"
        return ""

    def predictors(self, run: Resources, seen: Collection[int]) -> Sequence[NetworkPredictor]:
        folds = (0,) if run.training_images else tuple(sorted(seen))  # a fit on the training images serves every fold
        return [run.once((self.name, folds), partial(_fitted, run, folds))]

    def summary(self, predictors: Sequence[Any]) -> str:
        settings = predictors[0].settings
        return f"{settings['structure']}, on {settings['images']}, prior precision {settings['prior_precision']:.3g}"

    def costs(self, run: Resources, images: int) -> Costs:
        passes = len(_images_to_read(run)) + (0 if run.model.feature_layer else images)
        seconds = passes * run.seconds_per_image()
        return super().costs(run, images) | {self.name: (seconds, seconds)}


METHODS = (Laplace(),)


def _images_to_read(run: Resources) -> Loader:
    images = run.training_images or run.held_out
    return run.once(_images_to_read, lambda: images.random_part(run.options(LaplaceOptions).images))


def _fitted(run: Resources, folds: Sequence[int]) -> LaplacePredictor:
    """Fit on these folds of the held-out images. All training images count as fold 0."""
    options, network, loader = run.options(LaplaceOptions), run.network(PLAIN), _images_to_read(run)
    # The check is repeated on the trained network: a layer after the last one may have begun as the identity.
    if (name := run.once(_layer_name, lambda: _layer_name(run, network))) is None:
        raise InputError(f"The method laplace cannot be used: {_NO_LAYER}.")
    layer: Any = network.module.get_submodule(name)
    structure = options.structure or ("kronecker" if max(layer.weight.shape) <= _WIDEST_KRONECKER else "diagonal")
    kind = "training images" if run.training_images else "held-out images"
    key = "laplace", network.key, name, structure, loader.key, kind

    def measure() -> Entry:
        batches = run.batches(f"{kind.capitalize()}, for the Laplace approximation", loader)
        by_fold = ((0 if run.training_images else fold, batch.images) for fold, batch in batches)
        return Entry(_sums_by_fold(network, name, structure, by_fold, 1 if run.training_images else FOLDS, run.device))

    by_fold = run.once(key, lambda: run.cached(key, measure)).tensors
    scale = len(run.training_images or run.held_out) / len(loader)
    sums = {part: each[list(folds)].double().sum(0) * scale for part, each in by_fold.items()}
    sums["rows"] = sums["rows"].clamp(min=1)  # a few images that are read may all lie in the fold that is left out
    tensors, prior = fit_posterior(sums, layer, options.prior_precision)
    if network.model.feature_layer:
        tensors["weight"] = layer.weight.detach().flatten(1).float()
        tensors |= {} if layer.bias is None else {"bias": layer.bias.detach().float()}
    settings = {"layer": name, "structure": structure, "images": kind, "prior_precision": prior}
    return LaplacePredictor.around(run.predictor(network), run.task, settings, tensors)


@torch.no_grad()
def _sums_by_fold(
    network: Network,
    name: str,
    structure: Structure,
    batches: Iterable[tuple[int, Any]],
    folds: int,
    device: torch.device,
) -> dict[str, Tensor]:
    """`curvature_sums` over batches of images, each after its fold. Each sum gets a first axis for the folds."""
    module = copy_module(network.module)
    wrapped, layer = network.wrap(module).eval().to(device), module.get_submodule(name)
    totals: dict[str, Tensor] = {}

    def add(fold: int, _: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        both = (each.float().movedim(_channel_axis(layer), -1) for each in (inputs[0], outputs))
        if network.model.feature_layer:  # a classifier's 1×1 convolution is followed by the mean over its map
            features, outputs = (each.reshape(len(each), -1, each.shape[-1]).mean(1) for each in both)
        else:
            features, outputs = (each.flatten(0, -2) for each in both)
        for part, values in curvature_sums(features, outputs, structure).items():
            if part not in totals:
                totals[part] = values.new_zeros(folds, *values.shape)
            totals[part][fold] += values

    for fold, images in batches:
        with layer.register_forward_hook(partial(add, fold)):
            wrapped(images.clone())
    totals = {part: each.cpu() for part, each in totals.items()}
    if not all(each.isfinite().all() for each in totals.values()):
        raise InputError(f"{network.model.name} gives NaN or infinity on some of the images that laplace is fitted on.")
    return totals


def _layer_name(run: Resources, network: Network) -> str | None:
    """The name of the layer whose outputs are the logits, if there is one."""
    find = _classifiers_layer if run.model.feature_layer else _segmenters_layer
    return find(network, run.example.cpu())


@torch.no_grad()
def _classifiers_layer(network: Network, images: Tensor) -> str | None:
    """The layer that takes the features, if nothing but a mean and a softmax follows it."""
    layer: Any = network.last_layer
    if not isinstance(layer, nn.Linear) and layer.weight.shape[2:].numel() > 1:
        return None
    raw = network.runnable()(images.clone())
    outputs = functional.linear(raw["features"], layer.weight.flatten(1), layer.bias)
    return network.model.feature_layer.strip(".") if _same_probs(raw["logits"], outputs) else None


@torch.no_grad()
def _segmenters_layer(network: Network, images: Tensor) -> str | None:
    """The last pointwise layer with this property: if it gives the same logits everywhere, so does the network."""
    wrapped = network.wrap(network.module)
    logits, names = wrapped(images.clone()), {layer: name for name, layer in network.module.named_modules()}
    for layer in dict.fromkeys(layer for _, layer, _ in reversed(layer_calls(wrapped, LAYERS, images.clone()))):
        if logits.dim() > 2 and max(2, len(layer.weight)) == logits.shape[1] and _is_pointwise(layer):
            planted = torch.linspace(-1, 2, len(layer.weight))
            with layer.register_forward_hook(partial(_constant_maps, planted)):
                if _same_probs(wrapped(images.clone()), planted):
                    return names[layer]
    return None


def _is_pointwise(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return True
    is_padded = not isinstance(layer.padding, str) and any(layer.padding)
    return {*layer.kernel_size, *layer.stride, layer.groups} == {1} and not is_padded


def _constant_maps(values: Tensor, layer: nn.Module, _: Any, outputs: Tensor) -> Tensor:
    axis = _channel_axis(layer)
    return (torch.zeros_like(outputs).movedim(axis, -1) + values).movedim(-1, axis)


def _same_probs(logits: Tensor, outputs: Tensor) -> bool:
    """Whether a network's (N, classes, *spatial) logits give the probabilities of a layer's (..., classes) outputs."""
    found, expected = logits.movedim(1, -1).float().log_softmax(-1), _two_sided(outputs).float().log_softmax(-1)
    return torch.allclose(found.clamp(min=-8), expected.clamp(min=-8), atol=1e-2)
