"""Running jobs on Dask. Results come back to this process, which alone writes the cache."""

import os
import pickle
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask
import torch
from distributed import Client, Future, KilledWorker, SpecCluster, as_completed
from distributed.comm.core import CommClosedError
from distributed.core import Status
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.core.errors import InputError
from surefoot.core.fast_paths import switched_off
from surefoot.core.foreign_errors import as_input_error, summarise
from surefoot.core.user_code import imported_files
from surefoot.core.version import __version__
from surefoot.engine.cluster.local import local_cluster
from surefoot.engine.cluster.shipping import Parcel, pack
from surefoot.engine.cluster.worker import WorkerSetup, work
from surefoot.engine.context import RunContext
from surefoot.engine.jobs import Job, Keep, Runner
from surefoot.engine.options import DataOptions

TURN_SECONDS = 300.0  # after this long, a worker returns its job's checkpoint to be stored


@contextmanager
def connect(address: str, device: str) -> Iterator[Runner]:
    """Yield a runner for the scheduler at this address. For "local", start a cluster on this machine first."""
    with ExitStack() as held:
        held.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}))
        held.enter_context(patch.dict(os.environ))  # Dask leaves its workers' OMP_NUM_THREADS=1 and the like in ours
        target = held.enter_context(local_cluster(device)) if address == "local" else _started_here(address)
        try:
            client = held.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({summarise(error)}). "
                "Give --cluster the address that `dask scheduler` prints, such as tcp://HOST:8786, or local."
            ) from error
        yield Cluster(client, is_local=address == "local")


def _started_here(address: str) -> SpecCluster | str:
    """Return the cluster itself if this process started it, since only that object has its temporary TLS key."""
    running = (each for each in SpecCluster._instances if each.status == Status.running and not each.asynchronous)
    return next((each for each in running if each.scheduler_address == address), address)


class Cluster(Runner):
    """Runs jobs on Dask's workers.

    Shared inputs are submitted as tasks instead of being scattered, so the scheduler can restore a lost worker's.
    """

    def __init__(self, client: Client, is_local: bool) -> None:
        self._client, self._is_local = client, is_local
        self._setup: Future[Parcel] | None = None
        self._sent = WeakIdKeyDictionary()  # each shared object's name and parcels, for as long as it lives

    def run(self, context: RunContext, jobs: Sequence[Job], keep: Keep) -> None:
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            needs = {"GPU": 1} if any("GPU" in worker["resources"] for worker in workers) else None
            title = jobs[0].title + (f" and {len(jobs) - 1} more" if len(jobs) > 1 else "")
            title += f", on {len(workers)} worker{'s' * (len(workers) != 1)}"
            with context.progress.step(title, sum(job.images for job in jobs)) as advance:
                running = {self._submit(context, job, needs): job for job in jobs}
                for future in as_completed(running, loop=self._client.loop):
                    job = running.pop(future)
                    keep(pickle.loads(_outcome(future, job)))
                    future.release()
                    advance(job.images)
        except Exception as error:  # Dask fails in many ways once its scheduler is gone
            if self._client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
                raise
            raise InputError(f"The cluster was lost. {_RESUME}") from error

    def _submit(self, context: RunContext, job: Job, resources: dict[str, int] | None) -> "Future[bytes]":
        with as_input_error(f"{job.title} cannot be sent to the cluster, since something in it cannot be pickled"):
            self._setup = self._setup or self._parcel(pack(self._describe(context), context, str))
            packed, parcels = self._pack(job, context)
        return self._client.submit(work, self._setup, packed, parcels, key=_name("job"), resources=resources)

    def _describe(self, context: RunContext) -> WorkerSetup:
        settings = context.settings.model_copy(update={"data": DataOptions(), "shifts": None})  # jobs bring their own
        here = torch.get_num_threads(), self._is_local, str(Path.cwd()), imported_files()
        return WorkerSetup(context.task, settings, *here, TURN_SECONDS, __version__, switched_off())

    def _pack(self, value: Any, context: RunContext) -> tuple[bytes, dict[str, "Future[Parcel]"]]:
        """Return the value's pickle, and all the parcels that are needed to load it."""
        parcels: dict[str, Future[Parcel]] = {}

        def send(part: Any) -> str:
            if part not in self._sent:
                packed, inner = self._pack(part, context)
                future = self._parcel(packed)
                self._sent[part] = future.key, inner | {future.key: future}
            name, needed = self._sent[part]
            parcels.update(needed)
            return name

        return pack(value, context, send), parcels

    def _parcel(self, packed: bytes) -> "Future[Parcel]":
        return self._client.submit(Parcel, packed, key=_name("parcel"))


_RESUME = "Finished work is kept: repeat the command, with the same --out."


def _outcome(future: "Future[bytes]", job: Job) -> bytes:
    try:
        return future.result()
    except KilledWorker as error:
        raise InputError(
            f"{job.title}: each worker that took it died, perhaps for lack of memory. {_RESUME}"
        ) from error


def _name(kind: str) -> str:
    return f"surefoot_{kind}-{uuid.uuid4().hex}"
