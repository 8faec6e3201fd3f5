"""One forward pass, seen operator by operator: the level at which every kind of dropout looks the same."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.predictors.dispatch import DispatchMode
from surefoot.predictors.sampling.folding import Folding
from surefoot.predictors.sampling.kernels import Operator, quicker
from surefoot.predictors.sampling.masks import Mask
from surefoot.predictors.sampling.tape import Tape

aten = torch.ops.aten

PLAIN = -1

_UNIT_DROPOUTS = {aten.dropout.default, aten.dropout_.default}
_DROPOUTS = {*_UNIT_DROPOUTS, aten.feature_dropout.default, aten.feature_dropout_.default}


class Interception(DispatchMode):
    """While active, in inference mode, dropout takes the masks of pass `index`, or is off if there are no seeds.

    In the pass `PLAIN` it drops nothing, but a tape still learns where the masks go.
    """

    def __init__(
        self,
        seeds: Tensor | None = None,
        index: int = 0,
        passes: int = 1,
        folding: Folding | None = None,
        tape: Tape | None = None,
    ) -> None:
        super().__init__()
        self.seeds, self.index, self.passes, self.folding, self.tape = seeds, index, passes, folding, tape
        self.sites = 0  # the dropout calls with p > 0 so far
        self.owed_norms: list[Tensor] = []

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _DROPOUTS:
            return self._drop(op, *args[:2])
        if op is aten.scaled_dot_product_attention.default and len(args) > 4 and args[4] > 0:
            with self:
                return _attention(*args, **(kwargs or {}))
        if self.folding:
            op, args = quicker(*self.folding.swap(op, args, self.owed_norms))
        return self._run(op, *args, **(kwargs or {}))

    def _run(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.tape.run(op, args, kwargs) if self.tape else op(*args, **kwargs)

    def _drop(self, op: Any, values: Tensor, p: float) -> Tensor:
        self.sites += p > 0
        if p == 0 or self.seeds is None or not values.numel():
            return values
        shape = tuple(size if axis < 2 or op in _UNIT_DROPOUTS else 1 for axis, size in enumerate(values.shape))
        mask = Mask(self.seeds, self.sites, shape, p, self.passes, values.dtype)
        keep = values.new_ones(shape) if self.index == PLAIN else mask.draw(range(self.index, self.index + 1))[0]
        if self.tape:
            self.tape.follow(keep, mask)
        if not op._schema.is_mutable:
            return self._run(aten.mul.Tensor, values, keep)
        return self.tape.scale_in_place(values, keep) if self.tape else values.mul_(keep)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Fused attention written out, since the fused operator draws masks of its own."""
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.dropout(scores.softmax(-1), p, True) @ value
