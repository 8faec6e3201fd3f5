"""The calibrators by name, and `auto`, which picks one."""

from collections import Counter
from collections.abc import Callable, Sequence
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
    chosen = _best_calibrator(rows)
    return _labelled(fit(chosen, rows), chosen.name)


def fit_auto_on_all(rows: Rows, by_fold: Sequence[Stage]) -> Stage:
    """Fit the calibrator that most folds chose. Theirs are the figures that are reported, so it must be like them."""
    votes = Counter(getattr(each, "base", type(each)) for each in by_fold).most_common()
    others = ", ".join(f"{stage.name} in {count}" for stage, count in votes[1:])
    chosen, count = votes[0]
    return _labelled(
        fit(chosen, rows), f"{chosen.name} (in {count} of {len(by_fold)} folds; {others})" if others else chosen.name
    )


def _labelled(stage: Stage, choice: str) -> Stage:
    return replace(stage, summary=f"chose {choice}: {stage.summary}")


def _best_calibrator(rows: Rows) -> type[Stage]:
    """The one with the lowest NLL on rows that it was not fitted on, each half of the blocks judging the other.

    Temperature scaling, the hardest to overfit, gives way only to one that beats it by a standard error. A calibrator
    with parameters for each class is tried only if no class is rare or missing, since it would learn to avoid those.
    """
    half = rows.blocks.unique(return_inverse=True)[1] % 2 == 0
    chosen: type[Stage] = Temperature
    if half.all():
        return chosen
    others: list[type[Stage]] = [Isotonic]
    if rows.grades is not None:
        others = [Platt, Isotonic]
    elif rows.well_covered.all():
        others = [Vector, Matrix, Isotonic] if rows.logits.shape[1] <= 30 else [Vector, Isotonic]
    halves = rows.select(half), rows.select(~half)
    baseline, best = _held_out_losses(Temperature, *halves), 0.0
    for stage in others:
        gains = baseline - _held_out_losses(stage, *halves)
        if gains.mean() > max(best, gains.std().item() / len(gains) ** 0.5):
            chosen, best = stage, gains.mean().item()
    return chosen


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
