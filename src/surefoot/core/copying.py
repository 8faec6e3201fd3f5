"""A private copy of a user's module."""

import copy

import torch
from torch import Tensor, nn


@torch.inference_mode(False)  # weights that are copied in that mode, and then moved to a GPU, refuse to be viewed
def copy_module(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses computed tensors, such as pruned or normalised weights and kept activations."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})
