"""Looks up how a metric is named, explained and printed."""

from dataclasses import replace
from typing import get_args

import surefoot.tasks.registry  # noqa: F401  (each task registers its own metrics when it is imported)
from surefoot.core.metric import MetricInfo, Topic
from surefoot.metrics.registry import METRICS

GLOSSARY = METRICS
# These print the numbers that are not metrics of their own.
SHARE, NUMBER = MetricInfo("share", "share", form="percent"), MetricInfo("number", "number")
# The metrics that depend on the order of the answers. They are all that a score suffix can change on the test set.
BY_ORDER = tuple(name for topic in ("ranking", "abstention") for name, info in METRICS.items() if info.topic == topic)


def metric(name: str) -> MetricInfo:
    """Describe a metric, which may be of one class, as `missed:cat` is. An unregistered one is shown by its name."""
    kind, _, subject = name.partition(":")
    if subject and kind in METRICS:
        return replace(METRICS[kind], name=name, phrase=f"{METRICS[kind].phrase} of “{subject}”")
    return METRICS.get(name) or MetricInfo(name, name)


def in_order(names: set[str]) -> list[str]:
    """Sort built-in metrics by topic and then as they were registered. Any others follow alphabetically."""
    built_in = [name for name in METRICS if name in names and name in METRICS.built_in]
    return sorted(built_in, key=lambda name: get_args(Topic).index(METRICS[name].topic)) + sorted(names - {*built_in})
