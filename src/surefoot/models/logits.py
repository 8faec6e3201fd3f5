"""From whatever a classifier returns to (N, classes) logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot.core.errors import InputError, some
from surefoot.core.images import Preprocess
from surefoot.models.preprocess import normaliser
from surefoot.models.sources.source import SCORE_NAMES

Kind = Literal["logits", "softmax", "sigmoid"]

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class ScoreFormat:
    """What a model's output holds. It is settled once, on a probe, and never guessed from a batch."""

    kind: Kind
    width: int
    is_matrix: bool  # as against (N,) or (N, width, 1, 1)

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def to_logits(self, values: Tensor) -> Tensor:
        """From (N, width, *spatial). Further channels are a head's own, and pass as they are."""
        if values.shape[1] > self.width:
            return torch.cat([self.to_logits(values[:, : self.width]), values[:, self.width :]], dim=1)
        if self.kind == "softmax":
            values = values.float().clamp_min(_TINY).log()
        elif self.kind == "sigmoid":
            values = values.float().logit(eps=1e-7)
        return torch.cat([torch.zeros_like(values), values], dim=1) if self.width == 1 else values


class Classifier(nn.Module):
    """Images in [0, 1] -> logits, around a bare module that it shares."""

    def __init__(self, bare: nn.Module, preprocess: Preprocess, scores: ScoreFormat) -> None:
        super().__init__()
        self.normalise = normaliser(preprocess)
        self.bare = bare
        self.scores = scores
        self.training = bare.training

    def forward(self, images: Tensor) -> Tensor:
        values = unwrap(self.bare(self.normalise(images)))
        if not self.scores.is_matrix:
            values = values.reshape(images.shape[0], -1)
        return self.scores.to_logits(values)


def find_score_format(name: str, module: nn.Module, images: Tensor, output: Any, *, opaque: bool) -> ScoreFormat:
    """Settle what the module's output on these images holds."""
    values = unwrap(output)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = some(values) if isinstance(values, Mapping) else getattr(values, "dtype", type(values).__name__)
        raise InputError(f"{name} returns {found}. A classifier returns class scores, alone or named 'logits'.")
    if values.shape[:1] != images.shape[:1] or sum(side > 1 for side in values.shape[1:]) > 1:
        raise InputError(f"{name} returns {list(values.shape)} for {len(images)} images, not a row of scores for each.")
    rows = values.reshape(len(images), -1).float()
    if rows.isnan().any() or rows.isposinf().any():
        raise InputError(f"{name} returns NaN or infinite scores. Check its weights and its normalisation.")
    return ScoreFormat(kind_of(module, images, rows, opaque), rows.shape[1], values.ndim == 2)


def kind_of(module: nn.Module, images: Tensor, values: Tensor, opaque: bool = False) -> Kind:
    """What the (N, classes, ...) values are that the module gave for these images."""
    if not _within_unit(values):
        return "logits"
    if values.shape[1] > 1 and ((values.sum(1) - 1).abs() < 2e-3).all():
        return "softmax"
    return "sigmoid" if _ends_in_sigmoid(module, images, opaque) else "logits"


def unwrap(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        keys = list(output) if len(output) == 1 else [key for key in SCORE_NAMES if key in output]
        return unwrap(output[keys[0]]) if keys else output
    if hasattr(output, "logits"):
        return output.logits
    return unwrap(output[0]) if isinstance(output, tuple | list) and output else output


def _within_unit(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


@torch.no_grad()
def _ends_in_sigmoid(module: nn.Module, images: Tensor, opaque: bool) -> bool:
    """Logits can lie in [0, 1] by chance: watch the operations, or where they are hidden, try to drive it outside."""
    if opaque:
        return all(_within_unit(unwrap(module(images * gain))) for gain in (-100, -3, 0, 3, 100))
    with _LastSigmoid() as watch:
        values = unwrap(module(images))
    return watch.result is not None and torch.equal(watch.result.flatten(), values.flatten())


class _LastSigmoid(TorchFunctionMode):
    result: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("sigmoid", "sigmoid_", "special_expit"):
            self.result = result
        return result
