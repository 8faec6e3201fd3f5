"""Comparing the outputs of two ways of running a network."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from surefoot.core.pipeline import Raw


def agree(found: Raw, expected: Raw) -> bool:
    """Return whether two outputs are equal up to rounding, which may be coarse on an accelerator or in 16 bits."""
    ours, theirs = tree_leaves(found), tree_leaves(expected)
    return len(ours) == len(theirs) and all(map(_close, ours, theirs))


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 2e-4 if expected.is_cpu and expected.itemsize >= 4 else 1e-2
    scale = float(expected.float().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance * scale, equal_nan=True)
