"""Inputs that a guard cannot answer. Each is referred in its place, and the others are still answered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from surefoot.core.errors import InputError
from surefoot.core.images import Batch
from surefoot.guard.folder import DamagedGuard
from surefoot.tasks.answers import Answers
from surefoot.tasks.postprocessor import Origin


class Unreadable(NamedTuple):
    """An input that could not be answered, and the reason."""

    file: str
    error: InputError


def answer_each(
    answer: Callable[[Batch, Sequence[Origin]], Answers], batch: Batch, origins: Sequence[Origin]
) -> list[Answers | Unreadable]:
    """Answer a batch. If that fails, as where the model gives NaN, answer its images one at a time."""
    try:
        return [answer(batch, origins)]
    except DamagedGuard:
        raise
    except InputError as error:
        if len(origins) == 1:
            return [Unreadable(origins[0].file, error)]
    return [each for at, origin in enumerate(origins) for each in answer_each(answer, _one_image(batch, at), [origin])]


def with_placeholders(parts: Iterable[Answers | Unreadable]) -> Iterator[Answers]:
    """Yield the answers in order, with a placeholder for each unreadable input. Raise if none could be answered."""
    waiting: list[Unreadable] = []  # a placeholder takes its shapes from a real answer
    latest = None
    for part in parts:
        if isinstance(part, Unreadable):
            waiting.append(part)
        else:
            latest = part
        if latest is not None:
            yield from (latest.placeholder(each.file, str(each.error)) for each in waiting)
            waiting.clear()
        if not isinstance(part, Unreadable):
            yield part
    if len(waiting) == 1:
        raise waiting[0].error
    if waiting:
        first = waiting[0].error
        raise InputError(f"None of the {len(waiting):,} inputs can be answered. The first: {first}") from first


def _one_image(batch: Batch, position: int) -> Batch:
    own, first = slice(position, position + 1), batch.positions[:1]
    images = None if batch.images is None else batch.images[own]
    outputs = None if batch.outputs is None else tuple(member[own] for member in batch.outputs)
    return Batch(images, None, first, first, batch.seeds[own], outputs)
