"""A screening run's part in the engine: its terms, and the further stage that costs or a prevalence give its guard."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError
from surefoot.core.estimator import Estimator
from surefoot.core.images import ImageSet
from surefoot.core.pipeline import Pipeline
from surefoot.core.predictions import Predictions
from surefoot.core.row_sample import RowSample
from surefoot.core.screening import Screening
from surefoot.core.storage import Entry
from surefoot.core.task import Task
from surefoot.engine.cross_fit import CrossFitted, cross_fit
from surefoot.engine.eval_sets import EvalSets
from surefoot.engine.method import Method
from surefoot.engine.settings import Settings
from surefoot.engine.splits import Splits
from surefoot.guard.class_mix import NOTABLE_ODDS
from surefoot.guard.stages import stages_entry, stages_from
from surefoot.tasks.screening import for_screening, guard_calibrator

_FEWEST_OF_A_SIDE = 10  # positives, and negatives, on which the positive class's probability is calibrated
_RESERVE = 0.5  # less than a promise would otherwise take, so that enough of a rare class is left for that
_ABOUT_SETS = {"sets", "coverage", "per_class"}


def with_screening(task: Task, settings: Settings, splits: Splits) -> tuple[Task, Settings]:
    """Give the task its positive class, if it has one, and suit the guard's defaults to that."""
    options, terms = settings.guard, settings.screening
    only_miss = next(iter(options.max_miss)) if len(options.max_miss) == 1 and not options.max_error else ""
    images = splits.validation or splits.test
    task, notes = for_screening(task, images, terms.positive, terms.prevalence, terms.stated_costs, only_miss)
    splits.notes += notes
    if (screening := task.profile.screening) is None:
        return task, settings
    name = task.classes[screening.positive]
    if screening.adapts_guard:
        if (options.max_error or options.max_miss) and options.reserve is None:
            options = options.model_copy(update={"reserve": _RESERVE})
        _check_enough_to_calibrate(_sides(images, screening), name, options.reserve or 0)
    if splits.validation is not None and screening.prevalence is None:
        splits.notes += _note_on_mixes(_sides(splits.validation, screening), _sides(splits.test, screening), name)
    if screening.costs and options.confidence is None:  # the costs say what is sure enough
        options = options.model_copy(update={"confidence": 0})
    if not options.model_fields_set & _ABOUT_SETS and (len(task.classes) == 2 or screening.adapts_guard):
        # Such a set would only repeat the decision: it holds the label, or else the image is referred.
        options = options.model_copy(update={"sets": "none"})
    elif screening.prevalence is not None:  # only coverage within each class holds at another prevalence
        options = options.model_copy(update={"per_class": True})
    return task, settings.model_copy(update={"guard": options})


def _sides(images: ImageSet, screening: Screening) -> Tensor:
    """Count a set's negatives and positives."""
    assert isinstance(images.targets, Tensor)
    return (images.targets == screening.positive).long().bincount(minlength=2)


def _check_enough_to_calibrate(sides: Tensor, name: str, reserve: float) -> None:
    if sides.min() < (fewest := math.ceil(round(_FEWEST_OF_A_SIDE / (1 - reserve), 6))):
        raise InputError(
            f"Costs and a prevalence need at least {fewest:,} labelled images of “{name}” and as many others, and "
            f"there are {int(sides[1]):,} and {int(sides[0]):,}. Label more, or leave those options out."
        )


def _note_on_mixes(validation: Tensor, test: Tensor, name: str) -> list[str]:
    """Say so if the guard is calibrated for another prevalence than the one at which it is measured."""
    counts = torch.stack([validation, test]) + 0.5
    log_odds_ratio, standard_error = counts.log().diff(dim=1).diff(dim=0).abs(), counts.reciprocal().sum().sqrt()
    if float(log_odds_ratio) < max(3 * float(standard_error), math.log(NOTABLE_ODDS)):
        return []
    own, other = (float(each[1] / each.sum()) for each in (validation, test))
    return [
        f"“{name}” is {own:.1%} of the validation images, for which the guard is calibrated, but {other:.1%} of the "
        "test images. Give --prevalence with its share in use."
    ]


def calibrated_for_screening(eval_sets: EvalSets, method: Method) -> Method:
    """Add to the guard's method the stage that its costs or prevalence need. Without those it stays as it is."""
    context, screening = eval_sets.context, eval_sets.context.task.profile.screening
    if screening is None or not screening.adapts_guard:
        return method
    calibrator = guard_calibrator(screening)
    key = digest(method.key, calibrator.key, eval_sets.held_out.key)
    entry = context.cache.get_or_make(key, lambda: _fit(eval_sets, method, calibrator))
    stages = stages_from(entry, context.device)

    def extended(pipelines: CrossFitted[Pipeline]) -> CrossFitted[Pipeline]:
        by_fold = zip(pipelines, stages, strict=True)
        return CrossFitted.of(replace(each, stages=(*each.stages, stage)) for each, stage in by_fold)

    unseen = {family: extended(pipelines) for family, pipelines in method.unseen.items()}
    return replace(method, pipelines=extended(method.pipelines), unseen=unseen, key=key)


@torch.inference_mode()
def _fit(eval_sets: EvalSets, method: Method, calibrator: Estimator) -> Entry:
    """Cross-fit the stage on the method's out-of-fold predictions. No reserved image is among them."""
    context, loader, sample = eval_sets.context, eval_sets.held_out, RowSample()
    with context.progress.step("Held-out images, for the positive class", len(loader)) as advance:
        for found in context.store.predict(loader, advance, keep=True):
            logits = found.checked(found.final(method.pipelines[found.fold])).logits
            sample.add(context.task.calibration_rows(Predictions(logits), found.batch))
    return stages_entry(list(cross_fit(lambda rows, _: calibrator.fitted_to(rows), sample.rows())))
