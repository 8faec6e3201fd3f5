"""Decide whether an output of a network is logits, a softmax or sigmoids.

There are three sources of evidence: the values on real images, the operations that made them, and, where those are
hidden or unusual, whether extreme inputs can drive the values out of [0, 1].
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from surefoot.core.probabilities import SLACK, in_unit_range, misses_sum_of_one
from surefoot.models.examples import on_grid
from surefoot.models.logits import Kind, OutputPath, output_tensors

OVERSHOOT = 0.3  # how far bicubic upsampling can carry probabilities out of [0, 1]

_GAINS = (-100, -3, 0, 3, 100)
# The operations that decide a tensor's kind.
_MAKERS: dict[str, Kind] = {"sigmoid": "sigmoid", "special_expit": "sigmoid", "softmax": "softmax"}
_MAKERS |= dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"), "logits")
# Operations that move, average or clip values, and so leave them the kind that they were.
_KEEPERS = (
    "view reshape flatten unflatten squeeze unsqueeze permute transpose movedim contiguous clone detach to float half "
    "double cpu getitem cat concat stack split chunk unbind flip rot90 mean sum amax max maximum add radd iadd mul "
    "rmul imul div truediv itruediv interpolate pad dropout avg_pool2d avg_pool3d adaptive_avg_pool2d "
    "adaptive_avg_pool3d max_pool2d adaptive_max_pool2d"
)
_KEEP_ANY = frozenset(_KEEPERS.split())
_KEEP_PROBABILITIES = _KEEP_ANY | {"clamp", "clip", "clamp_min", "clamp_max", "round"}


@torch.no_grad()
def traced_kinds(module: nn.Module, images: Tensor) -> dict[OutputPath, Kind | None]:
    """Return each output's kind, judged by the operations that made it. ONNX and TorchScript hide those."""
    with _Trace() as trace:
        raw = module(images.clone())
    return {path: trace.kinds.get(values) for path, values in output_tensors(raw)}


class _Trace(TorchFunctionMode):
    """Follows the result of each layer, softmax and sigmoid for as long as it is only moved, averaged or clipped."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds: Any = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        kind = _MAKERS.get(name)
        if kind is None and name in _KEEP_PROBABILITIES:
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            kinds = {self.kinds.get(each) for each in given if each.is_floating_point() and each.numel() > 1}
            if len(kinds) == 1 and (name in _KEEP_ANY or "logits" not in kinds):
                kind = kinds.pop()
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self.kinds[each] = kind
        return result


def decide_kind(values: Tensor, traced: Kind | None, extremes: Callable[[], Tensor]) -> Kind | None:
    """The kind of one output, or None where the evidence conflicts.

    Args:
        values: The output on real images, as (answers, width).
        traced: What `traced_kinds` found for it.
        extremes: Gives the output on extreme inputs, as `extreme_rows` does. It is called only where that is needed.
    """
    several = values.shape[1] > 1
    if traced == "softmax" and several and values.min() >= -OVERSHOOT:
        return "softmax"  # a sum of several softmaxes, or percentages, are normalised correctly too
    if not in_unit_range(values, OVERSHOOT):
        return None if traced in ("sigmoid", "softmax") else "logits"
    sums_to_one = several and not misses_sum_of_one(values).any()
    if traced == "logits" and not sums_to_one:
        return "logits"
    if traced is not None and not several:
        return "sigmoid"  # one channel of a softmax is read as a sigmoid is
    values_and_extremes = torch.cat([values, extremes()])
    # Good independent sigmoids also sum to 1 on images that show one class each, but not on any input.
    if sums_to_one and not misses_sum_of_one(values_and_extremes).any():
        return "softmax"
    # Upsampling overshoots only at an edge between values near 0 and values near 1.
    has_edges = values_and_extremes.max() - values_and_extremes.min() > 0.9
    if traced == "sigmoid" or in_unit_range(values_and_extremes, OVERSHOOT if has_edges else SLACK):
        return "sigmoid"
    # Values that fill [0, 1] and end there look like probabilities. In a narrow band, they lie there by chance.
    fills_range = in_unit_range(values) and values.min() < SLACK and values.max() > 1 - SLACK
    return None if fills_range or sums_to_one else "logits"


@torch.no_grad()
def extreme_rows(scores_of: Callable[[Tensor], Tensor], images: Tensor, width: int) -> Tensor:
    """Return (answers, width) scores for inputs far outside the usual range.

    `scores_of` runs the network, and returns (N, width, *spatial).
    """
    parts = [images.new_zeros(0, width)]
    for gain in _GAINS:
        with suppress(Exception):  # the user's own code may refuse such an input, which then shows nothing
            rows = on_grid(scores_of(images * gain), 2).float().movedim(1, -1).flatten(0, 1)
            parts.append(rows[rows.isfinite().all(1)])
    return torch.cat(parts)
