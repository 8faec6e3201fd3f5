"""A data frame of outputs in a user's own loop, whose column names say which class is which."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.data.classes import align_labels, name_key, numbered
from surefoot.data.saved.columns import find_scores
from surefoot.data.saved.ranks import without_ranks
from surefoot.data.saved.truth import labels_in_memory
from surefoot.data.tables.files import frame_as_table


class FrameBatch(NamedTuple):
    values: Tensor  # (N, classes), or (N,) for one sigmoid
    labels: Tensor
    classes: tuple[str, ...] | None


def read_frame(frame: Any, labels: Any, classes: tuple[str, ...] | None) -> FrameBatch:
    """The outputs as they are, with their columns and labels in one order of the classes.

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
