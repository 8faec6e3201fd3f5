"""Calibrators that are linear in the logits: Platt, vector and matrix scaling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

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
_MANY_SCORES, _SAMPLE_STEP = 5000, 11
_HESSIAN = np.array([[0, 1], [1, 2]])  # arranges the weighted sums of score², score and 1 as the Hessian
_RIDGE = 1e-4 * np.eye(2)  # keeps a step finite where all the scores are equal


class Vector(Calibrator):
    """Vector scaling (Guo et al. 2017): a scale and a bias for each class. It can change the predicted class.

    It is fitted on log-probabilities after temperature scaling, and a Gaussian prior pulls it towards changing nothing
    further, so that few rows cannot overfit.

    Attributes:
        temperature_: The temperature that is applied first.
        coef_: (classes,) scales of the log-probabilities.
        intercept_: (classes,) biases.

    Example:
        >>> from surefoot import calibration
        >>> logits, labels = [[4.0, 0.0], [4.0, 0.0], [0.0, 4.0], [0.0, 4.0]] * 50, [0, 0, 1, 0] * 50
        >>> calibration.Vector().fit(logits, labels).predict_proba([[0.0, 4.0]]).round(1)
        array([[0.5, 0.5]])
    """

    name = "vector"
    mixes_classes: ClassVar[bool] = False

    @property
    def temperature_(self) -> float:
        return float(self._fitted_tensors["temperature"])

    @property
    def coef_(self) -> Any:
        return _weight_and_bias(self._fitted_tensors)[0].cpu().numpy()

    @property
    def intercept_(self) -> Any:
        return _weight_and_bias(self._fitted_tensors)[1].cpu().numpy().copy()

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
                return {name: free[name] * std for name, (std, _) in priors.items()}

            def objective() -> Tensor:
                optimiser.zero_grad()
                penalty = torch.stack([each.square().sum() for each in free.values()]).sum() / (2 * len(rows))
                line = _weight_and_bias(scaled())
                nll, *slopes = _nll(features, rows.labels, *line)
                torch.autograd.backward([penalty, *line], [None, *slopes])
                return nll + penalty.detach()

            optimiser.step(objective)
        tensors = {name: tensor.detach() for name, tensor in scaled().items()}
        return self.with_state({"temperature": torch.tensor(temperature), **tensors}, f"{self.name} scaling", warning)

    def apply(self, output: Predictions) -> Predictions:
        features = _features(output.logits, self.tensors["temperature"])
        logits = _affine(features.reshape(*features.shape[:2], -1), *_weight_and_bias(self.tensors))
        return replace(output, logits=logits.view_as(features))

    def for_boxes(self) -> Estimator:
        return Platt()


class Matrix(Vector):
    """Matrix scaling (Guo et al. 2017): vector scaling in which each class's logit also depends on the others.

    It takes at most 300 classes, and has the same kind of prior as `Vector`.

    Attributes:
        temperature_: The temperature that is applied first.
        coef_: The (classes, classes) matrix that multiplies the log-probabilities.
        intercept_: (classes,) biases.

    Example:
        >>> from surefoot import calibration
        >>> logits, labels = [[4.0, 0.0], [4.0, 0.0], [0.0, 4.0], [0.0, 4.0]] * 50, [0, 0, 1, 0] * 50
        >>> calibration.Matrix().fit(logits, labels).coef_.shape
        (2, 2)
    """

    name = "matrix"
    mixes_classes = True
    most_classes = 300

    def fitted_to_logits(self, rows: LabelledPredictions) -> Self:
        if (classes := rows.logits.shape[1]) > self.most_classes:
            raise InputError(f"Matrix scaling takes at most {self.most_classes} classes, not {classes:,}. Use +vector.")
        return super().fitted_to_logits(rows)


class Platt(Calibrator):
    """Platt scaling (Platt 1999): sigmoid(slope × log-odds + offset), for two classes or one score.

    The slope is positive, so the order of the scores is kept. With more than two classes it fits `Vector`.

    Attributes:
        slope_: The factor on the log-odds of the second class.
        offset_: What is then added to them.

    Example:
        >>> from surefoot import calibration
        >>> scores, right = [0.6, 0.6, 0.9, 0.9, 0.9, 0.9] * 100, [0, 1, 0, 1, 1, 1] * 100
        >>> calibration.Platt().fit(probs=scores, labels=right).predict_proba(probs=[0.6, 0.9])[:, 1].round(2)
        array([0.5 , 0.75])
    """

    name = "platt"

    @property
    def slope_(self) -> float:
        return self._fitted_line[0]

    @property
    def offset_(self) -> float:
        return self._fitted_line[1]

    @property
    def _fitted_line(self) -> list[float]:
        if "line" not in self._fitted_tensors:
            raise AttributeError("With more than two classes, Platt fits vector scaling, which has no single line.")
        return self._fitted_tensors["line"].tolist()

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
    """Return the log-probabilities at this temperature, which are what the affine map is applied to."""
    log_probs = (logits / temperature).log_softmax(1)
    # Beyond the floor the slope is slight rather than 0, which keeps very confident answers in order.
    return log_probs.clamp(min=-1e4).sub_(_FLOOR).div_(1000).add_(_FLOOR).clamp_(min=log_probs)


def _weight_and_bias(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Build the affine map from the fitted parameters. The weight is a vector, or with `mixing` a matrix."""
    weight = (tensors["sharpness"] + tensors["scale"]).exp()
    if (mixing := tensors.get("mixing")) is not None:
        # Centring makes each class act on the others by its distance from the mean log-probability.
        weight = torch.diag(weight) + (mixing - mixing.mean(0)).T
    return weight, tensors["bias"]


def _affine(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply the map to (rows or tiles, classes, positions) features. With one position, a single product does it."""
    if features.shape[2] == 1 and weight.dim() == 2:
        return functional.linear(features[..., 0], weight, bias)[..., None]
    return (features * weight[:, None] if weight.dim() == 1 else weight @ features).add_(bias[:, None])


@torch.no_grad()
def _nll(features: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """Return the mean NLL of (classes, rows) features, and its gradients in weight and bias. Autograd is far slower."""
    terms, weight = [], weight.detach()  # `@` copies the features if the weight asks for a gradient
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
    """Fit a logistic regression's slope and offset by Newton's method, halving each step until it lowers the loss.

    A detector may have a thousand of these to fit, for which a general solver is too slow.
    """
    line = np.array([_FLATTEST, 0])
    if len(scores) > _MANY_SCORES:  # from a sample's line, two steps are usually enough
        line = _best_line(scores[::_SAMPLE_STEP], targets[::_SAMPLE_STEP])
    powers = np.stack([scores * scores, scores, np.ones_like(scores)])
    design, step, lowest = powers[1:], np.zeros(2), np.inf
    for _ in range(200):
        log_odds = (line - step) @ design
        softplus = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0)
        if (loss := softplus.sum() - targets @ log_odds) > lowest:
            step /= 2
            continue
        line, lowest, chances = line - step, loss, np.exp(log_odds - softplus)
        gradient, hessian = design @ (chances - targets), (powers @ (chances * (1 - chances)))[_HESSIAN] + _RIDGE
        step = np.linalg.solve(hessian, gradient)
        if step[0] > (room := line[0] - _FLATTEST):
            step[:] = room, (gradient[1] - hessian[0, 1] * room) / hessian[1, 1]
        if gradient @ step < 1e-7 * len(scores):
            break
    return line - step
