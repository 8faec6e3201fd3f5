"""The calibrators by name, and `auto`, which picks one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from surefoot.core.pipeline import Rows, Stage
from surefoot.posthoc.calibrators.affine import Matrix, Vector
from surefoot.posthoc.calibrators.graded import Graded
from surefoot.posthoc.calibrators.isotonic import Isotonic
from surefoot.posthoc.calibrators.platt import Platt
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.calibrators.temperature import Temperature

_PLAIN: tuple[type[Stage], ...] = (Temperature, Vector, Matrix, Isotonic, Platt)
# Vector and matrix scaling may reorder scores, so graded claims get Platt scaling in their place.
_GRADED: dict[type[Stage], type[Stage]] = {stage: Graded.of(stage) for stage in (Temperature, Isotonic, Platt)}
CALIBRATION_STAGES = {stage.name: stage for stage in (*_PLAIN, *_GRADED.values())} | {ShiftAware.name: ShiftAware}


def fit(stage: type[Stage], rows: Rows) -> Stage:
    return (stage if rows.grades is None else _GRADED.get(stage, _GRADED[Platt])).fit(rows)


def fit_auto(rows: Rows) -> Stage:
    """The calibrator with the lowest NLL on rows that it was not fitted on, each half of the blocks judging the other.

    Temperature scaling, the hardest to overfit, gives way only to one that beats it by a standard error.
    """
    half = rows.blocks.unique(return_inverse=True)[1] % 2 == 0
    chosen: type[Stage] = Temperature
    if not half.all():
        halves = rows.select(half), rows.select(~half)
        others: list[type[Stage]] = [Platt] if rows.grades is not None else [Vector]
        others += [Matrix, Isotonic] if rows.grades is None and rows.logits.shape[1] <= 30 else [Isotonic]
        baseline, best = _held_out_losses(Temperature, *halves), 0.0
        for stage in others:
            gains = baseline - _held_out_losses(stage, *halves)
            if gains.mean() > max(best, gains.std().item() / len(gains) ** 0.5):
                chosen, best = stage, gains.mean().item()
    fitted = fit(chosen, rows)
    return replace(fitted, summary=f"chose {chosen.name}: {fitted.summary}")


def _held_out_losses(stage: type[Stage], first: Rows, second: Rows) -> Tensor:
    """The summed NLL of each block."""
    losses = first.logits.new_zeros(int(max(first.blocks.max(), second.blocks.max())) + 1)
    for fitting, judging in ((first, second), (second, first)):
        logits = judging.after(fit(stage, fitting)).logits
        losses.index_add_(0, judging.blocks, functional.cross_entropy(logits, judging.labels, reduction="none"))
    return losses[[*first.blocks.unique().tolist(), *second.blocks.unique().tolist()]]


CALIBRATORS: dict[str, Callable[[Rows], Stage]] = {stage.name: partial(fit, stage) for stage in _PLAIN} | {
    "auto": fit_auto,
    ShiftAware.name: ShiftAware.fit,
}
