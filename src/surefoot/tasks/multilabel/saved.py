"""The reader of a multi-label model's saved outputs, for `score` and for the guard that it makes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.core.arrays import SUREST, as_log_odds
from surefoot.core.errors import InputError, reading, some
from surefoot.core.exhibits import RoutineNote
from surefoot.core.images import ImageSet, Metadata
from surefoot.core.probabilities import SLACK, ProbabilityCheck, in_unit_range, misses_sum_of_one
from surefoot.data.classes import name_key, numbered
from surefoot.data.image_sets import checks_are_deferred
from surefoot.data.label_sets import LabelSets, parse_label_sets, with_label_sets
from surefoot.data.metadata import declaring_metadata, metadata_of
from surefoot.data.saved.columns import CLASS_NAMES, OutputColumns, find_scores
from surefoot.data.saved.logits import Kind, shaped
from surefoot.data.saved.outputs import outputs_table
from surefoot.data.saved.truth import join_ids, read_label_sets
from surefoot.data.tables.files import as_array, is_frame
from surefoot.data.tables.table import GROUP, IDS, NamedColumns
from surefoot.tasks.classification.saved import guard_input, is_table, row_digests
from surefoot.tasks.detection.data.sources import read_truth
from surefoot.tasks.loader import as_numbers
from surefoot.tasks.multilabel.truth import classes_present, has_only_objects

_TINY_SET = 20  # so few values may lie in [0, 1] by chance
_FAULTY_SHARE = 0.02  # so many of a softmax's rows may have been spoilt
_LEAST_LIMIT = math.log(999)  # a saved 0 or 1 is at least as sure as a probability of 0.001 or 0.999


@dataclass(frozen=True)
class SavedSigmoids:
    """One file or array of outputs, as (members, images, labels) log-odds."""

    name: str
    log_odds: Tensor
    classes: tuple[str, ...]
    kind: Kind
    why: str  # the reason for the kind, as a clause that follows "because"
    table: NamedColumns | None = None
    columns: Sequence[str] = ()  # those of the table that held the outputs

    @classmethod
    def read(cls, source: Any, kind: Kind | None, expected: Kind | None = None) -> Self:
        """Read a file, a data frame or an array. `expected` is the kind to assume where nothing states one."""
        name, table = "outputs", None
        if is_table(source):
            table = outputs_table(source, "The data frame")
            name, scores = table.name, find_scores(table)
        else:
            try:
                scores = OutputColumns(as_array(source), [])
            except ValueError as error:
                raise InputError("The outputs have rows of different lengths. Give a value for each label.") from error
        if scores is None or scores.values.ndim < 2 or scores.values.shape[-1] < 2:
            raise InputError(
                f"{name} has no output for each of several labels. Give an (images, labels) array, or columns named "
                "like prob_cat or logit_cat. A single label is a classifier with two classes."
            )
        values = shaped(scores.values, name)
        classes = tuple(scores.classes or (table and table.optional_texts(CLASS_NAMES)) or numbered(values.shape[2]))
        if len(classes) != values.shape[2]:
            raise InputError(f"{name} names {len(classes):,} labels but has {values.shape[2]:,} outputs. Name each.")
        faulty = ~(values < math.inf).all(2).all(0)
        if faulty.any() and (faulty.all() or not checks_are_deferred()):  # a guard refers those rows
            row = int(faulty.nonzero()[0]) + 1
            raise InputError(f"{name}, row {row}: a value is missing, NaN or infinite. Mend or remove the row.")
        sound = values[:, ~faulty] if faulty.any() else values
        kind, why = _kind(sound, kind, scores, expected, name)
        log_odds = values.new_full(values.shape, math.nan, dtype=torch.float32)
        log_odds[:, ~faulty] = as_log_odds(sound, kind == "probabilities")
        return cls(name, log_odds, classes, kind, why, table, scores.columns)

    @property
    def ids(self) -> list[str] | None:
        return self.table.optional_texts(IDS, unique=True) if self.table else None

    @property
    def limits(self) -> tuple[float, float]:
        """The log-odds that should stand for probabilities of 0 and 1: just beyond any other in these outputs."""
        lowest, highest = map(float, self.log_odds.where(self.log_odds.abs() != SUREST, 0).aminmax())
        return min(lowest - math.log(2), -_LEAST_LIMIT), max(highest + math.log(2), _LEAST_LIMIT)

    def as_set(self, classes: tuple[str, ...], limits: Sequence[float]) -> ImageSet:
        """Return an unlabelled set with a column of outputs for each of the model's labels, in their order."""
        log_odds = self._in_order(classes)
        log_odds = log_odds.masked_fill(log_odds == -SUREST, limits[0]).masked_fill_(log_odds == SUREST, limits[1])
        ids = self.ids or numbered(log_odds.shape[1])
        groups = self.table.optional_texts(GROUP) if self.table else None
        if {len(ids), len(groups or ids)} != {log_odds.shape[1]}:
            raise InputError(f"{self.name} has columns of different lengths. Give each a value for every image.")
        return ImageSet(self.name, ids, None, None, row_digests(ids, log_odds[0]), groups=groups, outputs=(*log_odds,))

    def _in_order(self, classes: tuple[str, ...]) -> Tensor:
        """Columns are joined by name, unless one side has only numbers."""
        places = {name_key(name): place for place, name in enumerate(self.classes)}
        if len(classes) == len(self.classes) and numbered(len(classes)) in (classes, self.classes):
            return self.log_odds
        if any(name_key(name) not in places for name in classes) or numbered(len(classes)) == classes:
            raise InputError(
                f"{self.name} has {len(self.classes):,} labels ({some(self.classes)}), but the model has "
                f"{len(classes):,} ({some(classes)}). Give outputs of the same model."
            )
        return self.log_odds[..., [places[name_key(name)] for name in classes]]


def _kind(
    values: Tensor, stated: Kind | None, scores: OutputColumns, expected: Kind | None, name: str
) -> tuple[Kind, str]:
    """Decide whether the values are logits or probabilities, and say why."""
    in_range = in_unit_range(values)
    kind: Kind = stated or scores.kind or expected or ("probabilities" if in_range else "logits")
    why = "they lie in [0, 1]" if in_range else "they are not all in [0, 1]"
    if stated or scores.kind:
        why = "that was stated" if stated else f"of the name {scores.columns[0]}"
    elif expected:
        why = "the run's outputs were"
    say_which = "Say which they are: --kind probabilities or --kind logits (in Python, kind=)."
    if kind == "probabilities" and not in_range:
        row = int(((values < -SLACK) | (values > 1 + SLACK)).any(2).any(0).nonzero()[0]) + 1
        raise InputError(
            f"{name}, row {row}: a value is outside [0, 1], though taken for a probability because {why}. "
            "Give fractions, or say --kind logits."
        )
    if kind == "logits" and not stated:
        if ProbabilityCheck().update(values.reshape(-1, 1), alone=True):
            raise InputError(
                f"{name}: the values are taken for logits because {why}, but all lie in [0, 1]. {say_which}"
            )
        # Some image lacks some label, so sigmoids' logits are negative somewhere.
        if not (scores.kind or expected) and values.min() >= 0 and values.numel() > _TINY_SET:
            raise InputError(f"{name}: no value is negative, but some are above 1. Give fractions. {say_which}")
    return kind, why


def softmax_note(saved: SavedSigmoids) -> str:
    """Return a note if the probabilities are evidently a softmax's, whose labels exclude each other."""
    probs = saved.log_odds[0, :1000].sigmoid()
    if saved.kind == "logits" or len(probs) < _TINY_SET or misses_sum_of_one(probs).float().mean() > _FAULTY_SHARE:
        return ""
    return f"{saved.name}: the rows sum to 1, as a softmax's do, so the model cannot be sure of two labels at once."


def kind_note(saved: SavedSigmoids) -> str:
    return RoutineNote(f"{saved.name}: the values were read as the {saved.kind} of sigmoids, because {saved.why}.")


def with_truth(images: ImageSet, saved: SavedSigmoids, truth: Any, separator: str) -> ImageSet:
    """Add the labels as they are in the truth, with any groups and metadata.

    Args:
        images: The outputs as a set.
        saved: What they were read from.
        truth: A table or its file, a path of annotated objects, labels in memory, or None if they are with the outputs.
        separator: What separates the labels in a cell, or "" to infer that.
    """
    used, beside = [*saved.columns, saved.table.find(CLASS_NAMES) if saved.table else None], Metadata()
    if truth is None:
        if saved.table is None:
            raise InputError("Outputs in memory need their labels too: score(outputs, labels).")
        labels, columns = read_label_sets(saved.table, saved.columns, separator)
        used += columns
    elif isinstance(truth, str | PathLike) and has_only_objects(truth):
        labels = _of_objects(Path(truth).expanduser(), saved)
    elif is_frame(truth) or isinstance(truth, str | PathLike):
        table = outputs_table(truth, "The data frame of labels")
        labels, columns = read_label_sets(table, (), separator)
        count = len(labels.present)
        labels, rows = _in_order_of(saved.ids, table, labels)
        groups = table.optional_texts(GROUP)
        images = replace(images, groups=images.groups or (groups and [groups[row] for row in rows]))
        beside = metadata_of(table, columns, count).select(rows)
    else:
        labels = parse_label_sets(truth, "The list of labels", separator=separator)
    own = Metadata() if saved.table is None else metadata_of(saved.table, used, len(images))
    return replace(with_label_sets(images, labels), metadata=own | beside)


def _in_order_of(ids: list[str] | None, table: NamedColumns, labels: LabelSets) -> tuple[LabelSets, list[int]]:
    """Return the labels of the images with these ids, and each one's first row. A table may list an image often."""
    if ids is None or (own := table.optional_texts(IDS)) is None:
        return labels, list(range(len(labels.present)))
    if len(own) != len(labels.present):
        raise InputError(f"{table.name} has columns of different lengths. Give each a value for every image.")
    first: dict[str, int] = {}
    owners = [first.setdefault(name, row) for row, name in enumerate(own)]
    if len(first) < len(own) and first.keys() < set(ids):
        raise InputError(
            f"{table.name} has a row for each label, and none for {some(sorted(set(ids) - first.keys()))}. "
            "Give an image without any label one row, with an empty label."
        )
    rows = np.array(list(first.values()))[join_ids(ids, list(first), table.name)].tolist()
    return labels.joined(owners).select(rows), rows


def _of_objects(path: Path, saved: SavedSigmoids) -> LabelSets:
    """Read the classes that are present in each image of a VOC, COCO or YOLO set."""
    if (ids := saved.ids) is None:
        raise InputError(f"{saved.name} does not name its images, so {path} cannot be joined. Add a column 'file'.")
    with reading(path):
        truth = read_truth(path, "test")
    names = truth.image_ids if set(ids) <= set(truth.image_ids) else truth.names
    return classes_present(truth.objects, truth.classes).select(join_ids(ids, list(names), str(path)))


def open_for_guard(source: Any, kind: Kind | None, run: Mapping[str, Any]) -> ImageSet:
    """Open new outputs in the form that the guard was made from. `run` is the `Saved.reading` of its run."""
    classes = tuple(run["outputs"])
    source = guard_input(source, classes)
    if not is_table(source):
        source = as_numbers(source)
        source = source[None] if source.dim() == 1 else source
    with declaring_metadata(run["metadata"]):
        saved = SavedSigmoids.read(source, kind or (run["stated"] if is_table(source) else None), run["kind"])
    return replace(saved.as_set(classes, run["limits"]), digests=())
