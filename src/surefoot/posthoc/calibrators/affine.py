"""Vector and matrix scaling (Guo et al. 2017), shrunk towards temperature scaling so that few rows cannot overfit."""

from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.errors import InputError
from surefoot.core.pipeline import Output, Rows, Stage
from surefoot.core.tiles import LEAST_POWER, LOG2_E, tiles
from surefoot.posthoc.calibrators.temperature import best_temperature

_FLOOR = -30.0  # log-probabilities below this carry no information, but would dominate a product


class Vector(Stage):
    """A scale and a bias for each class. It can change the predicted class. On a class and a score, Platt scaling."""

    name = "vector"
    mixes_classes: ClassVar[bool] = False

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        classes = rows.logits.shape[1]
        temperature, warning = best_temperature(rows.logits, rows.labels)
        features = _features(rows.logits.T.contiguous()[None], temperature)[0]
        # The standard deviation of each parameter's Gaussian prior, around temperature scaling.
        priors = {"sharpness": (1.0, ()), "scale": (0.1, (classes,)), "bias": (0.5, (classes,))}
        if cls.mixes_classes:
            priors["mixing"] = (1 / classes, (classes, classes))
        with torch.inference_mode(False), torch.enable_grad():
            free = {name: features.new_zeros(shape, requires_grad=True) for name, (_, shape) in priors.items()}
            optimiser = torch.optim.LBFGS(
                free.values(), max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe"
            )

            def scaled() -> dict[str, Tensor]:
                return {name: free[name] * spread for name, (spread, _) in priors.items()}

            def objective() -> Tensor:
                optimiser.zero_grad()
                penalty = torch.stack([each.square().sum() for each in free.values()]).sum() / (2 * len(rows))
                line = _line(**scaled())
                nll, *slopes = _nll(features, rows.labels, *line)
                torch.autograd.backward([penalty, *line], [None, *slopes])
                return nll + penalty.detach()

            optimiser.step(objective)
        tensors = {name: tensor.detach() for name, tensor in scaled().items()}
        return cls({"temperature": torch.tensor(temperature), **tensors}, f"{cls.name} scaling", warning)

    def apply(self, output: Output) -> Output:
        tensors = dict(self.tensors)
        features = _features(output.logits, tensors.pop("temperature"))
        logits = _affine(features.reshape(*features.shape[:2], -1), *_line(**tensors))
        return replace(output, logits=logits.view_as(features))


class Matrix(Vector):
    """Vector scaling in which every class may also draw on every other."""

    name = "matrix"
    mixes_classes = True
    most_classes = 300

    @classmethod
    def fit(cls, rows: Rows) -> Self:
        if (classes := rows.logits.shape[1]) > cls.most_classes:
            raise InputError(f"Matrix scaling takes at most {cls.most_classes} classes, not {classes:,}. Use +vector.")
        return super().fit(rows)


def _features(logits: Tensor, temperature: Tensor | float) -> Tensor:
    log_probs = (logits / temperature).log_softmax(1)
    # Beyond the floor the slope is slight rather than 0, which keeps very confident answers in order.
    return torch.maximum(log_probs, _FLOOR + (log_probs.clamp(min=-1e4) - _FLOOR) / 1000)


def _line(sharpness: Tensor, scale: Tensor, bias: Tensor, mixing: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weight, as a vector or a matrix, and the bias. Classes mix by how far they lie from their mean."""
    weight = (sharpness + scale).exp()
    return weight if mixing is None else torch.diag(weight) + (mixing - mixing.mean(0)).T, bias


def _affine(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Of (rows or tiles, classes, positions). For whole images, one product serves all the rows."""
    if features.shape[2] == 1 and weight.dim() == 2:
        return functional.linear(features[..., 0], weight, bias)[..., None]
    return (features * weight[:, None] if weight.dim() == 1 else weight @ features).add_(bias[:, None])


@torch.no_grad()
def _nll(features: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The mean over (classes, rows) features, and its slopes in the weight and the bias. Autograd is far slower."""
    terms = []
    for part, truth in tiles(features, labels[None]):
        logits = _affine(part, weight, bias)
        powers = logits.sub_(logits.amax(1, keepdim=True)).mul_(LOG2_E)
        shortfall = powers.gather(1, truth)
        odds = powers.clamp_(min=LEAST_POWER / 2).exp2_()
        whole = odds.sum(1, keepdim=True)
        errors = odds.mul_(whole.reciprocal()).scatter_add_(1, truth, whole.new_full((), -1).expand_as(truth))
        by_bias = errors.sum(2)
        by_weight = errors.mul_(part).sum(2) if weight.dim() == 1 else errors @ part.mT
        terms.append([whole.log_().sub_(shortfall, alpha=1 / LOG2_E).sum((1, 2)), by_weight, by_bias])
    return [torch.cat(column).sum(0) / len(labels) for column in zip(*terms, strict=True)]
