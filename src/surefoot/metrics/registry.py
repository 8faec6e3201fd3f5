"""The registry of metrics: each one's name, label and description, and which of them every task measures.

A module registers its metrics when it is imported, by decorating their accumulator with `reports`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from surefoot.core.metric import Metric, MetricInfo, MetricType, Topic
from surefoot.core.registry import Registry

METRICS: Registry[MetricInfo] = Registry("metric", {})

Accumulator = TypeVar("Accumulator", bound=type[Metric])


def describe(topic: Topic, *infos: MetricInfo) -> None:
    """Register built-in metrics by their descriptions alone. Use `reports` for those that have an accumulator."""
    for info in infos:
        METRICS[info.name] = replace(info, topic=topic)
        METRICS.built_in |= {info.name}


def reports(topic: Topic, *infos: MetricInfo, every_task: bool = False) -> Callable[[Accumulator], Accumulator]:
    """Make a class decorator that registers the built-in metrics which a `Metric` subclass computes.

    Args:
        topic: The group in which they are listed.
        *infos: The name, label and description of each.
        every_task: Measure them on each labelled set of each task whose outcomes have what the class `needs`.
            Otherwise a task lists the class in its own `metric_types`.
    """

    def register(accumulator: Accumulator) -> Accumulator:
        accumulator.metrics = (*accumulator.metrics, *(info.name for info in infos))
        describe(topic, *(replace(info, accumulator=accumulator if every_task else None) for info in infos))
        return accumulator

    return register


def for_every_task() -> tuple[MetricType, ...]:
    """List the accumulators, built in or the user's, that are added to a task's own on labelled images."""
    return tuple(dict.fromkeys(info.accumulator for info in METRICS.values() if info.accumulator is not None))
