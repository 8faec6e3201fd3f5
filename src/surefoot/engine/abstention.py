"""Adds the metrics that are computed from stored ranks: those of abstention, and those of unknown sets."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from surefoot.conformal.conditions import mixed_error
from surefoot.core.allocator import release_memory
from surefoot.core.images import ImageSet
from surefoot.core.metric import Estimate, Evaluation, Resampling
from surefoot.data.loader import Loader
from surefoot.engine.context import RunContext
from surefoot.engine.evaluate import EvalSet
from surefoot.engine.findings import CLEAN, Condition
from surefoot.engine.method import Method
from surefoot.guard.info import GUARD
from surefoot.metrics.abstention import on_mix, on_pure_set
from surefoot.metrics.by_image import KeptAnswers
from surefoot.metrics.intervals import proportion
from surefoot.metrics.ood import separation


def with_abstention(
    evaluations: Mapping[tuple[str, Condition], Evaluation],
    methods: Mapping[str, Method],
    eval_sets: Mapping[Condition, EvalSet],
    context: RunContext,
) -> dict[tuple[str, Condition], Evaluation]:
    """Return the evaluations with those metrics added. No network runs, so their settings are in no cache key."""
    settings, test, found = context.settings, eval_sets[CLEAN], dict(evaluations)
    terms = settings.terms
    draws = test.resampling(settings.seed)
    for name, method in methods.items():
        found[name, CLEAN] |= on_pure_set(found[name, CLEAN], draws, terms, method.spec.ranks_by_log_odds)
    for condition, eval_set in eval_sets.items():
        if eval_set.scope != "unlabelled":
            continue
        release_memory()  # the bootstrap's curves are large, and could not reuse the memory freed so far
        own_draws = eval_set.resampling(settings.seed)
        numbers = unknown_classes(eval_set.loader.images)[1]
        # Where the model chooses how many answers to give, silence on an unknown image must count in its favour.
        images = (len(test.loader), len(eval_set.loader)) if context.task.profile.selective else None
        for name in methods:
            sets = found[name, CLEAN], draws, found[name, condition], own_draws
            judged = Evaluation(details=found[name, condition].details) | on_mix(*sets, terms, images)
            if "cut" in judged.details and numbers.any():
                judged.details["by_class"] = _by_class(KeptAnswers.of(judged), numbers, eval_set.loader, own_draws)
            judged.details.pop("curve", None)  # it compares right with wrong answers, and here none is right
            found[name, condition] = separation(*sets) | judged
        found[GUARD, condition] |= _guard_on_mix(found[GUARD, CLEAN], found[GUARD, condition], settings.ood_share)
    return found


def _guard_on_mix(known: Evaluation, unknown: Evaluation, share: float) -> Evaluation:
    """The error among what the guard accepts, where this share of the images is unknown.

    The interval joins those of its three parts, by adding the squares of how far each can move it.
    """
    mixed, answers = Evaluation(), "answers_per_image" if "answers_per_image" in known.metrics else "answered"
    kinds = {"mixed_error": ("answered_error", answers), "mixed_image_error": ("image_error", "images_answered")}
    for name, (error, accepted) in kinds.items():
        if error not in known.metrics:
            continue
        parts = known.metrics[error], known.metrics[accepted], unknown.metrics[accepted]
        values = np.tile(np.nan_to_num([each.value for each in parts]), (7, 1))
        for number, each in enumerate(parts):
            values[1 + 2 * number : 3 + 2 * number, number] = each.low, each.high
        if values[0, 1:].any():
            value, *ends = mixed_error(values[:, 0], values[:, 1], values[:, 2], share)
            below, above = (np.linalg.norm((sign * (ends - value)).clip(min=0)) for sign in (-1, 1))
            mixed.metrics[name] = Estimate(float(value), float(max(value - below, 0)), float(min(value + above, 1)))
    return mixed


def unknown_classes(images: ImageSet) -> tuple[tuple[str, ...], Tensor]:
    """Return the class names of an unknown set, or else its folders' names, and each image's index among them."""
    kinds = images.kinds or [name.rpartition("/")[0] or "(no folder)" for name in images.ids]
    numbers = {name: number for number, name in enumerate(sorted(set(kinds)))}
    return tuple(numbers), torch.tensor([numbers[name] for name in kinds])


def _by_class(answered: KeptAnswers, numbers: Tensor, loader: Loader, draws: Resampling) -> Tensor:
    """Tabulate an unknown set, with a row for each of its classes.

    The columns are the number of images, the mean share of an image's answers that is accepted, the two ends of its
    interval, and the class that most of the accepted answers predict, or -1.
    """
    count, blocks = int(numbers.max()) + 1, draws.weights.shape[1]
    shares, cells = answered.share(answered.accepted, len(loader)), loader.blocks * count + numbers
    hits, images = (cells.bincount(each, blocks * count).view(blocks, count) for each in (shares, shares * 0 + 1))
    named = torch.stack([numbers[answered.positions], answered.predicted])[:, answered.accepted]
    width = int(named.max()) + 1 if named.numel() else 1
    pairs, times = (named[0] * width + named[1]).unique(return_counts=True)
    taken_for = dict(divmod(pair, width) for pair in pairs[times.argsort(stable=True)].tolist())
    commonest = torch.tensor([taken_for.get(number, -1) for number in range(count)])
    return torch.stack([images.sum(0), *proportion(hits, images, draws), commonest], dim=1)
