"""Scores that read features through the classifier's own last layer."""

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.estimator import Inapplicable
from surefoot.core.predictions import FeatureSet, LastLayer
from surefoot.ood.features import CHUNK, FeatureScore, Tensors, principal_axes


class Vim(FeatureScore):
    """Energy, less a virtual logit: the features' length outside their principal space (Wang et al. 2022)."""

    name = "vim"

    @staticmethod
    def fit_features(reference: FeatureSet) -> Tensors:
        features, (weight, bias) = reference.features, _last_layer(reference)
        if len(weight) == 2 and not weight[0].any():  # a lone logit must favour neither class
            weight, bias = weight - weight.mean(0), bias - bias.mean()
        origin = -torch.linalg.pinv(weight) @ bias
        _, axes = principal_axes(features, origin)
        # Few images would lie wholly within their own principal space, and leave nothing to scale the rest by.
        count = min(axes.shape[1] // 2, len(features) // 4)
        principal = axes[:, :count].contiguous()
        # For so many images, projecting on all the other axes halves the work of `score_features`'s two products.
        others = (axes if axes.shape[1] == len(axes) else torch.linalg.qr(principal, "complete").Q)[:, count:]
        residuals = [torch.addmm(-origin @ others, chunk, others).norm(dim=1) for chunk in features.split(CHUNK)]
        logits = functional.linear(features, weight, bias)
        top = logits.amax(1).mean()
        height = top.maximum((top - logits.mean()) / 2)  # the paper's, unless the logits lie mostly below 0
        scale = height / torch.cat(residuals).mean().clamp(min=1e-12)
        return {"weight": weight, "bias": bias, "origin": origin, "axes": principal, "scale": scale}

    @staticmethod
    def score_features(fitted: Tensors, features: Tensor) -> Tensor:
        energy = functional.linear(features, fitted["weight"], fitted["bias"]).logsumexp(1)
        offsets, axes = features - fitted["origin"], fitted["axes"]
        residuals = offsets.addmm(offsets @ axes, axes.T, alpha=-1)
        return energy - fitted["scale"] * torch.linalg.vector_norm(residuals, dim=1)


class Fdbd(FeatureScore):
    """The mean distance to the decision boundaries, over the distance from the mean feature (Liu and Qin 2024)."""

    name = "fdbd"

    @staticmethod
    def fit_features(reference: FeatureSet) -> Tensors:
        return _last_layer(reference)._asdict() | {"mean": reference.features.mean(0)}

    @staticmethod
    def score_features(fitted: Tensors, features: Tensor) -> Tensor:
        logits = functional.linear(features, fitted["weight"], fitted["bias"])
        top, predicted = logits.max(1)
        # Only the predicted class's row of the distances between weights: all of them would be classes².
        weight = fitted["weight"] - fitted["weight"].mean(0)
        squares = weight.square().sum(1)
        apart = (squares[predicted, None] + squares - 2 * weight[predicted] @ weight.T).clamp(min=1e-12).sqrt()
        boundaries = ((top[:, None] - logits) / apart).sum(1) / (len(weight) - 1)
        return boundaries / torch.linalg.vector_norm(features - fitted["mean"], dim=1).clamp(min=1e-8)


def _last_layer(reference: FeatureSet) -> LastLayer:
    if reference.last_layer is None:
        raise Inapplicable("it needs the weight and the bias of the classifier's last layer")
    return reference.last_layer
