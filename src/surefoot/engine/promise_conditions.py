"""The conditions of --promise-on: what each name stands for, and the images that test each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.core.shift import Shift
from surefoot.data.loader import Loader
from surefoot.engine.eval_sets import EvalSets
from surefoot.engine.settings import Settings
from surefoot.engine.splits import Splits
from surefoot.guard.info import PromiseCondition
from surefoot.shifts.registry import SHIFTS, shift_digest

_MOST_TO_PLAN_ON = 1000  # unreserved images of one condition, which only choose the threshold to start from


@dataclass(frozen=True)
class ConditionSets:
    """The images of one condition: those that plan the promise's test, and those that it is run on."""

    condition: PromiseCondition
    rest: Loader
    reserved: Loader
    shift: Shift | None = None
    members: tuple[Tensor, Tensor] | None = None  # for a slice: booleans that mark its images in the two loaders

    @property
    def key(self) -> str:
        shift = self.shift and shift_digest(self.shift)
        return digest(repr(self.condition), self.rest.key, self.reserved.key, shift, self.members)


def condition_sets(eval_sets: EvalSets) -> Iterator[ConditionSets]:
    """Yield the images of each condition. There are none if the held-out images were too few to reserve any."""
    splits, rest, reserved = eval_sets.splits, eval_sets.for_guard, eval_sets.reserved
    if reserved is None:
        return
    named = {each.name for each in splits.conditions if each.kind == "slice"}
    slices = {
        each.column: (each.names, each.assign(rest.images), each.assign(reserved.images))
        for each in splits.slicings
        if each.column in named
    }
    for condition in splits.conditions:
        if condition.kind == "slice":
            names, of_rest, of_reserved = slices[condition.name]
            number = names.index(condition.value)
            yield ConditionSets(condition, rest, reserved, members=(of_rest == number, of_reserved == number))
        elif condition.kind == "shift":
            shift = next(each for each in eval_sets.shifts if each.name == condition.name)
            yield ConditionSets(condition, rest.random_part(_MOST_TO_PLAN_ON), reserved, shift)
        else:
            others = (splits.ood if condition.kind == "unknown set" else splits.shifted)[condition.name]
            own = eval_sets.context.loader(splits.reserved_sets[condition], eval_sets.preprocess)
            yield ConditionSets(condition, rest.with_same_folds(others).random_part(_MOST_TO_PLAN_ON), own)


def shifts_to_add(settings: Settings, splits: Splits, shifts: Sequence[Shift]) -> list[str]:
    """The known shifts that --promise-on names, but that the run would not try otherwise."""
    unmatched = (name for name in settings.guard.promise_on if not any(_matches(name, settings, splits, shifts)))
    return list(dict.fromkeys(_spelling(name) for name in unmatched if _spelling(name) in SHIFTS))


def named_conditions(settings: Settings, splits: Splits, shifts: Sequence[Shift]) -> tuple[PromiseCondition, ...]:
    """A condition for each set that is named, each strength of each shift, and each slice of each column."""
    conditions: list[PromiseCondition] = []
    for name in settings.guard.promise_on:
        if not (found := list(_matches(name, settings, splits, shifts))):
            raise _unmatched(name, splits, shifts)
        if not settings.guard.max_error and all(each.kind == "unknown set" for each in found):
            raise InputError(f"--promise-on {name} needs --max-error, since unknown images hold no class to miss.")
        if (
            settings.screening.prevalence
            and settings.guard.max_error
            and any(each.kind == "unknown set" for each in found)
        ):
            raise InputError(
                f"--promise-on {name}: an error cannot be promised both at a --prevalence and with unknown images "
                "mixed in. Leave one of them out."
            )
        conditions += found
    for slicing in splits.slicings:
        if splits.validation and any(each.kind == "slice" and each.name == slicing.column for each in conditions):
            slicing.assign(splits.validation)  # it refuses a set that lacks the column
    return tuple(dict.fromkeys(conditions))


def _matches(name: str, settings: Settings, splits: Splits, shifts: Sequence[Shift]) -> Iterator[PromiseCondition]:
    for own in (own for own, images in splits.ood.items() if _is_set(name, own, images)):
        yield PromiseCondition("unknown set", own, strength=settings.ood_share)
    for own in (own for own, images in splits.shifted.items() if _is_set(name, own, images)):
        yield PromiseCondition("shifted set", own)
    for shift in (each for each in shifts if _spelling(each.name) == _spelling(name)):
        yield from (PromiseCondition("shift", shift.name, strength=each) for each in shift.strengths)
    for slicing in (each for each in splits.slicings if _spelling(each.column) == _spelling(name)):
        yield from (PromiseCondition("slice", slicing.column, value) for value in slicing.names)


def _is_set(name: str, own: str, images: ImageSet) -> bool:
    """A set goes by its name in the run, or by its path."""
    is_path = Path(name).expanduser().resolve() == Path(images.name).expanduser().resolve()
    return is_path or _spelling(name.rstrip("/\\")) == _spelling(own)


def _spelling(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def _unmatched(name: str, splits: Splits, shifts: Sequence[Shift]) -> InputError:
    names = [*splits.ood, *splits.shifted, *(each.name for each in shifts), *(each.column for each in splits.slicings)]
    known = f"This run has {some(names, 20)}." if names else "This run has none."
    if splits.test.images is None:
        return InputError(
            f"--promise-on {name} names no --ood set or --by column. {known} Shifts need the model: use audit."
        )
    return InputError(f"--promise-on {name} names no --ood set, --shifted set, shift or --by column. {known}")
