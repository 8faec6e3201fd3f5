"""What a cluster's worker does with a job."""

import os
import pickle
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from dask.system import CPU_COUNT

from surefoot.core.allocator import keep_freed_memory
from surefoot.core.devices import choose_device, full_precision
from surefoot.core.errors import InputError
from surefoot.core.fast_paths import no_fast_paths
from surefoot.core.foreign_errors import as_input_error
from surefoot.core.process import add_to_path, library_call
from surefoot.core.storage import Entry
from surefoot.core.task import Task
from surefoot.core.user_code import forget_if_edited, import_file
from surefoot.core.version import __version__
from surefoot.engine.cluster.shipping import Parcel, own_parts
from surefoot.engine.context import RunContext
from surefoot.engine.jobs import Entries, Runner
from surefoot.engine.settings import Settings

_STARTED = time.time()
_ONE_AT_A_TIME = threading.Lock()  # training seeds torch's global generator


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker needs to work as the client would. Each worker keeps one for the whole run."""

    task: Task
    settings: Settings
    threads: int  # sums are split between threads, so their number shows in the last digits
    is_local: bool
    folder: str
    code: tuple[Path, ...]  # the user's files
    turn_seconds: float  # after this long, a job returns its checkpoint, and is resumed once that is stored
    version: str
    fast_paths_off: frozenset[str]

    @cached_property
    def context(self) -> RunContext:
        if self.version != __version__:
            raise InputError(f"A worker has surefoot {__version__}, not {self.version}. Install the same everywhere.")
        forget_if_edited(_STARTED)
        for path in self.code:
            with suppress(OSError, InputError):  # if this run needs it, opening the job will say so
                import_file(path)
        return RunContext(self.task, self.settings, choose_device(self.settings.device))


class _TurnIsOver(Exception):
    pass


def work(packed_setup: Parcel, packed_job: bytes, parcels: Mapping[str, Parcel]) -> bytes:
    """Run a job on this worker, and return its pickled results or its latest checkpoint."""
    setup: WorkerSetup = packed_setup.open(parcels.__getitem__)
    results: dict[str, Entry] = {}

    def find(name: str) -> Any:
        return parcels[name].open(find) if name in parcels else own_parts(setup.context)[name]

    def keep(entries: Entries) -> None:
        results.update(entries)
        if time.monotonic() > deadline:
            raise _TurnIsOver

    folder = setup.folder if Path(setup.folder).is_dir() else os.curdir
    with _ONE_AT_A_TIME, library_call(), chdir(folder), full_precision(setup.settings.tf32), _like_the_client(setup):
        context, deadline = setup.context, time.monotonic() + setup.turn_seconds
        for path in setup.code:  # `library_call` takes their folders off sys.path after each job
            add_to_path(path.parent)
        with as_input_error("A worker cannot load a job: it needs the same packages, and your code at the same paths"):
            job = Parcel(packed_job).open(find)
        with suppress(_TurnIsOver):
            Runner().run(context, [job], keep)
    return pickle.dumps(results)


@contextmanager
def _like_the_client(setup: WorkerSetup) -> Iterator[None]:
    """Use the client's number of threads and its fast paths. surefoot's own workers also tune the allocator."""
    with ExitStack() as undo:
        if setup.fast_paths_off:
            undo.enter_context(no_fast_paths(*setup.fast_paths_off))
        if setup.is_local:
            keep_freed_memory()
        if (threads := setup.threads if setup.is_local else min(setup.threads, CPU_COUNT)) != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
