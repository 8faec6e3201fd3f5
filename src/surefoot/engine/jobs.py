"""Jobs, and the plain loop that runs them. A cluster runs the very same jobs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, Self

from surefoot.core.storage import Entry

if TYPE_CHECKING:
    from surefoot.engine.context import RunContext

Entries = Mapping[str, Entry]  # by cache key
Keep = Callable[[Entries], None]


class Job(Protocol):
    """A picklable spec of some work. It never touches the cache itself, so it can run on any machine."""

    @property
    def title(self) -> str: ...

    @property
    def images(self) -> int:
        """How many it will go through."""

    @property
    def keys(self) -> Collection[str]:
        """Of its results."""

    def left(self, found: Entries) -> Self | None:
        """What remains to be done, given the results so far."""

    def results(self, context: "RunContext", advance: Callable[[int], None]) -> Iterator[Entries]:
        """Yields at each point from which it could be resumed."""


class Runner:
    """Runs jobs here, one after another."""

    def run(self, context: "RunContext", jobs: Sequence[Job], keep: Keep) -> None:
        """Takes each job at least one point further."""
        for job in jobs:
            context.within_memory(partial(_work, context, job, keep))


def _work(context: "RunContext", job: Job, keep: Keep) -> None:
    with context.progress.step(job.title, job.images) as advance:
        for entries in job.results(context, advance):
            keep(entries)


def finish(context: "RunContext", jobs: Sequence[Job]) -> Entries:
    """The results of all these jobs. Only missing work is done, and each result is stored as soon as it exists."""
    found = {key: entry for job in jobs for key in job.keys if (entry := context.cache.get(key))}

    def keep(entries: Entries) -> None:
        for key, entry in entries.items():
            context.cache.put(key, entry)
        found.update(entries)

    while left := [rest for job in jobs if (rest := job.left(found))]:
        context.runner.run(context, left, keep)
    return found
