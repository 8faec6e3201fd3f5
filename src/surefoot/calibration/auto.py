"""Choosing the calibrator by cross-validation."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from surefoot.calibration.affine import Matrix, Platt, Vector
from surefoot.calibration.boxes import BoxCalibrator
from surefoot.calibration.calibrator import Calibrator
from surefoot.calibration.isotonic import Isotonic
from surefoot.calibration.temperature import Temperature
from surefoot.core.estimator import Estimator
from surefoot.core.predictions import LabelledPredictions, Predictions

_FEWEST_BLOCKS = 20  # the standard error of a gain means little with fewer, and a wrong choice can reorder the answers


class Auto(Calibrator):
    """Chooses a calibrator by its NLL under two-fold cross-validation, and fits that one on all the rows.

    Temperature scaling, the hardest to overfit, gives way only to one that beats it by a standard error, and never with
    fewer than 20 images or groups of images. A calibrator with parameters for each class is tried only if no class is
    rare or missing, since it would learn to avoid those.

    Attributes:
        chosen_: The name of the calibrator that was chosen.

    Example:
        >>> from surefoot import calibration
        >>> logits, labels = [[4.0, 0.0], [4.0, 0.0], [0.0, 4.0], [0.0, 4.0]] * 50, [0, 0, 1, 0] * 50
        >>> calibration.Auto().fit(logits, labels).chosen_ in ("vector", "matrix")
        True
    """

    name = "auto"

    @property
    def chosen_(self) -> str:
        self._check_fitted()
        return self.stage_.name

    def fitted_to(self, held_out: LabelledPredictions) -> Estimator:
        """Choose once for all rows, so that every class of boxes gets the same kind of calibrator."""
        return self.fitted_to_logits(held_out)

    def fitted_to_logits(self, rows: LabelledPredictions) -> Estimator:
        chosen = _best_calibrator(rows)
        return _with_choice_noted(chosen.fitted_to(rows), chosen.name)

    def fitted_like(self, held_out: LabelledPredictions, by_fold: Sequence[Estimator]) -> Estimator:
        """Fit the calibrator that most folds chose. The reported figures come from the folds, and must describe it."""
        kinds = (type(each.base if isinstance(each, BoxCalibrator) else each) for each in by_fold)
        (chosen, count), *rest = Counter(kinds).most_common()
        others = ", ".join(f"{kind.name} in {times}" for kind, times in rest)
        choice = f"{chosen.name} (in {count} of {len(by_fold)} folds; {others})" if others else chosen.name
        return _with_choice_noted(chosen().fitted_to(held_out), choice)

    def apply(self, output: Predictions) -> Predictions:
        raise TypeError("Fitting Auto gives the calibrator that it chose, and that is the one to apply.")


def _with_choice_noted(fitted: Estimator, choice: str) -> Estimator:
    return fitted.with_state(fitted.tensors, f"chose {choice}: {fitted.summary}", fitted.warning)


def _best_calibrator(rows: LabelledPredictions) -> Calibrator:
    blocks, places = rows.blocks.unique(return_inverse=True)
    half = places % 2 == 0
    chosen: Calibrator = Temperature()
    if len(blocks) < _FEWEST_BLOCKS:
        return chosen
    others: list[Calibrator] = [Isotonic()]
    if rows.iou_targets is not None:
        others = [Platt(), Isotonic()]
    elif rows.well_covered.all():
        others = [Vector(), Matrix(), Isotonic()] if rows.logits.shape[1] <= 30 else [Vector(), Isotonic()]
    halves = rows.select(half), rows.select(~half)
    baseline, best = _held_out_losses(chosen, *halves), 0.0
    for calibrator in others:
        gains = baseline - _held_out_losses(calibrator, *halves)
        if gains.mean() > max(best, gains.std().item() / len(gains) ** 0.5):
            chosen, best = calibrator, gains.mean().item()
    return chosen


def _held_out_losses(calibrator: Calibrator, first: LabelledPredictions, second: LabelledPredictions) -> Tensor:
    """Fit on each half of the rows, and return the summed NLL of each block of the other half."""
    losses = first.logits.new_zeros(int(max(first.blocks.max(), second.blocks.max())) + 1)
    for fitting, judging in ((first, second), (second, first)):
        logits = calibrator.fitted_to(fitting)(judging).logits
        losses.index_add_(0, judging.blocks, functional.cross_entropy(logits, judging.labels, reduction="none"))
    return losses[[*first.blocks.unique().tolist(), *second.blocks.unique().tolist()]]
