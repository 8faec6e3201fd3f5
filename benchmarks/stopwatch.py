"""Shared by the benchmarks: splits a run's time between named functions of surefoot."""

import inspect
import pkgutil
from collections import Counter
from functools import partial
from unittest.mock import patch

from timing import now


class Stopwatch:
    """Time goes to the innermost part that is running. What the main thread waits for counts; the rest overlaps."""

    def __init__(self, parts):
        self.seconds, self.running, self.last = Counter(), ["start-up"], now()
        for part, names in parts.items():
            for name in names:
                self._watch(part, name)

    def call(self, part, function, *args, **kwargs):
        self._lap()
        outer = self.running[-1]
        self.running.append(outer if outer.startswith("setting up") else part)  # trial passes are not useful work
        try:
            return function(*args, **kwargs)
        finally:
            self._lap()
            self.running.pop()

    def _lap(self):
        self.last, before = now(), self.last
        self.seconds[self.running[-1]] += self.last - before

    def _watch(self, part, name):
        function = pkgutil.resolve_name(f"surefoot.{name}")

        def whole(*args, **kwargs):
            return self.call(part, function, *args, **kwargs)

        def stepwise(*args, **kwargs):
            return iter(partial(self.call, part, next, function(*args, **kwargs), None), None)

        patch(
            f"surefoot.{name.replace(':', '.')}", stepwise if inspect.isgeneratorfunction(function) else whole
        ).start()
