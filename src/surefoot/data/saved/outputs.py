"""A classifier's saved outputs, with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.core.errors import InputError, some, unknown_name
from surefoot.data.classes import align_labels, name_key, numbered
from surefoot.data.saved.columns import CLASS_NAMES, CONFIDENCE, OutputColumns, find_labels, find_scores
from surefoot.data.saved.logits import COULD_BE_LOGITS, Kind, refloored, to_logits
from surefoot.data.saved.truth import IDS, Labels, as_labels, read_truth
from surefoot.data.tables.files import read_table
from surefoot.data.tables.table import GROUP, PREDICTED, Table


@dataclass(frozen=True)
class SavedOutputs:
    name: str
    logits: Tensor  # (members, N, classes) float32, all finite; (1, N, 2) for (wrong, right) where `claimed` is set
    claimed: Tensor | None  # the predicted class, where that and its confidence are all that was saved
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
        if not alike or classes == self.classes or self.claimed is not None:
            return self
        order = torch.tensor([places[name] for name in wanted])
        labels = None if self.labels is None else order.argsort()[self.labels]
        return replace(self, logits=self.logits[..., order], labels=labels, classes=classes)


def read_outputs(
    path: str | Path,
    truth: str | Path | None = None,
    kind: Kind | None = None,
    labelled: bool = True,
    top1: bool = False,
) -> SavedOutputs:
    """From .npz, .npy, CSV or Parquet. `truth` is a file of labels, which outrank any in the outputs' own file.

    `top1` says that a score beside a prediction is known to be its confidence.
    """
    if Path(path).is_dir() and not Path(path).suffix:  # NAME.parquet may be a folder of shards
        raise InputError(
            f"{path} holds no saved outputs: an .npz of logits or probabilities for each image, or a text file of "
            "boxes. Predicted masks alone have no confidence to judge; for images, use audit."
        )
    table = read_table(Path(path))
    ids, groups = table.optional_texts(IDS, unique=True), table.optional_texts(GROUP)
    labels = None
    if labelled and truth is not None:
        labels, truth_groups = read_truth(Path(truth), ids)
        groups = groups or truth_groups
    elif labelled:
        if not (found := find_labels(table)):
            raise InputError(
                f"{path} has no labels among {some(table.columns, 10)}. Name them 'label', or pass them with --truth."
            )
        labels = as_labels(*found, table.name)
    scores = find_scores(table) or (None if top1 else _sigmoid_beside_prediction(table))
    if scores is None:
        outputs = _from_top1(table, labels, own_labels=labelled and truth is None)
    else:
        outputs = _from_scores(
            replace(scores, classes=scores.classes or table.optional_texts(CLASS_NAMES)), labels, kind, path
        )
    for column, what in ((ids, "ids"), (groups, "groups")):
        _check_length(outputs, column, what, table.name)
    return replace(outputs, ids=ids or outputs.ids, groups=groups)


def outputs_from_arrays(
    values: Any, labels: Any = None, kind: Kind | None = None, name: str = "outputs"
) -> SavedOutputs:
    """From arrays, tensors or lists in memory: (N,), (N, classes) or (members, N, classes)."""
    parsed = None if labels is None else as_labels(_array(labels, name), None, name)
    return _from_scores(OutputColumns(_array(values, name), []), parsed, kind, name)


def _array(values: Any, name: str) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [_array(member, name) for member in values]
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Give every image a value for each class.") from error


def _check_length(outputs: SavedOutputs, column: Any, what: str, source: str) -> None:
    if column is not None and len(column) != len(outputs):
        raise InputError(
            f"{outputs.name} has outputs for {len(outputs):,} images, but {source} has {len(column):,} {what}. "
            "Give one for each image; several members go in an array of (members, images, classes)."
        )


def _from_scores(scores: OutputColumns, labels: Labels | None, kind: Kind | None, name: str | Path) -> SavedOutputs:
    if kind not in (None, "logits", "probabilities"):
        raise unknown_name("kind", str(kind), ["logits", "probabilities"])
    why = "that was stated" if kind else f"of the name {some(scores.columns[:1])}"
    logits, floor, kind, why = to_logits(scores.values, kind or scores.kind, why, str(name))
    note = f"{name}: the values were read as {kind}, because {why}."
    _, count, width = logits.shape
    classes = tuple(scores.classes or numbered(width))
    if len(classes) == 1 and width == 2:
        logits = logits.flip(-1) if classes == ("0",) else logits
        classes = _sigmoid_classes(classes[0], labels)
    if len(classes) != width:
        raise InputError(f"{name} names {len(classes):,} classes but has outputs for {width:,}. Give one name each.")
    outputs = SavedOutputs(str(name), logits, None, None, classes, numbered(count), notes=(note,), floor=floor)
    outputs = replace(outputs, kind=kind, could_be_logits=why == COULD_BE_LOGITS)
    if labels is None:
        return outputs
    _check_length(outputs, labels.numbers, "labels", labels.source)
    unnamed = labels.names is not None and classes == numbered(width)
    if unnamed and len(labels.names or ()) != width:
        raise InputError(
            f"{labels.source} has the labels {some(labels.names or ())}, but nothing says which of the {width:,} "
            "outputs is which. Name the columns after the classes, as in prob_cat, or use class numbers as labels."
        )
    numbers, classes = align_labels(labels.numbers, labels.names, classes, (), labels.source)
    # The order of the columns decides the result wherever only one side has names.
    by_order = unnamed or (labels.names is None and not all(name.isdecimal() for name in classes))
    order = [f"{name}: classes 0, 1, ... were taken to be {some(classes)}."] if by_order else []
    return replace(outputs, labels=numbers, classes=classes, notes=(note, *order))


def _sigmoid_classes(positive: str, labels: Labels | None) -> tuple[str, ...]:
    """The two classes of a lone column such as prob_malignant."""
    if positive in ("0", "1"):
        return numbered(2)
    others = [name for name in (labels and labels.names) or () if name_key(name) != name_key(positive)]
    return others[0] if others else f"not {positive}", positive


def _sigmoid_beside_prediction(table: Table) -> OutputColumns | None:
    """With two classes, a score that is low whenever one is predicted is the other's probability, not a confidence."""
    predicted, column = table.find(PREDICTED), table.find(CONFIDENCE)
    if not predicted or not column or table.columns[column].shape != (len(table.columns[predicted]),):
        return None
    claimed = as_labels(table.columns[predicted], None, table.name)
    values = table.numbers(column).astype(float)
    if claimed.numbers.max() > 1 or values.min() >= 0.5:
        return None
    names = claimed.names or numbered(2)
    for positive, name in reversed(list(enumerate(names))):
        chosen = claimed.numbers.numpy() == positive
        if not chosen.all() and values[~chosen].max() <= values[chosen].min(initial=np.inf):
            return OutputColumns(values, [column], classes=[name])
    return None


def _from_top1(table: Table, labels: Labels | None, own_labels: bool) -> SavedOutputs:
    # Where the truth is elsewhere, a column named `label` beside a confidence is the prediction.
    predicted = table.find(PREDICTED if own_labels else (*PREDICTED, "label", "class"))
    confidence = table.find(CONFIDENCE)
    if not predicted or not confidence or table.columns[confidence].size != len(table.columns[confidence]):
        raise InputError(
            f"{table.name} has no outputs among {some(table.columns, 10)}. Name them logit_0, logit_1, ... or "
            "prob_cat, prob_dog, ...; or give the top class only, as pred_label and confidence."
        )
    logits, floor, *_ = to_logits(table.numbers(confidence), "probabilities", f"of the name {confidence}", table.name)
    claimed = as_labels(table.columns[predicted], None, table.name)
    sides = [claimed] if labels is None else [claimed, labels]
    if len({side.names is None for side in sides}) > 1:
        raise InputError(
            f"{table.name}: of labels and predictions, one is names and one numbers. Use the same for both."
        )
    if claimed.names is None:
        classes = numbered(max(2, *(int(side.numbers.max()) + 1 for side in sides)))
    else:
        classes = tuple(sorted({name_key(name): name for side in sides for name in side.names or ()}.values()))
    numbers = [align_labels(side.numbers, side.names, classes, (), side.source)[0] for side in sides]
    note = f"{table.name}: the values were read as the probability of the top class only, because of the column names."
    truth = None if labels is None else numbers[1]
    outputs = SavedOutputs(
        table.name, logits, numbers[0], truth, classes, numbered(logits.shape[1]), notes=(note,), floor=floor
    )
    for side, what in zip(sides, ("predictions", "labels"), strict=False):
        _check_length(outputs, side.numbers, what, side.source)
    return outputs
