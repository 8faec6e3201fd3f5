"""Runs of the command line in processes that can be killed, forked from one that has paid for the imports."""

import io
import json
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from surefoot import Results, progress_display
from surefoot.cli import main
from surefoot.engine.progress import Progress

_IMPORTS = [
    "surefoot.api",
    "surefoot.cli",
    "surefoot.report.html.page",
    "surefoot.engine.cluster.client",
    "torch._dynamo",
]


@cache
def warm_context():
    """The server has computed nothing, so it has no threads for a fork to lose."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    multiprocessing.forkserver.ensure_running()
    return context


@dataclass
class Ending:
    status: int
    events: list  # ("begin", title, images), ("advance", title, images), ("end", title), and last ("exit", ...)

    @property
    def begun(self):
        return [title for kind, title, *_ in self.events if kind == "begin"]

    @property
    def message(self):
        return self.events[-1][1]

    @property
    def cpu_seconds(self):
        return self.events[-1][2]


class Command:
    """Starts at once. `fault` is called first, in the new process."""

    def __init__(self, arguments, fault=None, target=main):
        self._events, writer = warm_context().Pipe(duplex=False)
        self._process = warm_context().Process(target=_run, args=(target, list(map(str, arguments)), fault, writer))
        self._process.start()
        writer.close()
        self._seen = []

    def until(self, title):
        while not (self._seen and self._seen[-1][1].startswith(title)):
            self._next()
        return self

    def signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        try:
            while True:
                self._next()
        except EOFError:
            self._process.join()
        return Ending(self._process.exitcode, self._seen)

    def _next(self):
        if not self._events.poll(300):
            self._process.kill()
            raise TimeoutError(self._seen[-1:])
        self._seen.append(json.loads(self._events.recv_bytes()))


def _run(target, arguments, fault, events):
    def tell(*event):
        events.send_bytes(json.dumps(event).encode())

    class Telling(Progress):
        @contextmanager
        def step(self, title, images):
            tell("begin", title, images)
            yield lambda count: tell("advance", title, count)
            tell("end", title)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    progress_display.TerminalProgress = Telling
    start = time.process_time()
    if fault:
        fault()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = target(arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    tell("exit", errors.getvalue(), time.process_time() - start)
    sys.exit(status)


def copy_run(folders):
    Results.load(folders[0]).save(folders[1])


def signal_after(cpu_seconds, number):
    """CPU time picks much the same moment however busy the machine is."""
    signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), number))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def kill_at_change(folder, changes):
    """Just before a file in the folder is renamed or removed, once so many have been."""

    def hook(event, arguments):
        nonlocal changes
        if event in ("os.rename", "os.remove") and Path(arguments[0]).parent == folder:
            if not changes:
                os.kill(os.getpid(), signal.SIGKILL)
            changes -= 1

    sys.addaudithook(hook)


def fill_disk_at(size):
    """The system itself then cuts writes short and refuses them, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
