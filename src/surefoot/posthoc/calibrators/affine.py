"""Vector and matrix scaling (Guo et al. 2017), shrunk towards temperature scaling so that few rows cannot overfit."""

from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.core.errors import InputError
from surefoot.core.pipeline import Output, Rows, Stage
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
        features = _features(rows.logits, temperature)
        # The standard deviation of each parameter's Gaussian prior, around temperature scaling.
        priors = {"sharpness": (1.0, ()), "scale": (0.1, (classes,)), "bias": (0.5, (classes,))}
        if cls.mixes_classes:
            priors["mixing"] = (1 / classes, (classes, classes))
        with torch.inference_mode(False), torch.enable_grad():
            features, labels = features.clone(), rows.labels.clone()
            free = {name: features.new_zeros(shape, requires_grad=True) for name, (_, shape) in priors.items()}
            optimiser = torch.optim.LBFGS(
                free.values(), max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe"
            )

            def scaled() -> dict[str, Tensor]:
                return {name: free[name] * spread for name, (spread, _) in priors.items()}

            def objective() -> Tensor:
                optimiser.zero_grad()
                penalty = sum(tensor.square().sum() for tensor in free.values()) / (2 * len(labels))
                loss = functional.cross_entropy(_affine(features, **scaled()), labels) + penalty
                loss.backward()
                return loss.detach()

            optimiser.step(objective)
        tensors = {name: tensor.detach() for name, tensor in scaled().items()}
        return cls({"temperature": torch.tensor(temperature), **tensors}, f"{cls.name} scaling", warning)

    def apply(self, output: Output) -> Output:
        tensors = dict(self.tensors)
        features = _features(output.logits, tensors.pop("temperature"))
        return replace(output, logits=_affine(features.movedim(1, -1), **tensors).movedim(-1, 1))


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


def _affine(features: Tensor, sharpness: Tensor, scale: Tensor, bias: Tensor, mixing: Tensor | None = None) -> Tensor:
    logits = torch.addcmul(bias, features, (sharpness + scale).exp())
    return logits if mixing is None else logits + (features - features.mean(-1, keepdim=True)) @ mixing
