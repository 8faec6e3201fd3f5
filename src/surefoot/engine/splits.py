"""Opening a run's sets of images, and keeping them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surefoot.core.errors import InputError, some
from surefoot.core.exhibits import RoutineNote
from surefoot.core.images import ImageSet
from surefoot.data.copies import copies_among, filler_among, groups_of, labels_at, with_copies_marked
from surefoot.data.files import Split
from surefoot.data.slicing import Slicing
from surefoot.data.splits import found_in, hold_out, sample, subset, with_groups_of
from surefoot.engine.metadata import make_slicings, with_metadata
from surefoot.engine.options import CommonSettings, DataOptions, OodSet
from surefoot.guard.info import PromiseCondition
from surefoot.tasks.loader import TaskLoader

LABELLED_SETS = ("train", "validation", "test")


@dataclass
class Splits:
    """A run's sets of images by their role, with what must be said about how they were read."""

    test: ImageSet
    validation: ImageSet | None = None
    train: ImageSet | None = None
    ood: dict[str, ImageSet] = field(default_factory=dict)
    shifted: dict[str, ImageSet] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reserved: ImageSet | None = None  # only ever tests a promise
    unreserved: ImageSet | None = None  # the rest of the test set, where that had to give the reserve
    tested_on_all: bool = False  # nothing is reserved, since the promises rest on nothing that is fitted
    conditions: tuple[PromiseCondition, ...] = ()  # those of --promise-on
    # The reserved part of each unknown or shifted set among those. `ood` and `shifted` hold only the other part.
    reserved_sets: dict[PromiseCondition, ImageSet] = field(default_factory=dict)
    slicings: list[Slicing] = field(default_factory=list)  # one for each column of `by`

    def __post_init__(self) -> None:
        for name in self.ood.keys() & set(LABELLED_SETS):
            raise InputError(f"An out-of-distribution set cannot be called '{name}'. Give it another name.")

    def change_labelled(self, change: Callable[[ImageSet], ImageSet]) -> None:
        self.test = change(self.test)
        self.validation, self.train = (None if each is None else change(each) for each in (self.validation, self.train))
        self.shifted = {name: change(images) for name, images in self.shifted.items()}

    def change_all(self, change: Callable[[ImageSet], ImageSet]) -> None:
        self.change_labelled(change)
        self.ood = {name: change(images) for name, images in self.ood.items()}

    def counts(self) -> dict[str, int]:
        named = {name: getattr(self, name) for name in LABELLED_SETS} | self.ood
        return {name: len(images) for name, images in named.items() if images is not None}

    def keep_apart(self) -> None:
        """Drop the images that two sets share, so that no figure comes from one that was trained or fitted on."""
        if self.test.outputs:
            self._find_copies_by_outputs()
        if self.train is not None:
            self.test = self._without(self.test, "test", self.train, "training")
        for other, role in ((self.train, "training"), (self.test, "test")):
            if self.validation is not None and other is not None:
                self.validation = self._without(self.validation, "validation", other, role)
        for other, role in ((self.train, "training"), (self.validation, "validation")):
            if other is not None:
                self.shifted = {name: self._without(each, name, other, role) for name, each in self.shifted.items()}

    def slice_by(self, columns: Sequence[str]) -> None:
        """Make slices from the test set's values of these columns, and note the columns that were ignored."""
        self.slicings, notes = make_slicings(self.test, columns)
        self.notes += notes

    def report_copies(self) -> None:
        """Note the identical images within each set. It reads their labels, so the classes must be settled first."""
        named = [(name, getattr(self, name)) for name in LABELLED_SETS]
        for name, images in (*named, *self.shifted.items(), *self.ood.items()):
            if images is not None:
                self._report_copies_in(name, images)

    def _find_copies_by_outputs(self) -> None:
        named = {"test": self.test} | ({"validation": self.validation} if self.validation else {}) | self.ood
        marked, tied = with_copies_marked(list(named.values()))
        named = dict(zip(named, marked, strict=True))
        self.test, self.validation = named["test"], named.get("validation")
        self.ood = {name: named[name] for name in self.ood}
        for name, count in zip(named, tied, strict=True):
            if count:
                note = (
                    f"In the set '{name}', the outputs of {count:,} of {len(named[name]):,} images equal another "
                    "image's. That is usual where outputs are rounded or saturated, so they count as different images."
                )
                self.notes.append(RoutineNote(note))

    def _report_copies_in(self, name: str, images: ImageSet) -> None:
        if not (copies := copies_among(images.digests)):
            return
        extra = sum(len(positions) - 1 for positions in copies)
        evidence = ", judging by outputs that agree too precisely for chance" if images.outputs else ""
        note = (
            f"In the set '{name}', {extra:,} of {len(images):,} images {'repeats' if extra == 1 else 'repeat'} "
            f"another image{evidence}. Identical images count as one group in splits, intervals and promises, "
            f"which leaves {len(set(groups_of(images))):,} independent groups."
        )
        self.notes.append(RoutineNote(note) if extra < len(images) / 100 else note)
        if images.groups and (filler := filler_among(images.groups, images.digests)):
            self.notes.append(
                f"Many groups of the set '{name}' hold a copy of {some(images.ids[each[0]] for each in filler)}. "
                "Such an image is taken for filler, like a blank slice, and does not make those groups one."
            )
        conflicts = []
        for positions in copies:
            one_for_each_label = dict(zip(labels_at(images, positions), positions, strict=False))
            if len(one_for_each_label) > 1:
                conflicts.append(" = ".join(images.ids[position] for position in sorted(one_for_each_label.values())))
        if conflicts:
            self.warnings.append(
                f"In the set '{name}', copies of the same image have different labels: {some(conflicts)}. "
                "Check these labels, since no model can be right on every copy."
            )

    def _without(self, images: ImageSet, role: str, other: ImageSet, other_role: str) -> ImageSet:
        found = found_in(images, other)
        overlap = f"also in the {other_role} set" + (", or of a group in it" if images.groups and other.groups else "")
        if found.all():
            raise InputError(f"{images.name}: all the {role} images are {overlap}. Give sets that do not overlap.")
        if count := int(found.sum()):
            are, were = ("is", "was") if count == 1 else ("are", "were")
            self.warnings.append(f"{count:,} of {len(images):,} {role} images {are} {overlap}, and {were} left out.")
        return subset(images, ~found)


def open_splits(task_loader: TaskLoader, settings: CommonSettings, from_scratch: bool) -> Splits:
    """Open every set that the settings name.

    `from_scratch` says that no network has seen the training images yet, so some may be set aside for validation.
    """
    data, seed = settings.data, settings.seed
    if data.test is None:
        raise InputError("There is no test set. Set data.test to a path, or to a share of data.train such as 0.2.")
    train = None if data.train is None else task_loader.open_data(data.train, "train", True)
    if train is not None and isinstance(data.test, int | float):
        train = with_metadata(train, data.train, "train", settings)
    whole = len(train or ())

    def part(role: str, source: Any, split: Split) -> ImageSet:
        nonlocal train
        if not isinstance(source, int | float):
            return with_metadata(task_loader.open_data(source, split, True), source, split, settings)
        if train is None or not from_scratch or not 0 < source * whole < len(train):
            raise InputError(
                f"data.{role} = {source} should be a path or, where a study trains, a share of data.train."
            )
        train, held = hold_out(train, source * whole / len(train), seed)
        if not len(held):
            raise InputError(f"{train.name} is one group, so no {role} set can be cut from it. Give one.")
        return held

    test = part("test", data.test, "test")
    source = 0.1 if data.validation is None and from_scratch else data.validation
    validation = None if source is None else part("validation", source, "val")
    ood, notes = _open_ood(task_loader, data.ood)
    shifted = {name: task_loader.open_data(source, "test", True) for name, source in data.shifted.items()}
    splits = Splits(test, validation, train, ood, shifted, notes)
    if data.unknown:
        splits.ood["unknown classes"] = task_loader.without_classes(test, data.unknown, strict=True)[1]
        splits.change_labelled(lambda images: task_loader.without_classes(images, data.unknown, strict=False)[0])
        splits.notes.append(f"The unknown classes, kept out of every other set, are {', '.join(data.unknown)}.")
    splits.keep_apart()
    for originals in filter(None, [splits.test, splits.validation]):
        splits.shifted = {name: with_groups_of(each, originals) for name, each in splits.shifted.items()}
    _limit(splits, data, seed)
    for name, count in splits.counts().items():
        if not count:
            raise InputError(f"No images are left in the set '{name}'. Check which classes the study takes.")
    splits.slice_by(settings.by)
    return splits


def _open_ood(task_loader: TaskLoader, sources: dict[str, Any]) -> tuple[dict[str, ImageSet], list[str]]:
    """Open the out-of-distribution sets. It returns them by name, with notes on what was left out."""
    sets, notes = {}, []
    for name, source in sources.items():
        if not isinstance(source, OodSet):
            sets[name] = task_loader.open_data(source, "test", False)
        elif source.optional and not Path(source.path).exists():
            notes.append(f"The out-of-distribution set '{name}' was left out, since there is no {source.path}.")
        elif classes := [str(each) for each in source.classes]:
            labelled = task_loader.open_data(source.path, "test", True)
            sets[name] = task_loader.without_classes(labelled, classes, strict=True)[1]
            notes.append(f"Of the set '{name}', only the classes {', '.join(classes)} were taken.")
        else:
            sets[name] = task_loader.open_data(source.path, "test", False)
    return sets, notes


def _limit(splits: Splits, data: DataOptions, seed: int) -> None:
    before, train = splits.counts(), splits.train
    splits.train = None
    splits.change_all(lambda images: sample(images, data.limit, seed))
    splits.train = None if train is None else sample(train, data.train_limit, seed)
    for name, count in splits.counts().items():
        if count < before[name]:
            splits.notes.append(f"The set '{name}' is a random {count:,} of its {before[name]:,} images.")
