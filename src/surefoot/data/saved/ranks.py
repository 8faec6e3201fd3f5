"""Tables whose columns are ranks and not classes: the likeliest class and its score, then the second, and so on."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.core.errors import InputError, some
from surefoot.data.classes import parse_labels
from surefoot.data.saved.columns import find_scores
from surefoot.data.tables.table import LABEL, PREDICTED, Table, column_key

_SCORE = re.compile(r"(pred)?(prob(a|s|ability|abilities)?|conf(idences?)?|scores?|p|logits?)")
_CLASS = re.compile(r"(pred(icted|iction)?s?)?(labels?|class(es)?|index|indices|idx|names?|category)?(id|name)?")
_RANKED = re.compile(r"([a-z]*?)(top|rank)?(\d+|k)([a-z]*)")


def without_ranks(table: Table) -> Table:
    """The table with any ranked columns replaced by what they tell.

    Where the ranks cover every class, that is a column for each class. Otherwise it is the top class and its
    confidence, as `pred_label` and `confidence`.
    """
    scores, says_rank = _family(table, _SCORE)
    classes, _ = _family(table, _CLASS)
    if not scores:
        return table
    values = _joined(table, scores, as_numbers=True)
    named = _joined(table, classes, as_numbers=False) if classes else None
    if named is not None and not (_lists_classes(named, values) and (says_rank or not _may_be_one_hot(named, table))):
        named, classes = None, []
    if named is None and not (says_rank and len(scores) > 1):
        return table
    predicted = table.find(PREDICTED)
    rest = {name: column for name, column in table.columns.items() if name not in (*scores, *classes)}
    are_logits = "logit" in scores[0].lower()
    if named is not None and (by_class := _by_class(named, values, are_logits, table.name)):
        return replace(table, columns=rest | by_class)
    if are_logits or (named is None and predicted is None):
        if rest and (beside := find_scores(replace(table, columns=rest))) and len(beside.columns) > 1:
            return replace(table, columns=rest)
        raise InputError(
            f"{table.name}: {some(scores)} are ranks, which do not tell each class's probability. Save a column for "
            "every class, as in prob_cat; or the top class and its probability, as pred_label and confidence."
        )
    rows, top = np.arange(len(values)), values.argmax(1)
    top_label = table.columns[str(predicted)] if named is None else named[rows, top]
    rest = {name: column for name, column in rest.items() if name != predicted}
    return replace(table, columns=rest | {"pred_label": top_label, "confidence": values[rows, top]})


def _family(table: Table, stem: re.Pattern[str]) -> tuple[list[str], bool]:
    """Columns that differ only in a number, in its order, or else a list column; and whether they say "top"."""
    families: dict[tuple[str, bool], dict[int, str]] = {}
    for name, column in table.columns.items():
        key = column_key(name)
        if (match := _RANKED.fullmatch(key)) and (match[2] or match[3] != "k"):
            word, number = match[1] + match[4], int(match[3].replace("k", "0"))
            if stem.fullmatch(word) and (word or match[2]) and column.ndim <= 2:
                families.setdefault((word, bool(match[2])), {})[number] = name
        elif column.ndim == 2 and stem.fullmatch(key):
            families.setdefault((key, False), {})[0] = name
    if not families:
        return [], False
    (_, says_rank), columns = max(families.items(), key=lambda item: len(item[1]))
    return [columns[number] for number in sorted(columns)], says_rank


def _joined(table: Table, names: list[str], as_numbers: bool) -> NDArray[Any]:
    columns = [table.numbers(name) if as_numbers else table.columns[name] for name in names]
    if len({len(column) for column in columns}) > 1:
        raise InputError(f"{table.name}: {some(names)} differ in length. Give each a value for every image.")
    return np.column_stack(columns)


def _lists_classes(named: NDArray[Any], values: NDArray[Any]) -> bool:
    """Whether each row names a different class for each score, as one-hot labels and further scores do not."""
    if named.shape != values.shape or (named.dtype.kind == "f" and (named != named.round()).any()):
        return False
    if named.shape[1] == 1:
        return True
    in_order = np.sort(named.astype(str), axis=1)
    return bool((in_order[:, 1:] != in_order[:, :-1]).all() and (np.diff(values, axis=1) <= 0).all())


def _may_be_one_hot(named: NDArray[Any], table: Table) -> bool:
    """Two ranked classes look just like one-hot labels, or like one-hot predictions that never change."""
    if named.shape[1] == 1:
        return True
    has_other_labels = (label := table.find(LABEL)) is not None and table.columns[label].ndim == 1
    is_binary = named.dtype.kind in "biuf" and np.isin(named, (0, 1)).all()
    return bool(is_binary and (not has_other_labels or (named == named[0]).all()))


def _by_class(named: NDArray[Any], values: NDArray[Any], are_logits: bool, source: str) -> dict[str, NDArray[Any]]:
    """A column for each class, if every row ranks the same classes and they are all that there are."""
    numbers, names = parse_labels(named.ravel(), source)
    classes, places = np.unique(numbers.numpy(), return_inverse=True)
    if not 1 < len(classes) == named.shape[1] or not (are_logits or np.allclose(values.sum(1), 1, atol=0.02)):
        return {}
    ordered = np.take_along_axis(values, places.reshape(named.shape).argsort(1), 1)
    stem = "logit" if are_logits else "prob"
    return {f"{stem}_{names[each] if names else each}": column for each, column in zip(classes, ordered.T, strict=True)}
