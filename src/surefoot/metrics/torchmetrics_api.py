"""Lets a module pass for a `torchmetrics.Metric`, without importing torchmetrics, which is optional and slow to load.

`MetricCollection` and Lightning check `isinstance(x, torchmetrics.Metric)`, and then use a few attributes. That class
is an abstract base class, so ours can be registered as a virtual subclass once the user has imported it.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

_LIGHTNING = ("lightning", "pytorch_lightning")


def calling_library() -> str:
    """Name the library that called the caller of this function: "lightning", "torchmetrics", or "" for any other."""
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    return "lightning" if package in _LIGHTNING else package if package == "torchmetrics" else ""


class TorchMetric(nn.Module):
    """What torchmetrics and Lightning expect of a metric, apart from `update`, `compute`, `forward` and `reset`."""

    is_differentiable = False
    higher_is_better = None
    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")  # where results are put; the counts stay on the device of the inputs
        self._defaults: dict[str, Any] = {}  # its keys name the attributes that a compute group shares
        self._update_count = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """The class itself. `isinstance` reads this first, so it works whichever library was imported first."""
        base = getattr(sys.modules.get("torchmetrics.metric"), "Metric", None)
        if base is not None:
            base.register(TorchMetric)  # this does nothing the second time
        return type(self)

    @property
    def update_called(self) -> bool:
        """Whether it has been updated since it was made or reset."""
        return self._update_count > 0

    @property
    def metric_state(self) -> dict[str, Any]:
        """The attributes that a compute group shares."""
        return {name: getattr(self, name) for name in self._defaults}

    def clone(self) -> Self:
        """Return an independent copy, with all that it has seen."""
        return copy.deepcopy(self)

    def persistent(self, mode: bool = False) -> None:
        """Do nothing: counts are never part of a checkpoint's `state_dict`. Pickle the metric to keep them."""

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Do nothing: counts are always float64."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Note the device to which `to`, `cuda` or `cpu` moves the module."""
        self.device = fn(torch.empty(0, device=self.device)).device
        return super()._apply(fn, recurse)

    def _as_tensor(self, value: float) -> Tensor:
        return torch.tensor(value, device=self.device)
