"""Which images test a promise. It is settled from the settings and the sets' sizes, before any label is looked at.

Whatever decides if an answer is accepted must not have been fitted or chosen on those images. Where the network's own
outputs decide alone, all the held-out images test the promise. Otherwise most are reserved for it, and the rest are
fitted on.
"""

from collections.abc import Sequence

from torch import Tensor

from surefoot.core.errors import InputError
from surefoot.core.exhibits import RoutineNote
from surefoot.core.images import ImageSet
from surefoot.core.predictions import FOLDS
from surefoot.core.shift import Shift
from surefoot.data.splits import found_in, group_ranks, has_stated_groups, same_names, subset
from surefoot.engine.context import RunContext
from surefoot.engine.plan import wants_embedding
from surefoot.engine.promise_conditions import named_conditions
from surefoot.engine.splits import Splits
from surefoot.methods import BASELINE, MethodSpec, default_calibrator
from surefoot.tasks.deciders import Decider

# These keys of the [guard] table fit nothing that decides. Any other that is set makes the run reserve images.
_UNFITTED_KEYS = {"method", "max_error", "max_miss", "confidence", "unfamiliar", "sets", "coverage", "per_class"}
# A quarter of the groups is fitted on, but at least so many, as long as that leaves half of them for the promise.
_FITTED_SHARE, _FEWEST_FITTED, _FEWEST_FITTED_A_CLASS, _FEWEST_FITTED_IF_DENSE = 0.25, 100, 10, 50


def reserve_images(context: RunContext, splits: Splits, shifts: Sequence[Shift], members: int) -> None:
    """Set aside the images that test the guard's promises. `members` is the number of networks that the user gave."""
    settings, source = context.settings, splits.validation or splits.test
    splits.conditions = named_conditions(settings, splits, shifts)
    if not settings.guard.is_tested:
        return
    # The last groups are taken, which leaves every other group in its fold.
    ranks = group_ranks(source, settings.seed, "blocks")
    groups = int(ranks.max()) + 1
    if groups > FOLDS and _nothing_fitted_decides(context, splits, members):
        splits.tested_on_all = True
        return
    if groups <= (fitted := max(FOLDS, _groups_to_fit_on(context, groups))):
        return
    rest, splits.reserved = subset(source, ranks < fitted), subset(source, ranks >= fitted)
    splits.validation, splits.unreserved = (rest, None) if splits.validation else (None, rest)
    _note(splits, splits.reserved, source, f"{'validation' if splits.validation else 'test'} images")
    for condition in splits.conditions:
        if sets := {"unknown set": splits.ood, "shifted set": splits.shifted}.get(condition.kind):
            whole = sets[condition.name]
            chosen = _to_reserve(context, whole, rest, splits.reserved, by_name=condition.kind == "shifted set")
            if chosen.all() or not chosen.any():
                raise InputError(
                    f"--promise-on {condition.name}: that set has too few independent images to test the promise on "
                    "some and to measure it on others. Add images to it."
                )
            sets[condition.name], splits.reserved_sets[condition] = subset(whole, ~chosen), subset(whole, chosen)
            _note(splits, splits.reserved_sets[condition], whole, f"images of “{condition.name}”")


def _nothing_fitted_decides(context: RunContext, splits: Splits, members: int) -> bool:
    """Whether the promises can rest on the uncalibrated outputs of a network that is known beforehand."""
    settings, guard, decider = context.settings, context.settings.guard, context.task.decider
    assert isinstance(decider, Decider)
    if splits.train or wants_embedding(settings):
        return False
    if not guard.model_dump(exclude_defaults=True).keys() <= _UNFITTED_KEYS:
        return False
    if (screening := context.task.profile.screening) and screening.adapts_guard:
        return False
    if not _method_is_settled(context, decider, members):
        return False
    if not decider.dense and has_stated_groups(splits.validation or splits.test):
        return False
    if not guard.max_error:
        return True  # whatever else refers an answer can only lower the misses
    # A gate is fitted, and could raise the error by referring right answers. Saved outputs give it little to go by, so
    # there it refers nothing, unless the user shows that unknown inputs matter.
    wants_gate = splits.test.images is not None or bool(splits.ood) or "unfamiliar" in guard.model_fields_set
    return not (decider.dense or guard.max_miss or guard.confidence or (guard.unfamiliar and wants_gate))


def _method_is_settled(context: RunContext, decider: Decider, members: int) -> bool:
    """Whether the user leaves no choice of networks, and names no stage that the decider cannot see past."""
    settings, usual = context.settings, default_calibrator(context.task)
    if not (decider.limits_raw_scores or MethodSpec.parse(usual).estimators[0].only_divides):
        return False
    if settings.guard.method:
        spec = MethodSpec.parse(settings.guard.method)
        is_fitted = spec.sampled or "held-out images" in spec.method.needs
        return not (is_fitted or spec.score) and spec.calibrator in ("", usual)
    if settings.methods is None:
        return members == 1
    return all(
        spec.base == BASELINE and spec.calibrator in ("", usual) for spec in map(MethodSpec.parse, settings.methods)
    )


def _groups_to_fit_on(context: RunContext, groups: int) -> int:
    task = context.task
    if share := context.settings.guard.reserve:
        return round((1 - share) * groups)
    fewest = max(_FEWEST_FITTED, _FEWEST_FITTED_A_CLASS * len(task.classes))
    return min(
        round(groups / 2),
        max(round(_FITTED_SHARE * groups), fewest if task.classifies_images else _FEWEST_FITTED_IF_DENSE),
    )


def _to_reserve(context: RunContext, images: ImageSet, fitted: ImageSet, reserved: ImageSet, by_name: bool) -> Tensor:
    """Mark the images of a condition's set that test the promise. The others are planned and reported on.

    An image that shares its content or its group with a held-out one follows that one. So does one that shares its
    name, if `by_name` says that it may be a shifted copy.
    """
    ranks = group_ranks(images, context.settings.seed, "reserve")
    with_fitted, with_reserved = (
        found_in(images, each) | (same_names(images, each) & by_name) for each in (fitted, reserved)
    )
    chosen = with_reserved | (ranks >= _groups_to_fit_on(context, int(ranks.max()) + 1))
    return ranks.bincount(chosen.double()).gt(0)[ranks] & ranks.bincount(with_fitted.double()).eq(0)[ranks]


def _note(splits: Splits, reserved: ImageSet, whole: ImageSet, what: str) -> None:
    note = f"{len(reserved):,} of the {len(whole):,} {what} were reserved for the guard's promise"
    splits.notes.append(RoutineNote(f"{note}: nothing was fitted or chosen on them."))
