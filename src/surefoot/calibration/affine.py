"""Calibrators that are linear in the logits: Platt, vector and matrix scaling."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.temperature import best_temperature
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.core.odds import log_odds_of_pair, pair_of_logits
from surefoot.core.predictions import LabelledPredictions, Predictions
from surefoot.core.tiles import LEAST_POWER, LOG2_E, tiles

_FLOOR = -30.0  # log-probabilities below this carry no information, but would dominate a product
_FLATTEST = 1e-3  # the slope where higher scores are no more often right
_BEND = np.array([[0, 1], [1, 2]])  # the place of each second derivative among the powers
_RIDGE = 1e-4 * np.eye(2)  # keeps a step finite where all the scores are equal


class Vector(Calibrator):
    """Vector scaling (Guo et al. 2017): a scale and a bias for each class. It can change the predicted class.

    It is shrunk towards temperature scaling, so that few rows cannot overfit.
    """

    name = "vector"
    mixes_classes: ClassVar[bool] = False

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        classes = rows.logits.shape[1]
        temperature, warning = best_temperature(rows.logits, rows.labels)
        features = _features(rows.logits.T.contiguous()[None], temperature)[0]
        # The standard deviation of each parameter's Gaussian prior, around temperature scaling.
        priors = {"sharpness": (1.0, ()), "scale": (0.1, (classes,)), "bias": (0.5, (classes,))}
        if self.mixes_classes:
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
        return self.with_state({"temperature": torch.tensor(temperature), **tensors}, f"{self.name} scaling", warning)

    def apply(self, output: Predictions) -> Predictions:
        tensors = dict(self.tensors)
        features = _features(output.logits, tensors.pop("temperature"))
        logits = _affine(features.reshape(*features.shape[:2], -1), *_line(**tensors))
        return replace(output, logits=logits.view_as(features))

    def for_boxes(self) -> Estimator:
        return Platt()


class Matrix(Vector):
    """Vector scaling in which every class may also draw on every other."""

    name = "matrix"
    mixes_classes = True
    most_classes = 300

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        if (classes := rows.logits.shape[1]) > self.most_classes:
            raise InputError(f"Matrix scaling takes at most {self.most_classes} classes, not {classes:,}. Use +vector.")
        return super().fitted_to_logits(rows)


class Platt(Calibrator):
    """Platt scaling (Platt 1999): a positive slope and an offset on the log-odds of a score, so its order is kept."""

    name = "platt"

    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        if rows.logits.shape[1] != 2:
            return Vector().fitted_to_logits(rows)  # its extension to many classes
        scores = log_odds_of_pair(rows.logits).cpu().double().clamp(-1e3, 1e3).numpy()
        right = rows.labels.cpu().numpy() == 1
        # Platt's soft targets keep the optimum finite where the rows are all right, or separable.
        hits = int(right.sum())
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(rows) - hits + 2))
        slope, offset = _best_line(scores, targets).tolist()
        return self.with_state({"line": torch.tensor([slope, offset])}, f"slope {slope:.3g}, offset {offset:.3g}")

    def apply(self, output: Predictions) -> Predictions:
        slope, offset = self.tensors["line"]
        log_odds = log_odds_of_pair(output.logits) * slope + offset
        return replace(output, logits=pair_of_logits(log_odds))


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


def _best_line(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Newton's steps, halved until they help. A detector has a thousand lines to fit, too many for a general solver."""
    powers = np.stack([scores * scores, scores, np.ones_like(scores)])
    design, line, step, lowest = powers[1:], np.array([_FLATTEST, 0]), np.zeros(2), np.inf
    for _ in range(200):
        log_odds = (line - step) @ design
        softplus = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0)
        if (loss := softplus.sum() - targets @ log_odds) > lowest:
            step /= 2
            continue
        line, lowest, chances = line - step, loss, np.exp(log_odds - softplus)
        gradient, bend = design @ (chances - targets), (powers @ (chances * (1 - chances)))[_BEND] + _RIDGE
        step = np.linalg.solve(bend, gradient)
        if step[0] > (room := line[0] - _FLATTEST):
            step[:] = room, (gradient[1] - bend[0, 1] * room) / bend[1, 1]
        if gradient @ step < 1e-7 * len(scores):
            break
    return line - step
