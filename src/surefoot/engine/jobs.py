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
    """A picklable description of some work. It never touches the cache, so it can run on any machine."""

    @property
    def title(self) -> str: ...

    @property
    def images(self) -> int:
        """The number of images that it will process, for the progress bar."""

    @property
    def keys(self) -> Collection[str]:
        """The cache keys of its results."""

    def left(self, found: Entries) -> Self | None:
        """Return the job that remains, given the results so far, or None if it is finished."""

    def results(self, context: "RunContext", advance: Callable[[int], None]) -> Iterator[Entries]:
        """Do the work, and yield results at each point from which it could be resumed."""


class Runner:
    """Runs jobs in this process, one after another."""

    def run(self, context: "RunContext", jobs: Sequence[Job], keep: Keep) -> None:
        """Run each job until it has yielded at least once, and pass its results to `keep`."""
        for job in jobs:
            context.within_memory(partial(_work, context, job, keep))


def _work(context: "RunContext", job: Job, keep: Keep) -> None:
    with context.progress.step(job.title, job.images) as advance:
        for entries in job.results(context, advance):
            keep(entries)


def finish(context: "RunContext", jobs: Sequence[Job]) -> Entries:
    """Return the results of all these jobs. Only missing work is done, and each result is cached at once."""
    found = {key: entry for job in jobs for key in job.keys if (entry := context.cache.get(key))}

    def keep(entries: Entries) -> None:
        for key, entry in entries.items():
            context.cache.put(key, entry)
        found.update(entries)

    while left := [rest for job in jobs if (rest := job.left(found))]:
        context.runner.run(context, left, keep)
    return found
