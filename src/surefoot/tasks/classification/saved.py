"""The reader of a classifier's saved outputs, for `score` and for the guard that it makes.

Both read through `_read`. `score` then settles the classes and joins the labels, and a guard holds new outputs to
what `score` settled.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.core.digest import digest
from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.core.task import Task
from surefoot.data.classes import name_key, numbered
from surefoot.data.files import is_image
from surefoot.data.metadata import declared_metadata, declaring_metadata
from surefoot.data.saved.logits import Kind
from surefoot.data.saved.outputs import SavedOutputs, outputs_from_arrays, read_outputs
from surefoot.data.saved.rounding import Precision, as_lone, beyond, coarsest, floor_of, in_words, rounded
from surefoot.data.tables.files import is_frame
from surefoot.tasks.classification.task import Classification, TopClassOnly
from surefoot.tasks.loader import Saved, as_numbers, kind_for_guard


def open_for_run(members: Sequence[Any], truth: Any, labelled: bool, kind: Kind | None, like: Saved | None) -> Saved:
    """Open the outputs of one model or of an ensemble's members. `TaskLoader.open_saved` describes the arguments."""
    given = like.reading["precision"] if like else ()
    files = [_read(source, kind, truth, labelled, precision=given or None) for source in members]
    precision = coarsest(given, *(each for file in files for each in file.precisions))
    files = [
        _read(source, kind, truth, labelled, precision=precision)
        if precision != (given or coarsest(*file.precisions))
        else file
        for file, source in zip(files, members, strict=True)
    ]
    for file in files if like is None or like.reading["kind"] != "logits" else ():
        _check_not_per_cent(file)
    floor = (like and like.reading["floor"]) or min((file.floor for file in files if file.floor), default=None)
    floor = floor or floor_of(precision, files[0].logits.shape[-1])
    classes = like.task.classes if like else files[0].classes
    first, *others = (file.ordered_as(classes).floored_at(floor) for file in files)
    for other in others:
        _check_members(first, other)
    task = Classification(first.classes) if first.top_label is None else TopClassOnly(first.classes)
    labels, top_label = first.labels, first.top_label
    logits = [one for file in (first, *others) for one in file.logits]
    if like is not None and (type(task) is not type(like.task) or (top_label is None and task != like.task)):
        raise InputError(
            f"{first.name} holds {_contents(task)}, but {like.images.name} holds {_contents(like.task)}. "
            "Save both in the same way, from the same model."
        )
    if top_label is not None:
        if like is not None:
            labels, top_label = (_renumbered(like.task.classes, first.classes, side) for side in (labels, top_label))
        logits = [_top_label_rows(logits[0], top_label)]
    digests = row_digests(first.ids, logits[0])
    images = ImageSet(first.name, first.ids, None, labels, digests, first.classes, first.groups, outputs=tuple(logits))
    notes = tuple(note for file in files for note in file.notes)
    notes += tuple(
        f"{file.name}: the probabilities were rounded to {in_words(precision)}, as others in the run are, so that they "
        "can be compared. To avoid that, save all of them with all their digits."
        for file in files
        if any(beyond(precision, each) for each in file.precisions)
    )
    reading = {"kind": first.kind, "stated": kind, "floor": floor, "metadata": declared_metadata()}
    reading["precision"] = precision
    return Saved(task, replace(images, metadata=first.metadata), notes, reading)


def open_for_guard(source: Any, kind: Kind | None, task: Task, reading: Mapping[str, Any]) -> ImageSet:
    """Open new outputs, and put them in the form and the order of classes that the guard was made from.

    Args:
        source: A file, a data frame, one row of a data frame, or an array.
        kind: Whether the values are logits or probabilities, if the caller has said.
        task: The guard's task.
        reading: The `Saved.reading` of the guard's run.
    """
    top1, precision, floor = isinstance(task, TopClassOnly), reading.get("precision", ()), reading.get("floor")
    source, kind = _checked_source(source, kind, task.classes, reading)
    with declaring_metadata(reading.get("metadata", ())):
        saved = _read(source, kind, top1=top1, precision=precision)
        if top1 and saved.top_label is None and precision:  # only the top probability is to be rounded
            saved = _read(source, kind, top1=top1, precision=())
    own = as_lone(coarsest(*saved.precisions)) if top1 else coarsest(*saved.precisions)
    coarser = beyond(own, precision) if "precision" in reading else ()  # an older guard does not know its precision
    _check_not_too_coarse(saved.name, coarser, reading)
    # A batch of any size has the floor that the run tried.
    floor = floor or floor_of((*precision, *coarser), 2 if top1 else saved.logits.shape[-1])
    if reading.get("kind") == "probabilities":
        _check_not_per_cent(saved)
    if reading.get("kind") == "logits" and saved.could_be_logits:
        raise InputError(
            f"{saved.name}: the values lie in [0, 1] as probabilities do, but the guard was made from logits. "
            "Say which they are: --kind logits or --kind probabilities (in Python, kind=)."
        )
    if top1 and saved.top_label is None and "precision" in reading:
        floor = floor or math.log(1e-7)
        members = [_top_of_all(saved, task.classes, precision, floor)]
    elif top1:
        members = [_as_top_label(saved.floored_at(floor), task.classes)]
    elif saved.top_label is None:
        members = list(_in_order(saved.floored_at(floor), task.classes))
    elif len(task.classes) == 2:  # the top class's probability gives the other's
        rows = _as_top_label(saved.floored_at(floor), task.classes)
        members = [torch.where(rows[:, 2:] == 1, rows[:, :2], rows[:, :2].flip(1))]
    else:
        raise InputError(f"{saved.name} holds the top class only. Save every class's output, as for the run.")
    found = {"precision": own, "floor": floor or saved.floor}
    found["blurs_novelty"] = bool(coarser) and (top1 or saved.floor is not None)
    return ImageSet(saved.name, saved.ids, None, None, (), outputs=tuple(members), reading=found)


def _check_not_per_cent(saved: SavedOutputs) -> None:
    if saved.could_be_per_cent:
        raise InputError(
            f"{saved.name}: no value is negative, but some are above 1. If they are per cent, give fractions. "
            "If they are logits, say --kind logits (in Python, kind=)."
        )


def _check_not_too_coarse(name: str, coarser: Precision, reading: Mapping[str, Any]) -> None:
    """Refuse probabilities that are rounded so coarsely that the guard's run found it to answer them otherwise."""
    if refused := [each for each in coarser if each in reading.get("refused", ())]:
        usual = f"rounded to {in_words(reading['precision'])}" if reading["precision"] else "not"
        raise InputError(
            f"{name}: the probabilities are rounded to {in_words(refused)}, and those that the guard was made "
            f"from were {usual}. That would change its answers. Save them with all their digits, "
            "or make the guard again with score, from outputs that are rounded like these."
        )


def _read(
    source: Any,
    kind: Kind | None,
    truth: Any = None,
    labelled: bool = False,
    top1: bool = False,
    *,
    precision: Precision | None,
) -> SavedOutputs:
    if is_table(source):
        return read_outputs(source, truth, kind, labelled, top1, precision)
    if labelled and (truth is None or isinstance(truth, str | PathLike)):
        raise InputError("Outputs in memory need their labels in memory: score(outputs, labels).")
    return outputs_from_arrays(source, truth, kind, precision=precision)


def is_table(source: Any) -> bool:
    """Say whether outputs are in a file or a data frame, and not in a plain array."""
    return isinstance(source, str | PathLike) or is_frame(source)


def guard_input(source: Any, classes: Sequence[str]) -> Any:
    """Refuse images in place of outputs, and turn one row of a data frame into a data frame."""
    if isinstance(source, str | PathLike) and ((path := Path(source).expanduser()).is_dir() or is_image(path.name)):
        raise InputError(f"{path}: this guard has no model, so it takes a file of outputs, as score does.")
    return source.to_frame("0").T.reset_index(drop=True) if _is_row_of_frame(source, classes) else source


def _checked_source(
    source: Any, kind: Kind | None, classes: Sequence[str], reading: Mapping[str, Any]
) -> tuple[Any, Kind | None]:
    """Return a guard's input as a table or a batch of rows, with the kind of its values if that is known."""
    if is_table(source := guard_input(source, classes)):
        return source, kind or reading.get("stated")
    values = as_numbers(source)
    if values.dim() == 1 and len(classes) > 2:
        values = values[None]
    if values.dim() > 3:
        raise InputError(f"This guard has no model, so it takes (N, classes) outputs, not {list(values.shape)}.")
    return values, kind_for_guard(values[0] if values.dim() == 3 else values, kind, reading)


def _in_order(saved: SavedOutputs, classes: tuple[str, ...]) -> Tensor:
    """Return the logits in the order of `classes`. Columns are joined by name, unless one side has only numbers."""
    saved = saved.ordered_as(classes)
    own, wanted = ([name_key(name) for name in names] for names in (saved.classes, classes))
    is_lone_sigmoid = saved.classes[0] == f"not {saved.classes[1]}"
    if len(own) == len(wanted) and is_lone_sigmoid and own[1] in wanted:
        return saved.logits if own[1] == wanted[1] else saved.logits.flip(-1)
    if own == wanted or (len(own) == len(wanted) and numbered(len(own)) in (saved.classes, classes)):
        return saved.logits
    raise InputError(
        f"{saved.name} has {len(own):,} classes ({some(saved.classes)}), but the guard has {len(classes):,} "
        f"({some(classes)}). Give the outputs of the model that it was made for."
    )


def _top_of_all(saved: SavedOutputs, classes: tuple[str, ...], precision: Precision, floor: float) -> Tensor:
    """Reduce every class's outputs to the `_top_label_rows` that the top class alone would give.

    The top probability is taken as it was saved, so neither the sum of its row nor a floor changes it.
    """
    logits = _in_order(saved, classes)[0].double()
    confidence, top_label = (logits.softmax(1) if saved.kind == "logits" else logits.exp()).max(1)
    pair = rounded(torch.stack([1 - confidence, confidence], 1), precision)
    return _top_label_rows(pair.log().clamp(min=floor).float(), top_label)


def _as_top_label(saved: SavedOutputs, classes: tuple[str, ...]) -> Tensor:
    """Reduce outputs of either form to `_top_label_rows`, with the labels as positions in `classes`."""
    if saved.top_label is None:
        confidence, top_label = _in_order(saved, classes)[0].double().softmax(1).max(1)
        logits = torch.stack([torch.zeros_like(confidence), confidence.logit(1e-7)], 1)
        return _top_label_rows(logits.float(), top_label)
    known = {name_key(name): number for number, name in enumerate(classes)}
    names = [saved.classes[label] for label in saved.top_label.tolist()]
    if unknown := sorted({name for name in names if name_key(name) not in known}):
        raise InputError(
            f"{saved.name} predicts {some(unknown)}, which the guard never saw: "
            f"it knows {some(classes)}. Score outputs that hold every class."
        )
    return _top_label_rows(saved.logits[0], torch.tensor([known[name_key(name)] for name in names]))


def _top_label_rows(logits: Tensor, top_label: Tensor) -> Tensor:
    """Return (N, 3) rows as `TopClassOnly` takes them: the logits of (wrong, right), and then the predicted class."""
    return torch.cat([logits, top_label[:, None].float()], dim=1)


def row_digests(ids: Sequence[str], logits: Tensor) -> list[bytes]:
    """Identify each row by its id and its outputs, so that it is known in another file. Bare row numbers give none."""
    if ids[0] == "0":
        return []
    return [name.encode() + row.tobytes() for name, row in zip(ids, logits[:, :8].numpy(), strict=True)]


def _contents(task: Task) -> str:
    return "the top class only" if isinstance(task, TopClassOnly) else f"the classes {some(task.classes)}"


def _renumbered(classes: tuple[str, ...], own: tuple[str, ...], numbers: Tensor | None) -> Any:
    """Renumber a top-label file's classes to the test set's.

    Classes that the test set lacks are numbered after its own.
    """
    joined = {name: number for number, name in enumerate(dict.fromkeys((*classes, *own)))}
    return None if numbers is None else torch.tensor([joined[name] for name in own])[numbers]


def _check_members(first: SavedOutputs, other: SavedOutputs) -> None:
    if first.top_label is not None or other.top_label is not None:
        fault = "hold the top class only, which cannot be averaged"
    elif first.classes != other.classes:
        fault = "differ in their classes"
    elif list(first.ids) != list(other.ids) or digest(first.labels) != digest(other.labels):
        fault = "differ in their rows or labels"
    else:
        return
    raise InputError(f"{first.name} and {other.name} {fault}. An ensemble's members score the same images in order.")


def _is_row_of_frame(source: Any, classes: Sequence[str]) -> bool:
    """Say whether this is a pandas Series with a value for each class, whose index names them."""
    if not (hasattr(source, "to_frame") and hasattr(source, "index")) or len(source) != len(classes):
        return False
    return (
        all(any(name_key(name) in name_key(str(key)) for key in source.index) for name in classes)
        and source.index.dtype.kind not in "iu"
    )
