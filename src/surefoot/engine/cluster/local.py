"""A Dask cluster on this machine, which listens on 127.0.0.1 alone, admits only its own key and serves no pages."""

import logging
import os
from typing import Any

import torch
from dask.system import CPU_COUNT
from distributed import Nanny, Scheduler, Security, SpecCluster, Worker

from surefoot.core.errors import InputError, import_extra
from surefoot.core.foreign_errors import summarise

# Given no host, Dask would look for its own address by routing towards a public one.
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tls"}


class _NoPages:
    """Stops the HTTP server that Dask starts even when its dashboard is off."""

    def start_http_server(self, *arguments: Any, **keywords: Any) -> None:
        pass


class QuietScheduler(_NoPages, Scheduler):
    pass


class QuietWorker(_NoPages, Worker):
    pass


def local_cluster(device: str) -> SpecCluster:
    """Start a worker for each GPU. Without GPUs, start as many as the cores allow, and at least two."""
    import_extra("cryptography", "cluster")
    security = Security.temporary()  # Dask runs any code that it is sent, and other users can reach 127.0.0.1 too
    usual = {
        **_LOOPBACK,
        "security": security,
        "worker_class": QuietWorker,
        "nthreads": 1,
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
    }
    workers = {number: {"cls": Nanny, "options": usual | own} for number, own in enumerate(_worker_options(device))}
    scheduler = {"cls": QuietScheduler, "options": {**_LOOPBACK, "security": security, "port": 0, "dashboard": False}}
    try:
        return SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
    except RuntimeError as error:
        raise InputError(
            f"The local cluster did not start ({summarise(error)}). Its workers import your script, "
            'so there, call surefoot under `if __name__ == "__main__":`.'
        ) from error


def _worker_options(device: str) -> list[dict[str, Any]]:
    if device in ("auto", "cuda") and (count := torch.cuda.device_count()):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        return [{"env": {"CUDA_VISIBLE_DEVICES": name}, "resources": {"GPU": 1}} for name in visible[:count]]
    fitting = CPU_COUNT // torch.get_num_threads()
    # Threads that spin while they wait would keep the other worker off the cores.
    return [{"env": {"OMP_WAIT_POLICY": "PASSIVE"} if fitting < 2 else {}}] * max(2, fitting)
