"""Fitting a method's calibrator and score: once without each fold of the held-out rows, and once on them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.core.allocator import release_memory, release_memory_if_grown
from surefoot.core.pipeline import Inapplicable, Pipeline, Rows, Stage
from surefoot.core.storage import Entry
from surefoot.data.splits import FOLDS
from surefoot.engine.building.builder import WHOLE
from surefoot.engine.fitting.fit_data import FitData
from surefoot.engine.fitting.shifted_rows import with_shifted
from surefoot.methods.recipes import Recipe
from surefoot.posthoc.calibrators.catalogue import CALIBRATORS, fit_auto, fit_auto_on_all
from surefoot.posthoc.calibrators.shift_aware import ShiftAware
from surefoot.posthoc.scores.catalogue import SCORES
from surefoot.posthoc.stages import stages_entry
from surefoot.shifts.catalogue import FAMILIES


@torch.inference_mode(False)
def fit_stages(fit_data: FitData, recipe: Recipe, pipelines: Sequence[Pipeline]) -> Entry:
    """The stages, or else the reason why there are none.

    For each version in turn: a calibrator without each unseen family of shift, then the pipeline's own stages.
    """
    stages: list[Stage] = []
    try:
        if len((fit_data.rows(pipelines).blocks % FOLDS).unique()) < 2:
            raise Inapplicable(f"too few {fit_data.context.task.profile.units} were found to fit it on")
        key = tuple(each.sampling for each in pipelines), recipe.calibrator
        if recipe.calibrator and key not in fit_data.calibrators:
            fit_data.calibrators[key] = _calibrators(fit_data, recipe, pipelines)
        for version in _versions():
            calibrators = fit_data.calibrators[key][version] if recipe.calibrator else []
            stages += calibrators
            if recipe.score:
                stages.append(_score(fit_data, recipe, pipelines, version, calibrators[-1] if calibrators else None))
    except Inapplicable as reason:
        return Entry({}, str(reason))
    return stages_entry(stages)


def _calibrators(fit_data: FitData, recipe: Recipe, pipelines: Sequence[Pipeline]) -> list[list[Stage]]:
    if recipe.calibrator != ShiftAware.name:
        rows = fit_data.rows(pipelines)
        fit = CALIBRATORS[recipe.calibrator]
        by_fold = [fit(_seen_by(version, rows)) for version in _versions() if version != WHOLE]
        return [[each] for each in (*by_fold, fit_auto_on_all(rows, by_fold) if fit is fit_auto else fit(rows))]
    clean = fit_data.rows(pipelines, apart=True)
    for version in _versions():  # before the long work
        ShiftAware.check(_seen_by(version, clean))
    rows = with_shifted(fit_data.context, fit_data.held_out, pipelines, clean)
    release_memory()
    left_out = [*(FAMILIES[family] for family in fit_data.unseen_families(recipe)), None]
    return [list(ShiftAware.fit_each(_seen_by(version, rows), left_out)) for version in _versions()]


def _score(
    fit_data: FitData, recipe: Recipe, pipelines: Sequence[Pipeline], version: int, calibrator: Stage | None
) -> Stage:
    score, references = SCORES[recipe.score], []
    rows = fit_data.rows(pipelines, apart=fit_data.context.task.small_outputs or score.reads_members)
    if score.reads_features:
        references = fit_data.references(pipelines[WHOLE].predictors, rows, _places_seen_by(version, rows))
        if rows.member_logits is not None:  # they need not be copied: at most it asks whether there are any
            rows = replace(rows, member_logits=rows.member_logits[:, :0])
    rows = _seen_by(version, rows)
    return score.fit(rows if calibrator is None else rows.after(calibrator), references)


def _versions() -> Iterator[int]:
    """Each in turn. A fit leaves its small result among the holes of its large temporaries, so those are released."""
    for version in range(WHOLE + 1):
        release_memory_if_grown()
        yield version


def _seen_by(version: int, rows: Rows) -> Rows:
    return rows if (places := _places_seen_by(version, rows)) is None else rows.select(places)


def _places_seen_by(version: int, rows: Rows) -> Tensor | None:
    """Those of the other folds' rows. None stands for all."""
    return None if version == WHOLE else (rows.blocks % FOLDS != version).nonzero()[:, 0]
