"""Reading a file of a classifier's outputs: a score for every class, or the top class and its confidence."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.core.errors import InputError, some
from surefoot.data.classes import align_labels, name_key, numbered
from surefoot.data.saved.columns import (
    CLASS_NAMES,
    CONFIDENCE,
    OutputColumns,
    find_class_labels,
    find_labels,
    find_scores,
)
from surefoot.data.saved.logits import Kind, to_logits
from surefoot.data.saved.outputs import SavedOutputs, outputs_from_scores
from surefoot.data.saved.ranks import without_ranks
from surefoot.data.saved.truth import IDS, Labels, as_labels, labels_in_memory, read_truth
from surefoot.data.tables.files import frame_as_table, is_frame, read_table
from surefoot.data.tables.table import GROUP, PREDICTED, Table


def read_outputs(
    source: Any, truth: Any = None, kind: Kind | None = None, labelled: bool = True, top1: bool = False
) -> SavedOutputs:
    """A classifier's outputs, with their labels.

    Args:
        source: A file in any format of `read_table`, or a data frame.
        truth: Labels in a file, in a data frame or as an array. They outrank any that lie beside the outputs.
        kind: What the numbers are, if the user has said so.
        labelled: Whether labels are needed.
        top1: Whether a score beside a prediction is known to be its confidence.
    """
    table = without_ranks(_as_table(source, "The data frame"))
    ids, groups = table.optional_texts(IDS, unique=True), table.optional_texts(GROUP)
    scores = find_scores(table) or (None if top1 else _sigmoid_beside_prediction(table))
    labels = None
    if labelled and (isinstance(truth, str | PathLike) or is_frame(truth)):
        labels, truth_groups = read_truth(_as_table(truth, "The data frame of labels"), ids)
        groups = groups or truth_groups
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
        outputs = _from_top1(table, labels, own_labels=labelled and truth is None)
    else:
        outputs = outputs_from_scores(
            replace(scores, classes=scores.classes or table.optional_texts(CLASS_NAMES)), labels, kind, table.name
        )
    for column, what in ((ids, "ids"), (groups, "groups")):
        outputs.check_length(column, what, table.name)
    return replace(outputs, ids=ids or outputs.ids, groups=groups)


def _as_table(source: Any, name: str) -> Table:
    if is_frame(source):
        return frame_as_table(source, name)
    if (path := Path(source).expanduser()).is_dir() and not path.suffix:  # NAME.parquet may be a folder of shards
        raise InputError(
            f"{path} holds no saved outputs: for each image, an .npz, .npy or NIfTI file of probabilities, or a text "
            "file of boxes. Predicted masks alone have no confidence to judge; for images, use audit."
        )
    return read_table(path)


def _sigmoid_beside_prediction(table: Table) -> OutputColumns | None:
    """With two classes, a score that is low whenever one is predicted is the other's probability, not a confidence."""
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
        table.name, logits, numbers[0], truth, classes, numbered(logits.shape[1]), notes=(note,), floor=floor
    )
    for side, what in zip(sides, ("predictions", "labels"), strict=False):
        outputs.check_length(side.numbers, what, side.source)
    return outputs
