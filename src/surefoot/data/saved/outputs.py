"""Reading a classifier's saved outputs and their labels from a file, a data frame or an array."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some, unknown_name
from surefoot.core.exhibits import RoutineNote
from surefoot.core.images import Metadata
from surefoot.core.odds import log_odds_of_pair
from surefoot.data.classes import align_labels, check_names, name_key, numbered
from surefoot.data.metadata import metadata_of
from surefoot.data.saved.columns import (
    CLASS_NAMES,
    CONFIDENCE,
    OutputColumns,
    find_class_labels,
    find_labels,
    find_scores,
    label_columns,
    without_ranks,
)
from surefoot.data.saved.logits import COULD_BE_LOGITS, COULD_BE_PER_CENT, STATED, Kind, refloored, shaped, to_logits
from surefoot.data.saved.rounding import Precision
from surefoot.data.saved.truth import ParsedLabels, as_labels, labels_in_memory, read_truth, truth_metadata
from surefoot.data.tables.files import as_array, frame_as_table, is_frame, read_table
from surefoot.data.tables.table import GROUP, IDS, PREDICTED, NamedColumns

_STANDARD_ERRORS = 3  # by which the labels must speak against the sorted order of two names


@dataclass(frozen=True)
class SavedOutputs:
    """A classifier's outputs from one file or array, as logits."""

    name: str
    logits: Tensor  # (members, N, classes) float32, all finite; (1, N, 2) for (wrong, right) where `top_label` is set
    top_label: Tensor | None  # the predicted class, where that and its confidence are all that was saved
    labels: Tensor | None
    classes: tuple[str, ...]
    ids: Sequence[str]
    groups: Sequence[str] | None = None
    notes: tuple[str, ...] = ()  # what was decided about how to read them
    floor: float | None = None  # the log-probability that stands for 0, where any is 0
    precisions: tuple[Precision, ...] = ()  # how each member's saved probabilities were evidently rounded
    kind: Kind = "probabilities"  # what the numbers were read as
    could_be_logits: bool = False  # they were read as probabilities only because they lie in [0, 1]
    could_be_per_cent: bool = False  # a lone column was read as logits, although no value is negative
    is_unnamed_sigmoid: bool = False  # a lone column, whose name does not say which class it is of
    metadata: Metadata = field(default_factory=Metadata)

    def __len__(self) -> int:
        return len(self.ids)

    def check_length(self, column: Sized | None, what: str, source: str) -> None:
        if column is not None and len(column) != len(self):
            raise InputError(
                f"{self.name} has outputs for {len(self):,} images, but {source} has {len(column):,} {what}. "
                "Give one for each image; several members go in an array of (members, images, classes)."
            )

    def floored_at(self, floor: float | None) -> Self:
        """Use this floor for probabilities of 0, so that certainty means the same in all the files of a run."""
        if floor is None or self.floor is None or floor == self.floor:
            return self
        return replace(self, logits=refloored(self.logits, self.floor, floor), floor=floor)

    def ordered_as(self, classes: tuple[str, ...]) -> Self:
        """Put the columns in the order of `classes`, if the two lists differ only in order or spelling."""
        own, wanted = ([name_key(name) for name in names] for names in (self.classes, classes))
        places = {name: place for place, name in enumerate(own)}
        alike = len(places) == len(own) and sorted(own) == sorted(wanted)
        if not alike or classes == self.classes or self.top_label is not None:
            return self
        order = torch.tensor([places[name] for name in wanted])
        labels = None if self.labels is None else order.argsort()[self.labels]
        logits = self.logits if self.is_unnamed_sigmoid else self.logits[..., order]
        return replace(self, logits=logits, labels=labels, classes=classes)


def outputs_from_arrays(
    values: Any, labels: Any = None, kind: Kind | None = None, name: str = "outputs", precision: Precision | None = None
) -> SavedOutputs:
    """Read an array, tensor or list of shape (N,), (N, classes) or (members, N, classes), and its labels if given."""
    try:
        array = as_array(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Give every image a value for each class.") from error
    parsed = None if labels is None else labels_in_memory(labels, name)
    return outputs_from_scores(OutputColumns(array, []), parsed, kind, name, precision)


def outputs_from_scores(
    scores: OutputColumns, labels: ParsedLabels | None, kind: Kind | None, name: str | Path, precision: Precision | None
) -> SavedOutputs:
    """Convert the outputs that were found to logits, and number the labels by their classes."""
    if kind not in (None, "logits", "probabilities"):
        raise unknown_name("kind", str(kind), ["logits", "probabilities"])
    why = STATED if kind else f"of the name {some(scores.columns[:1])}"
    logits, floor, kind, why, precisions = to_logits(scores.values, kind or scores.kind, why, str(name), precision)
    note = RoutineNote(f"{name}: the values were read as {kind}, because {why}.")
    _, count, width = logits.shape
    classes = tuple(scores.classes or numbered(width))
    if len(classes) == 1 and width == 2:
        logits = logits.flip(-1) if classes == ("0",) else logits
        classes = scores.sigmoid_classes(labels.names if labels else None)
    if len(classes) != width:
        raise InputError(f"{name} names {len(classes):,} classes but has outputs for {width:,}. Give one name each.")
    outputs = SavedOutputs(str(name), logits, None, None, classes, numbered(count), notes=(note,), floor=floor)
    outputs = replace(
        outputs,
        precisions=precisions,
        kind=kind,
        could_be_logits=why == COULD_BE_LOGITS,
        could_be_per_cent=why == COULD_BE_PER_CENT,
    )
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
    if unnamed and not scores.classes and shaped(scores.values, str(name)).shape[-1] == 1:
        outputs = replace(outputs, labels=numbers, classes=classes, is_unnamed_sigmoid=True)
        return _with_class_of_sigmoid(outputs)
    # The order of the columns decides the result wherever only one side has names.
    by_order = unnamed or (labels.names is None and not all(name.isdecimal() for name in classes))
    order = [f"{name}: classes 0, 1, ... were taken to be {some(classes)}."] if by_order else []
    return replace(outputs, labels=numbers, classes=classes, notes=(note, *order))


def _with_class_of_sigmoid(outputs: SavedOutputs) -> SavedOutputs:
    """Decide which of two named classes a lone column is of: the second, unless it is clearly higher for the first."""
    assert outputs.labels is not None
    log_odds = log_odds_of_pair(outputs.logits.mean(0))
    ranks = log_odds.unique(return_inverse=True)[1].double()
    correlation = float(torch.corrcoef(torch.stack([ranks, outputs.labels]))[0, 1]) if len(outputs) > 1 else 0
    why = "the later name in sorted order"
    if correlation * math.sqrt(len(outputs)) < -_STANDARD_ERRORS:
        outputs, why = outputs.ordered_as(outputs.classes[::-1]), "for which it is higher"
    note = f"{outputs.name}: the one column of outputs was taken to be that of “{outputs.classes[1]}”, {why}."
    return replace(outputs, notes=(*outputs.notes, note))


def read_outputs(
    source: Any,
    truth: Any = None,
    kind: Kind | None = None,
    labelled: bool = True,
    top1: bool = False,
    precision: Precision | None = None,
) -> SavedOutputs:
    """Read a classifier's outputs and their labels from a table.

    Args:
        source: A file in any format of `read_table`, or a data frame.
        truth: Labels in a file, in a data frame or as an array. They outrank any that lie beside the outputs.
        kind: What the numbers are, if the user has said so.
        labelled: Whether labels are needed.
        top1: Whether a score beside a prediction is known to be its confidence.
        precision: What to round the probabilities to. By default, all members are rounded as the coarsest is.
    """
    table = without_ranks(outputs_table(source, "The data frame"))
    ids, groups = table.optional_texts(IDS, unique=True), table.optional_texts(GROUP)
    scores = find_scores(table) or (None if top1 else _sigmoid_beside_prediction(table))
    labels, beside_labels = None, Metadata()
    if labelled and (isinstance(truth, str | PathLike) or is_frame(truth)):
        labels, truth_groups = read_truth(truth_table := outputs_table(truth, "The data frame of labels"), ids)
        groups, beside_labels = groups or truth_groups, truth_metadata(truth_table, ids, labels)
    elif labelled and truth is not None:
        labels = labels_in_memory(truth, "The list of labels")
    elif labelled:
        if not (found := find_labels(table) or find_class_labels(table, scores.columns if scores else ())):
            raise InputError(
                f"{table.name} has no labels among {some(table.columns, 10)}. "
                "Name them 'label', or pass them with --truth."
            )
        labels = as_labels(*found, table.name)
    if scores is None:
        outputs = _from_top1(table, labels, labelled and truth is None, precision)
    else:
        outputs = outputs_from_scores(
            replace(scores, classes=scores.classes or table.optional_texts(CLASS_NAMES)),
            labels,
            kind,
            table.name,
            precision,
        )
    for column, what in ((ids, "ids"), (groups, "groups")):
        outputs.check_length(column, what, table.name)
    used = [*(scores.columns if scores else ()), *label_columns(table, outputs.classes)]
    used += [table.find(CONFIDENCE) or "", table.find(CLASS_NAMES) or ""]
    metadata = metadata_of(table, used, len(outputs)) | beside_labels
    return replace(outputs, ids=ids or outputs.ids, groups=groups, metadata=metadata)


def outputs_table(source: Any, name: str) -> NamedColumns:
    """Read a file or a data frame of outputs or labels. `name` is how messages refer to a data frame."""
    if is_frame(source):
        return frame_as_table(source, name)
    if (path := Path(source).expanduser()).is_dir() and not path.suffix:  # NAME.parquet may be a folder of shards
        raise InputError(
            f"{path} holds no saved outputs: for each image, an .npz, .npy or NIfTI file of probabilities, or a text "
            "file of boxes. Predicted masks alone have no confidence to judge; for images, use audit."
        )
    return read_table(path)


def _sigmoid_beside_prediction(table: NamedColumns) -> OutputColumns | None:
    """Recognise a score beside a two-class prediction that is one class's probability, not a confidence.

    The sign is that it is low whenever the other class is predicted.
    """
    predicted, column = table.find(PREDICTED), table.find(CONFIDENCE)
    if not predicted or not column or table.columns[column].shape != (len(table.columns[predicted]),):
        return None
    top_label = as_labels(table.columns[predicted], None, table.name)
    values = table.numbers(column).astype(float)
    if top_label.numbers.max() > 1 or values.min() >= 0.5:
        return None
    names = top_label.names or numbered(2)
    for positive, name in reversed(list(enumerate(names))):
        chosen = top_label.numbers.numpy() == positive
        if not chosen.all() and values[~chosen].max() <= values[chosen].min(initial=np.inf):
            return OutputColumns(values, [column], classes=[name])
    return None


def _from_top1(
    table: NamedColumns, labels: ParsedLabels | None, own_labels: bool, precision: Precision | None
) -> SavedOutputs:
    # Where the truth is elsewhere, a column named `label` beside a confidence is the prediction.
    predicted = table.find(PREDICTED if own_labels else (*PREDICTED, "label", "class"))
    confidence = table.find(CONFIDENCE)
    if not predicted or not confidence or table.columns[confidence].size != len(table.columns[confidence]):
        raise InputError(
            f"{table.name} has no outputs among {some(table.columns, 10)}. Name them logit_0, logit_1, ... or "
            "prob_cat, prob_dog, ...; or give the top class only, as pred_label and confidence."
        )
    why = f"of the name {confidence}"
    logits, floor, *_, precisions = to_logits(table.numbers(confidence), "probabilities", why, table.name, precision)
    top_label = as_labels(table.columns[predicted], None, table.name)
    sides = [top_label] if labels is None else [top_label, labels]
    if len({side.names is None for side in sides}) > 1:
        raise InputError(
            f"{table.name}: of labels and predictions, one is names and one numbers. Use the same for both."
        )
    if top_label.names is None:
        classes = numbered(max(2, *(int(side.numbers.max()) + 1 for side in sides)))
    else:
        classes = tuple(sorted({name_key(name): name for side in sides for name in side.names or ()}.values()))
    numbers = [align_labels(side.numbers, side.names, classes, (), side.source)[0] for side in sides]
    note = f"{table.name}: the values were read as the probability of the top class only, because of the column names."
    truth = None if labels is None else numbers[1]
    outputs = SavedOutputs(
        table.name,
        logits,
        numbers[0],
        truth,
        classes,
        numbered(logits.shape[1]),
        notes=(note,),
        floor=floor,
        precisions=precisions,
    )
    for side, what in zip(sides, ("predictions", "labels"), strict=False):
        outputs.check_length(side.numbers, what, side.source)
    return outputs


class FrameBatch(NamedTuple):
    """One batch of outputs and labels from a data frame."""

    values: Tensor  # (N, classes), or (N,) for one sigmoid
    labels: Tensor
    classes: tuple[str, ...] | None


def read_frame(frame: Any, labels: Any, classes: tuple[str, ...] | None) -> FrameBatch:
    """Read one batch of a user's own loop. The values are unchanged, but put in one order of classes with the labels.

    Args:
        frame: A data frame with a column for each class.
        labels: Class names, numbers that count the classes from 0, or a data frame with a column for each class.
        classes: The order that earlier batches had, if there were any.
    """
    table = without_ranks(frame_as_table(frame, "The data frame"))
    scores = find_scores(table)
    if scores is None:
        raise InputError(
            f"The outputs have no column for each class among {some(table.columns, 10)}. "
            "For the top class and its confidence alone, use surefoot.score."
        )
    values, truth = torch.from_numpy(np.array(scores.values)), labels_in_memory(labels, "The list of labels")
    if values.dim() == 1:
        own = scores.sigmoid_classes(truth.names) if classes is None else classes
        if scores.classes and name_key(scores.classes[0]) == name_key(own[0]):  # the column is of the first class
            truth_numbers = 1 - align_labels(truth.numbers, truth.names, own, (), truth.source)[0]
            return FrameBatch(values, truth_numbers, own)
    else:
        own = tuple(scores.classes or numbered(values.shape[1]))
        if classes is not None and own != classes:
            places = {name_key(name): place for place, name in enumerate(own)}
            if sorted(places) != sorted(map(name_key, classes)):
                raise InputError(f"These outputs have the classes {some(own)}, but earlier ones had {some(classes)}.")
            values, own = values[:, [places[name_key(name)] for name in classes]], classes
    if truth.names is not None and own == numbered(len(own)):
        raise InputError(f"The labels are names ({some(truth.names)}), but the columns are not. Use numbers for both.")
    return FrameBatch(values, align_labels(truth.numbers, truth.names, own, (), truth.source)[0], own)
