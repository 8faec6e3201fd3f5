"""New labelled data for a classifier's guard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet, Metadata
from surefoot.data.classes import align_labels, join_names, name_key, numbered
from surefoot.data.metadata import metadata_of
from surefoot.data.saved.columns import CLASS_NAMES, find_class_labels, find_labels, find_scores, without_ranks
from surefoot.data.saved.logits import Kind
from surefoot.data.saved.outputs import outputs_table
from surefoot.data.saved.rounding import coarsest
from surefoot.data.saved.truth import ParsedLabels, as_labels, labels_in_memory, read_truth, truth_metadata
from surefoot.data.tables.table import GROUP, IDS, PREDICTED, NamedColumns
from surefoot.models.names import with_aliases
from surefoot.tasks.classification.loader import ClassificationLoader
from surefoot.tasks.classification.saved import is_table, row_digests
from surefoot.tasks.classification.task import Classification
from surefoot.tasks.label_reader import LabelReader


class ClassLabelReader(LabelReader[Classification]):
    loader_type = ClassificationLoader

    def aligned(self, images: ImageSet) -> ImageSet:
        assert isinstance(images.targets, Tensor)
        targets = self._targets(ParsedLabels(images.targets, images.classes, images.name))
        return replace(images, targets=targets, classes=self.task.classes)

    def _targets(self, labels: ParsedLabels) -> Tensor:
        classes, known = self.task.classes, set(map(name_key, self.task.classes))
        if both := [name for name in self.unknown if name_key(name) in known]:
            raise InputError(f"--unknown names {some(both)}, which the guard knows. Name only classes that it lacks.")
        names = labels.names
        worded = [name for name in names or () if not name.isdecimal() and name not in self.unknown]
        if worded and classes == numbered(len(classes)) and not with_aliases(classes)[1]:
            raise InputError(
                f"{labels.source} has the labels {some(worded)}, but the guard only numbers its classes. "
                "Use class numbers as labels."
            )
        every, aliases = (*classes, *self.unknown), with_aliases(classes)[1]
        try:
            targets = align_labels(labels.numbers, names, every, aliases, labels.source)[0]
        except InputError as error:
            used = [] if names is None else [names[number] for number in labels.numbers.unique().tolist()]
            places = join_names(used, every, aliases, labels.source, used=())[0]
            if strays := [name for name, place in zip(used, places, strict=True) if place < 0]:
                raise InputError(
                    f"{labels.source} has classes that are not clearly any of the guard's: {some(strays)}. It has "
                    f"{some(classes)}. Rename them or, if the model never learned them, give check --unknown NAME."
                ) from error
            raise
        return targets.where(targets < len(classes), -1)

    def open_saved(self, members: Sequence[Any], truth: Any, kind: Kind | None) -> ImageSet:
        first, *others = (self.postprocessor.open_outputs(each, kind, 0) for each in members)
        for other in others:
            if list(other.ids) != list(first.ids):
                raise InputError(f"{first.name} and {other.name} differ in their rows. Give the same images in order.")
        table = without_ranks(outputs_table(members[0], "The data frame")) if is_table(members[0]) else None
        labels, groups, metadata = _labels(table, truth, len(first))
        if len(labels.numbers) != len(first):
            counts = f"outputs for {len(first):,} images, but {labels.source} has {len(labels.numbers):,} labels"
            raise InputError(f"{first.name} has {counts}. Give one for each image.")
        classes, outputs = self.task.classes, tuple(column for each in (first, *others) for column in each.outputs)
        assert isinstance(outputs[0], Tensor)
        targets = self._targets(labels)
        digests = row_digests(first.ids, outputs[0])
        reading = {
            "precision": coarsest(*(each.reading["precision"] for each in (first, *others))),
            "floor": min((each.reading["floor"] for each in (first, *others) if each.reading["floor"]), default=None),
            "blurs_novelty": any(each.reading["blurs_novelty"] for each in (first, *others)),
        }
        labelled = ImageSet(first.name, first.ids, None, targets, digests, classes, groups, outputs=outputs)
        return replace(labelled, metadata=metadata, reading=reading)


def _labels(table: NamedColumns | None, truth: Any, count: int) -> tuple[ParsedLabels, list[str] | None, Metadata]:
    """Read the labels, groups and metadata of so many outputs. `table` holds the outputs, unless they are an array."""
    ids, groups, own, taken = None, None, Metadata(), list[str]()
    if table is not None:
        ids, groups, scores = table.optional_texts(IDS), table.optional_texts(GROUP), find_scores(table)
        taken = list(scores.columns) if scores else []
        own = metadata_of(table, [*taken, table.find(CLASS_NAMES) or ""], count)
    if is_table(truth):
        apart = outputs_table(truth, "The data frame of labels")
        labels, their_groups = read_truth(apart, ids)
        return labels, groups or their_groups, own | truth_metadata(apart, ids, labels)
    if truth is not None:
        return labels_in_memory(truth, "The list of labels"), groups, own
    # Beside a bare confidence, a column named `label` is the prediction unless another column is.
    has_outputs = table is not None and (taken or table.find(PREDICTED))
    found = table is not None and has_outputs and (find_labels(table) or find_class_labels(table, taken))
    if table is None or not found:
        name = "The outputs have" if table is None else f"{table.name} has"
        raise InputError(f"{name} no true labels. Give them with --truth (in Python, truth=).")
    return as_labels(*found, table.name), groups, own
