"""Class labels and class names: reading them, and matching the data's classes to the model's."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from surefoot.core.errors import InputError, some
from surefoot.core.images import ImageSet
from surefoot.data.documents import read_json, read_lines, read_yaml
from surefoot.data.limits import MAX_CLASSES

_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|nan", re.ASCII | re.IGNORECASE)

YAML = (".yaml", ".yml")

_FEWEST_FILED_TWICE, _SHARE_FILED_TWICE = 5, 0.2  # fewer duplicates are more likely to be labelling mistakes
_STATE_MULTI_LABEL = (
    'If an image may have any number of labels, this is multi-label data: give --task multilabel (task="multilabel"). '
    "Otherwise give each image one class."
)


def numbered(count: int) -> tuple[str, ...]:
    """Return the names "0", "1", ..., which stand for classes that have no names."""
    return tuple(str(number) for number in range(count))


@lru_cache(maxsize=1 << 16)  # a guard matches all the names of its classes in every call
def name_key(name: str) -> str:
    """Return the form in which names are compared: without case, underscores, hyphens and spaces."""
    return re.sub(r"[\s_-]+", "", normalize("NFC", name).casefold()) or name


def parse_labels(labels: Any, source: str) -> tuple[Tensor, tuple[str, ...] | None]:
    """Turn a column of names, numbers or booleans into class numbers.

    Args:
        labels: One label for each image, as a list or an array.
        source: How messages refer to the labels.

    Returns:
        The (N,) class numbers, and the sorted names that they index. The names are None if the labels were numbers.
    """
    values = np.asarray(labels)
    if values.dtype.kind not in "biuf":
        texts = ["" if label is None else normalize("NFC", str(label).strip()) for label in values.tolist()]
        if "" in texts:
            raise InputError(f"{source}, row {texts.index('') + 1}: the label is missing. Add it or remove the row.")
        names = sorted(set(texts))
        meaning: dict[str, float]
        if all(_NUMBER.fullmatch(name) for name in names):
            meaning = {name: float(name.replace(",", ".")) for name in names}
        elif all(name.lower() in ("false", "true") for name in names):
            meaning = {name: name.lower() == "true" for name in names}
        else:
            position = {name: number for number, name in enumerate(names)}
            return torch.tensor([position[text] for text in texts]), tuple(names)
        values = np.array([meaning[text] for text in texts])
    values = values.astype(np.float64)
    fine = (values >= 0) & (values < MAX_CLASSES) & (values == values.round())
    if not fine.all():
        row = int(fine.argmin())
        raise InputError(
            f"{source}, row {row + 1}: the label {values[row]:g} is not a class. "
            f"Use names, or whole numbers from 0 to {MAX_CLASSES - 1:,}."
        )
    return torch.from_numpy(values.astype(np.int64)), None


def with_labels(images: ImageSet, labels: Any, classes: Sequence[str] | None = None) -> ImageSet:
    """Return the set with these labels, which are names, bare numbers, or positions in `classes`."""
    targets, names = parse_labels(labels, images.name)
    if len(targets) != len(images):
        raise InputError(f"{images.name} has {len(images):,} images but {len(targets):,} labels. Give one each.")
    if classes and names is None:
        _check_range(targets, len(classes), images.name)
        names = tuple(classes)
    return replace(images, targets=targets, classes=names)


def _check_range(labels: Tensor, count: int, source: str) -> None:
    beyond = (labels >= count).nonzero()
    if len(beyond):
        row = int(beyond[0])
        raise InputError(
            f"{source}: the label {int(labels[row])} (first in row {row + 1}) is out of range for {count:,} classes. "
            f"Number the classes from 0 to {count - 1}, or name them."
        )


def align(images: ImageSet, classes: Sequence[str], aliases: Sequence[Sequence[str]] = ()) -> ImageSet:
    """Return the set with its labels renumbered to the model's `classes`. `aliases` has each one's other names."""
    if not isinstance(images.targets, Tensor):
        return replace(images, classes=tuple(classes))
    targets, names = align_labels(images.targets, images.classes, classes, aliases, images.name)
    return replace(images, targets=targets, classes=names)


def align_labels(
    labels: Tensor, names: Sequence[str] | None, classes: Sequence[str], aliases: Sequence[Sequence[str]], source: str
) -> tuple[Tensor, tuple[str, ...]]:
    """Renumber labels to positions in the model's classes.

    Args:
        labels: (N,) class numbers.
        names: What those numbers mean, or None if they are bare numbers.
        classes: The model's class names.
        aliases: Other names for each of the model's classes.
        source: How messages refer to the labels.

    Returns:
        The new labels, and the best names that either side has for the classes.
    """
    if names is None:
        if tuple(classes) == numbered(len(classes)) or not all(name.isdecimal() for name in classes):
            _check_range(labels, len(classes), source)
            return labels, tuple(classes)
        # The classes are named by numbers in an order of their own, such as ImageFolder's 0, 1, 10, 2.
        names = numbered(int(labels.max()) + 1)
        aliases = [(name.lstrip("0") or "0",) for name in classes]
    positions, joined = join_names(names, classes, aliases, source, used=set(labels.unique().tolist()))
    return torch.tensor(positions)[labels], joined


def join_names(
    names: Sequence[str],
    classes: Sequence[str],
    aliases: Sequence[Sequence[str]] = (),
    source: str = "The data",
    used: Collection[int] | None = None,
) -> tuple[list[int], tuple[str, ...]]:
    """Match the data's class names to the model's.

    Args:
        names: The data's class names.
        classes: The model's class names.
        aliases: Other names for each of the model's classes.
        source: How messages refer to the data.
        used: The positions in `names` that must find a match. By default, all must.

    Returns:
        Each name's position in `classes`, or -1 for an unused name without a match; and the best names that either side
        has for the classes.
    """
    in_order = list(range(len(names)))
    if [name_key(name) for name in names] == [name_key(name) for name in classes]:
        return in_order, tuple(classes)
    if tuple(classes) == numbered(len(classes)):
        if len(names) == len(classes):
            return in_order, tuple(names)
        if not all(name.isdecimal() for name in names):
            check_names(names, source)
            raise InputError(
                f"{source} has {len(names):,} classes ({some(names)}), but the model has {len(classes):,} and no "
                "names for them. Pass --classes with a file of the model's class names, one a line, in its order."
            )
    matches = _matches(names, classes, aliases)
    needed = [(names[position], matches[position]) for position in in_order if used is None or position in used]
    if unknown := [name for name, found in needed if not found]:
        check_names(names, source, suspects=unknown)
        raise InputError(
            f"{source} has classes that the model does not know: {some(unknown)}. The model's are {some(classes)}. "
            "For a fine-tuned model, give its --weights. Otherwise rename them, pass --classes with the model's names, "
            "or give images of unknown classes as --ood."
        )
    if ambiguous := [f"{name} (class {some(sorted(found))})" for name, found in needed if len(found) > 1]:
        raise InputError(
            f"{source} has names that fit several of the model's classes: {some(ambiguous)}. "
            "Name the classes by their numbers or WordNet ids."
        )
    return [min(found) if len(found) == 1 else -1 for found in matches], tuple(classes)


def _matches(names: Sequence[str], classes: Sequence[str], aliases: Sequence[Sequence[str]]) -> list[set[int]]:
    """Find the classes that each name could mean. An exact match beats another spelling, which beats a synonym."""
    exact, respelt, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for position, name in enumerate(classes):
        exact[name].add(position)
        for other in (name, *(aliases[position] if position < len(aliases) else ())):
            respelt[name_key(other)].add(position)
            for synonym in _synonyms(other):
                synonyms[synonym].add(position)

    def by_synonyms(name: str) -> set[int]:
        found = [synonyms[synonym] for synonym in _synonyms(name) if synonym in synonyms]
        return set.intersection(*found) or set.union(*found) if found else set()

    return [exact.get(name) or respelt.get(name_key(name)) or by_synonyms(name) for name in names]


def _synonyms(name: str) -> list[str]:
    """Split a name such as "n01440764 tench, Tinca tinca" into its synonyms."""
    return [name_key(part) for part in re.split(r",|(?<=^n\d{8})", name) if part.strip()]


def read_class_names(path: str | Path) -> tuple[str, ...]:
    """Read class names, in their order, from a file.

    The file has one name on each line, or is JSON or YAML. Those may hold a list or a map between numbers and names,
    either at the top or under the key `id2label` or `names`.
    """
    file = Path(path).expanduser()
    lines = read_lines(file)
    if file.suffix.lower() in YAML:
        return listed_names(read_yaml(file), file)
    is_json = file.suffix.lower() == ".json" or "".join(lines[:2]).startswith(("{", '["'))
    return listed_names(read_json(file) if is_json else lines, file)


def listed_names(entries: Any, source: Path) -> tuple[str, ...]:
    """Return the class names in a parsed list or map, in any form that `read_class_names` accepts."""
    if isinstance(entries, dict):
        inner = (entries[key] for key in ("id2label", "names") if isinstance(entries.get(key), dict | list))
        entries = next(inner, entries)
    if isinstance(entries, dict):
        entries = _in_order(entries)
    if not isinstance(entries, list) or any(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{source} cannot be read as class names. Give a list of them, or a map that has them numbered from 0 "
            "without gaps; in YAML, as `names`."
        )
    if not 0 < len(entries) <= MAX_CLASSES:
        raise InputError(f"{source} holds {len(entries):,} class names. Give from 1 to {MAX_CLASSES:,}, one a line.")
    return tuple((", ".join(map(str, entry)) if isinstance(entry, list) else str(entry)).strip() for entry in entries)


def _in_order(entries: dict[str, Any]) -> list[Any] | None:
    numbers = [str(number) for number in range(len(entries))]
    for names in (entries, {str(number).removesuffix(".0"): name for name, number in entries.items()}):
        if names.keys() == set(numbers):
            return [names[number] for number in numbers]
    return None


class MultiLabelError(InputError):
    """One class for each image was expected, and there are signs of several. A run may try the multi-label task."""

    evidence = ""  # a clause that settles the task by itself; if it is empty, the labels must settle it


def multi_label_error(sign: str, settles: bool = False, mend: str = _STATE_MULTI_LABEL) -> MultiLabelError:
    """Make the error for signs of several labels an image. `sign` is a sentence without its full stop."""
    error = MultiLabelError(f"{sign}. {mend}")
    error.evidence = sign if settles else ""
    return error


def check_names(names: Sequence[str], source: str, suspects: Sequence[str] | None = None) -> None:
    """Refuse labels such as "cat;dog", which list several others. `suspects` are those that the model does not know."""
    for name in names if suspects is None else suspects:
        parts = re.split(r"[\s,+]+", name)
        is_list = re.search(r"\w\s*[;|]\s*\w|^\[.+,.+\]$", name)
        if is_list or (len(parts) > 1 and set(parts) <= set(names)):
            raise multi_label_error(f"{source} has the label '{name}', which lists several classes")


def check_filed_once(images: ImageSet) -> None:
    """Refuse class folders in which many files lie in several classes at once."""
    if not isinstance(images.targets, Tensor) or not images.digests:
        return
    classes: dict[tuple[str, bytes], set[int]] = defaultdict(set)
    for name, content, label in zip(images.ids, images.digests, images.targets.tolist(), strict=True):
        classes[posixpath.basename(name), content].add(label)
    twice = {content: name for (name, content), labels in classes.items() if len(labels) > 1}
    if len(twice) >= max(_FEWEST_FILED_TWICE, _SHARE_FILED_TWICE * len(set(images.digests))):
        raise multi_label_error(
            f"{len(twice):,} images, such as {some(twice.values(), 3)}, are in several classes of {images.name}",
            settles=True,
        )
