"""Checks the features, members and last layer that a user passes to a score."""

import math
from typing import Any

import torch
from torch import Tensor

from surefoot.core.arrays import as_tensor
from surefoot.core.errors import InputError
from surefoot.core.estimator_arrays import GivenOutputs
from surefoot.core.predictions import LastLayer, Predictions

_GIVE_LAST_LAYER = "Pass last_layer=, the classifier's final nn.Linear or its (weight, bias)."


def read_features(features: Any, rows: int | None = None) -> Tensor:
    """Return (N, width) float32 features. `rows` is the N that other inputs have, if there are any."""
    values = as_tensor(features, "The features").float()
    if values.dim() > 2 and values.shape[2:].numel() == 1:  # as after a global pooling layer
        values = values.flatten(1)
    if values.dim() != 2 or not values.shape[1] or rows not in (None, len(values)):
        mend = " Average a feature map over its positions first." if values.dim() > 2 else ""
        wanted = f"({'N' if rows is None else rows}, width)"
        raise InputError(f"The features have the shape {list(values.shape)}. It should be {wanted}.{mend}")
    if not (values.sum().isfinite() or values.isfinite().all()):
        raise InputError("The features hold NaN or infinity. Check the model, and its input's normalisation.")
    return values


def read_members(members: Any) -> tuple[GivenOutputs, Predictions]:
    """Check (N, members, classes, *spatial) logits. The predictions' own logits are those of the mean probabilities."""
    if isinstance(members, list | tuple) and members and hasattr(members[0], "shape"):
        raise InputError("members should be one array of (N, members, classes). Stack a list of them along axis 1.")
    values = as_tensor(members, "The members")
    if values.dim() < 3 or not values.shape[1]:
        raise InputError(f"The members have the shape {list(values.shape)}. It should be (N, members, classes).")
    try:
        given = GivenOutputs.read(values.flatten(0, 1), None)
    except InputError as error:
        raise InputError(str(error).replace("as probs=", "as their logarithms")) from None
    each = centred_logits(given).unflatten(0, values.shape[:2])
    return given, Predictions(each.log_softmax(2).logsumexp(1) - math.log(each.shape[1]), member_logits=each)


def centred_logits(given: GivenOutputs) -> Tensor:
    """Return the logits, with one sigmoid logit z as (−z/2, z/2), so that neither class looks the more familiar."""
    return given.logits - given.logits.mean(1, keepdim=True) if given.values.shape[1] == 1 else given.logits


def read_last_layer(last_layer: Any, features: Tensor, logits: Any) -> LastLayer:
    """Copy the last layer from a module or a (weight, bias) pair. Without one, recover it from the logits."""
    if last_layer is not None:
        weight, bias = _weight_and_bias(last_layer, features.shape[1])
    elif logits is not None:
        weight, bias = _recover_last_layer(features, GivenOutputs.read(logits, None).values)
    else:
        raise InputError(f"This score reads the features through the last layer. {_GIVE_LAST_LAYER}")
    if len(weight) == 1:  # one sigmoid logit is the second of two classes
        weight, bias = (torch.cat([torch.zeros_like(each), each]) for each in (weight, bias))
    return LastLayer(weight.to(features, copy=True), bias.to(features, copy=True))


def _weight_and_bias(last_layer: Any, width: int) -> tuple[Tensor, Tensor]:
    pair = (last_layer.weight, getattr(last_layer, "bias", None)) if hasattr(last_layer, "weight") else last_layer
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(f"The last layer cannot be a {type(last_layer).__name__}. {_GIVE_LAST_LAYER}")
    weight = as_tensor(pair[0], "The last layer's weight")
    weight = weight.flatten(1) if weight.dim() > 2 else weight  # a 1×1 convolution
    bias = weight.new_zeros(weight.shape[:1]) if pair[1] is None else as_tensor(pair[1], "The last layer's bias")
    if weight.shape[1:] != (width,) or bias.shape != weight.shape[:1]:
        raise InputError(
            f"The last layer has a weight of {list(weight.shape)} and a bias of {list(bias.shape)}. "
            f"For these features they should be (classes, {width}) and (classes,)."
        )
    return weight, bias


def _recover_last_layer(features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Solve logits = features @ weight.T + bias by least squares, and check that the solution is exact."""
    if logits.dim() != 2 or len(logits) != len(features):
        raise InputError(f"The logits have the shape {list(logits.shape)}. It should be ({len(features)}, classes).")
    design = torch.cat([features, features.new_ones(len(features), 1)], 1).cpu().double()
    if len(design) <= design.shape[1]:
        raise InputError(f"{len(design):,} images are too few to recover the last layer from. {_GIVE_LAST_LAYER}")
    targets = logits.cpu().double()
    solution = torch.linalg.lstsq(design, targets.nan_to_num(neginf=0), driver="gelsd").solution
    if not (design @ solution - targets).norm() <= 0.01 * targets.norm():
        raise InputError(f"The logits are not a linear function of these features. {_GIVE_LAST_LAYER}")
    return solution[:-1].T.contiguous(), solution[-1]
