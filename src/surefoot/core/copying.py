"""Copying a user's module, so that theirs is never changed."""

import copy

import torch
from torch import Tensor, nn


@torch.inference_mode(False)  # weights copied in inference mode and then moved to a GPU cannot be viewed
def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy, also of a module that holds computed tensors, which `deepcopy` alone refuses.

    Such tensors are pruned or normalised weights, and activations that a module keeps.
    """
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})
