"""A classifier's saved outputs, with their labels."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.core.errors import InputError, some, unknown_name
from surefoot.data.classes import align_labels, name_key, numbered
from surefoot.data.multi_label import check_names
from surefoot.data.saved.columns import OutputColumns
from surefoot.data.saved.logits import COULD_BE_LOGITS, STATED, Kind, refloored, to_logits
from surefoot.data.saved.truth import Labels, labels_in_memory
from surefoot.data.tables.files import as_array


@dataclass(frozen=True)
class SavedOutputs:
    name: str
    logits: Tensor  # (members, N, classes) float32, all finite; (1, N, 2) for (wrong, right) where `top_label` is set
    top_label: Tensor | None  # the predicted class, where that and its confidence are all that was saved
    labels: Tensor | None
    classes: tuple[str, ...]
    ids: Sequence[str]
    groups: Sequence[str] | None = None
    notes: tuple[str, ...] = ()  # what was settled on the user's behalf
    floor: float | None = None  # the log-probability that stands for 0, where any is 0
    kind: Kind = "probabilities"  # what the numbers were read as
    could_be_logits: bool = False  # only their range spoke for probabilities

    def __len__(self) -> int:
        return len(self.ids)

    def check_length(self, column: Sized | None, what: str, source: str) -> None:
        if column is not None and len(column) != len(self):
            raise InputError(
                f"{self.name} has outputs for {len(self):,} images, but {source} has {len(column):,} {what}. "
                "Give one for each image; several members go in an array of (members, images, classes)."
            )

    def floored_at(self, floor: float | None) -> Self:
        """Each file has its own stand-in for 0, but a certainty must mean the same in all that are used together."""
        if floor is None or self.floor is None or floor == self.floor:
            return self
        return replace(self, logits=refloored(self.logits, self.floor, floor), floor=floor)

    def ordered_as(self, classes: tuple[str, ...]) -> Self:
        """With the columns of another file, if the two differ only in their order or spelling."""
        own, wanted = ([name_key(name) for name in names] for names in (self.classes, classes))
        places = {name: place for place, name in enumerate(own)}
        alike = len(places) == len(own) and sorted(own) == sorted(wanted)
        if not alike or classes == self.classes or self.top_label is not None:
            return self
        order = torch.tensor([places[name] for name in wanted])
        labels = None if self.labels is None else order.argsort()[self.labels]
        return replace(self, logits=self.logits[..., order], labels=labels, classes=classes)


def outputs_from_arrays(
    values: Any, labels: Any = None, kind: Kind | None = None, name: str = "outputs"
) -> SavedOutputs:
    """From arrays, tensors or lists in memory: (N,), (N, classes) or (members, N, classes)."""
    try:
        array = as_array(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Give every image a value for each class.") from error
    parsed = None if labels is None else labels_in_memory(labels, name)
    return outputs_from_scores(OutputColumns(array, []), parsed, kind, name)


def outputs_from_scores(
    scores: OutputColumns, labels: Labels | None, kind: Kind | None, name: str | Path
) -> SavedOutputs:
    if kind not in (None, "logits", "probabilities"):
        raise unknown_name("kind", str(kind), ["logits", "probabilities"])
    why = STATED if kind else f"of the name {some(scores.columns[:1])}"
    logits, floor, kind, why = to_logits(scores.values, kind or scores.kind, why, str(name))
    note = f"{name}: the values were read as {kind}, because {why}."
    _, count, width = logits.shape
    classes = tuple(scores.classes or numbered(width))
    if len(classes) == 1 and width == 2:
        logits = logits.flip(-1) if classes == ("0",) else logits
        classes = scores.sigmoid_classes(labels.names if labels else None)
    if len(classes) != width:
        raise InputError(f"{name} names {len(classes):,} classes but has outputs for {width:,}. Give one name each.")
    outputs = SavedOutputs(str(name), logits, None, None, classes, numbered(count), notes=(note,), floor=floor)
    outputs = replace(outputs, kind=kind, could_be_logits=why == COULD_BE_LOGITS)
    if labels is None:
        return outputs
    outputs.check_length(labels.numbers, "labels", labels.source)
    unnamed = labels.names is not None and classes == numbered(width)
    if unnamed and len(labels.names or ()) != width:
        check_names(labels.names or (), labels.source)
        raise InputError(
            f"{labels.source} has the labels {some(labels.names or ())}, but nothing says which of the {width:,} "
            "outputs is which. Name the columns after the classes, as in prob_cat, or use class numbers as labels."
        )
    numbers, classes = align_labels(labels.numbers, labels.names, classes, (), labels.source)
    # The order of the columns decides the result wherever only one side has names.
    by_order = unnamed or (labels.names is None and not all(name.isdecimal() for name in classes))
    order = [f"{name}: classes 0, 1, ... were taken to be {some(classes)}."] if by_order else []
    return replace(outputs, labels=numbers, classes=classes, notes=(note, *order))
